"""The faults that need a GPU. tests/kernels checks offsets and kernel variants without one."""

import pytest

from support.cluster import Cluster
from support.gpu import ON_GPU
from support.traffic import ask, random_prompt

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")]


def test_two_workers_do_not_count_each_others_memory(tiny_model):
    with Cluster(tiny_model, 0, 0, flags=["--device", "cuda", "--gpu-memory-utilization", 0.4], wait=False) as cluster:
        del cluster.environment["SPLITSERVE_KV_CACHE_MEMORY"]
        first, second = cluster.start_worker("prefill"), cluster.start_worker("decode")
        cluster.wait_ready()
        pools = [cluster.describe(worker)["blocks_total"] for worker in (first, second)]
        first.kill()
        second.kill()
        for worker in (first, second):
            worker.start()
            cluster.wait_ready()
            pools.append(cluster.describe(worker)["blocks_total"])
    assert len(set(pools)) == 1


def test_a_pool_over_two_billion_elements_serves_odd_batches_and_compiles_nothing(tiny_model, tmp_path):
    # In float16, each of the two layers has more than 2**31 elements of keys, and as many of values.
    flags = ["--device", "cuda", "--dtype", "float16", "--kv-cache-memory", "17GiB"]
    with Cluster(tiny_model, 0, 0, 1, flags, environment={"TRITON_CACHE_DIR": str(tmp_path)}) as cluster:
        compiled = set(tmp_path.rglob("*.cubin"))
        for count in (1, 3, 7, 17, 33, 129):
            prompts = [random_prompt(f"{count} {number}", 1 + 13 * number) for number in range(count)]
            answer = ask(cluster, dict(prompt=prompts, max_tokens=5, ignore_eos=True, logprobs=count % 20, top_p=0.9))
            assert answer.usage["completion_tokens"] == 5 * count
        assert compiled and set(tmp_path.rglob("*.cubin")) == compiled

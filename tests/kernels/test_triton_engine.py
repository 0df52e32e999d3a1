"""A tiny model through the whole engine on the Triton kernels, against the same engine on the reference."""

import inspect
import random
from functools import partial

import pytest
import torch

from splitserve.engine.protocol.request import Request, Sampling
from splitserve.engine.warm_up import warm_up
from splitserve.kernels.reference import ReferenceBackend
from support.checkpoints import write_tiny_llama
from support.engines import Engines
from support.gpu import DTYPES, HYBRID_KERNELS, ON_GPU, TRITON_MARKS, all_kernels, gpu_backend

pytest.importorskip("triton")
from support.gpu_drivers import Capturing, even_products

pytestmark = TRITON_MARKS
SETTINGS = dict(kv_cache_memory="4MiB", max_num_batched_tokens=24)
SHAPE = dict(vocab_size=100, hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=1)


def prompt(length):
    return random.Random(length).choices(range(3, 100), k=length)


REQUESTS = [
    Request("greedy", prompt(50), 3, Sampling(temperature=0), logprobs=2),
    Request("filtered", prompt(37), 4, Sampling(top_k=40, top_p=0.8, seed=1), logprobs=0),
    Request("masked", prompt(1), 3, Sampling(min_p=0.05, presence_penalty=1, seed=2), 3, [2], logprobs=0),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The interpreter's time grows with every width."""
    return write_tiny_llama(tmp_path_factory.mktemp("small-vocabulary"), attention_bias=True, **SHAPE)


def run_on_reference(model, *requests):
    with Engines(model, backend=partial(ReferenceBackend, torch.float32), **SETTINGS) as engines:
        return engines.run(*requests)


@pytest.fixture
def launches(monkeypatch):
    """Gains a kernel's name, its constants and its arguments' types at each launch."""
    seen = set()

    def note(name, parameters, *arguments, **named):
        values = named | dict(zip(parameters, arguments, strict=False))
        kinds = (values[p] if p.isupper() else getattr(values[p], "dtype", type(values[p])) for p in parameters)
        seen.add((name, *kinds))

    for name, kernel in all_kernels().items():
        monkeypatch.setattr(kernel, "pre_run_hooks", [partial(note, name, inspect.signature(kernel.fn).parameters)])
    return seen


def capturing(shelf=None, **options):
    """Neighbours on a real GPU would need a process each."""
    return lambda: gpu_backend(driver=None if ON_GPU else Capturing(shelf), **options)


@pytest.mark.parametrize("mode", ["mixed", "handles"])
def test_replies_match_the_reference_and_need_only_warm_kernels(model, launches, mode):
    split, shelf = mode != "mixed", {}
    if split and ON_GPU:
        pytest.skip("a process cannot open its own handles; scripts/gpu_check.py covers this")
    with Engines(model, split, capturing(shelf), timeout=120, **SETTINGS) as engines:
        warm_up(engines.decode)
        warm = set(launches)
        launches.clear()
        results = engines.run(*REQUESTS)
        engines.wait_clean()
        driver = engines.decode.runner._backend.driver
        assert ON_GPU or (driver.replays > 2 and driver.opened == split and engines.decode.receiver.failures == 0)
    assert launches <= warm
    # Blocks are copied only by a transfer, and float32 has no kernel for a lone row.
    unused = set(all_kernels()) - HYBRID_KERNELS - {"row_kernel"} - {name for name, *_ in launches}
    assert ON_GPU or unused == (set() if split else {"copy_kernel"})

    for result, expected in zip(results, run_on_reference(model, *REQUESTS), strict=True):
        assert (result.tokens, result.finish) == (expected.tokens, "length")
        for ours, theirs in zip(result.logprobs, expected.logprobs, strict=True):
            assert ours.top_ids == theirs.top_ids
            assert [ours.value, *ours.top_values] == pytest.approx([theirs.value, *theirs.top_values], abs=1e-4)


@pytest.mark.skipif(ON_GPU, reason="scripts/gpu_check.py covers this")
@even_products()
def test_reproducible_replies_have_equal_bits_split_in_a_crowd_and_resumed(model):
    backend = partial(gpu_backend, torch.float16, reproducible=True)
    request, settings = REQUESTS[1], SETTINGS | dict(prefix_caching=False, timeout=120)
    with Engines(model, True, backend, **settings) as engines:
        crowded, _ = engines.run(request, REQUESTS[2])
        assert engines.decode.receiver.bytes_received
        engines.source = None
        assert engines.run(request) == [crowded]
        (resumed,) = engines.finish([engines.submit(request, crowded.tokens[:3])])
    assert (resumed.tokens, resumed.logprobs) == (crowded.tokens, crowded.logprobs[3:])


def test_fp8_blocks_return_from_host_memory(model):
    backend = partial(gpu_backend, torch.float16, kv_dtype=torch.float8_e4m3fn)
    settings = SETTINGS | dict(kv_offload_memory="1MiB")
    first, second = (Request("", prompt(length), 1, Sampling(temperature=0)) for length in (17, 18))
    with Engines(model, backend=backend, blocks=2, max_model_len=32, **settings) as engines:
        cold, _, warm = (engines.run(request)[0] for request in (first, second, first))
        assert cold == warm and engines.decode.tokens_computed == 17 + 18 + 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_prompt_logprobs_match_the_reference(model, dtype):
    request = Request("scored", prompt(20), 0, prompt_logprobs=0)
    with Engines(model, backend=partial(gpu_backend, dtype), **SETTINGS) as engines:
        results = engines.run(request) + run_on_reference(model, request)
    ours, theirs = (torch.tensor([logprob.value for logprob in result.prompt_logprobs]) for result in results)
    assert len(ours) == 19
    assert (ours - theirs).abs().mean() < max(1e-4, 20 * torch.finfo(dtype).eps)

"""Faults of a split server, on one prefill and one decode worker whose pools hold one longest request each.

test_slow_prefill.py has the faults that need a model whose steps take time.
"""

import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.checkpoints import write_tiny_llama
from support.cluster import Cluster, wait_for
from support.fake_worker import FakeWorker
from support.relay import relayed_workers
from support.traffic import Answer, ask, open_request, random_prompt, schema_format

POOL_TOKENS, POOL_BYTES = 2048, 1 << 20
TOKEN_BYTES = POOL_BYTES // POOL_TOKENS
FLAGS = ["--disaggregate", "always", "--threads", 1, "--kv-cache-memory", POOL_BYTES, "--max-num-batched-tokens", 64]
SAMPLED = dict(max_tokens=24, temperature=0.9, seed=3, ignore_eos=True, logprobs=2)
EOS = 2


@pytest.fixture(scope="module")
def cluster(tiny_model):
    # A held transfer must end by the test's hand, never by a timeout.
    cluster = Cluster(tiny_model, 0, 0, flags=[*FLAGS, "--peer-timeout", 30], wait=False)
    with cluster, relayed_workers(cluster, "prefill", "decode") as (prefill, decode):
        cluster.prefill, cluster.decode, cluster.link = prefill.process, decode.process, prefill.kv_link
        assert [worker["blocks_total"] * 16 for worker in cluster.workers()] == [POOL_TOKENS] * 2
        yield cluster


@pytest.fixture(autouse=True)
def ends_clean(cluster):
    yield
    cluster.link.mend()
    cluster.wait_clean(10)
    assert ask(cluster, request(random.random())).usage["completion_tokens"] == SAMPLED["max_tokens"]


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def request(seed, length=100, **fields):
    return SAMPLED | {"prompt": random_prompt(seed, length)} | fields


def growth(cluster, name, worker=None):
    """Returns a function that says how far a worker's counter, by default decode's, has moved since now."""
    worker = worker or cluster.decode
    before = cluster.describe(worker)[name]
    return lambda: cluster.describe(worker)[name] - before


def ask_split(cluster, body):
    """Also checks that the prompt's KV came from the prefill worker."""
    received = growth(cluster, "kv_bytes_received")
    answer = ask(cluster, body)
    wait_for(received)
    return answer


def start_half_a_transfer(cluster, threads, body):
    received = growth(cluster, "kv_bytes_received")
    cluster.link.hold(after=len(body["prompt"]) * TOKEN_BYTES // 2)
    answer = threads.submit(ask, cluster, body)
    wait_for(lambda: cluster.link.held and received())
    assert not answer.done() and received() <= len(body["prompt"]) * TOKEN_BYTES // 2
    return answer


def test_no_block_leaks_when_200_clients_leave_at_random_moments(cluster, threads):
    def visit(seed):
        rng = random.Random(seed)
        body = request(seed, rng.randint(20, 600), max_tokens=1400, n=rng.randint(1, 2), stream=rng.random() < 0.5)
        with open_request(cluster, body):
            time.sleep(rng.uniform(0, 0.25))

    received, before = (
        growth(cluster, "kv_bytes_received"),
        cluster.metric("splitserve_requests_total", outcome="aborted"),
    )
    list(threads.map(visit, range(200)))
    left_at = time.monotonic()
    cluster.wait_clean(10)
    print(f"clean after {time.monotonic() - left_at:.2f} s")
    assert received() and cluster.metric("splitserve_requests_total", outcome="aborted") - before >= 50


@pytest.mark.parametrize("length", [16, 1000], ids=["into generated blocks", "into fetched blocks"])
def test_late_data_lands_in_no_reused_block(cluster, alone, threads, length):
    received, passed = growth(cluster, "kv_bytes_received"), cluster.link.passed
    sent = growth(cluster, "kv_bytes_sent", cluster.prefill)
    cluster.link.hold(after=500 * TOKEN_BYTES)
    with open_request(cluster, request(f"abandoned {length}", 2000)):
        wait_for(lambda: cluster.link.held and received() and sent() >= 1984 * TOKEN_BYTES)
    cluster.wait_clean()
    early, body = received(), request(f"successor {length}", length, max_tokens=1000, stream=True)
    successor = threads.submit(ask, cluster, body, answer := Answer())
    wait_for(lambda: answer.arrivals or cluster.describe(cluster.decode)["running"])
    cluster.link.mend()
    assert successor.result() == ask(alone, body)
    wait_for(lambda: cluster.link.passed - passed > 1900 * TOKEN_BYTES)
    assert received() - early == (length - 1) // 16 * 16 * TOKEN_BYTES


def test_nothing_decodes_from_half_a_transfer_when_the_link_is_cut(cluster, alone, threads):
    body, failed = request("cut", 1000), growth(cluster, "transfers_failed")
    answer = start_half_a_transfer(cluster, threads, body)
    cluster.link.cut()
    assert answer.result() == ask(alone, body)
    assert failed() == 1


def test_the_two_sides_never_wait_on_each_other_when_pools_fit_one_request(cluster, alone, threads):
    bodies = [request(f"whole pool {number}", 2000) for number in range(8)]
    failed, received = growth(cluster, "transfers_failed"), growth(cluster, "kv_bytes_received")
    cluster.link.hold()
    answers = threads.map(lambda body: ask(cluster, body), bodies)
    wait_for(lambda: cluster.describe(cluster.decode)["waiting"] == 7)
    cluster.link.mend()
    assert list(answers) == [ask(alone, body) for body in bodies]
    assert (failed(), received()) == (0, 8 * 1984 * TOKEN_BYTES)


def test_admitted_requests_that_outgrow_the_pool_stay_the_same(cluster, alone):
    prompts = [random_prompt(f"growing {number}", 700) for number in range(2)]
    body = SAMPLED | dict(prompt=prompts, max_tokens=int(0.7 * POOL_TOKENS) - 700, frequency_penalty=0.5)
    preemptions = growth(cluster, "preemptions")
    assert ask_split(cluster, body) == ask(alone, body)
    assert preemptions() > 0


@pytest.mark.parametrize(
    ("fields", "count", "reason"),
    [
        (dict(max_tokens=1), 1, "length"),
        (dict(max_tokens=2), 2, "length"),
        (dict(logit_bias={EOS: 100}), 1, "stop"),
        (dict(logit_bias={EOS: 100}, min_tokens=5), 6, "stop"),
        (dict(logit_bias={260: 100}, stop=" the"), 1, "stop"),
    ],
    ids=["one token", "two tokens", "EOS first", "min_tokens", "a stop string first"],
)
def test_the_first_token_is_no_special_case(cluster, alone, fields, count, reason):
    body = request(str(fields), ignore_eos=False, **fields)
    answer = (ask if body["max_tokens"] == 1 else ask_split)(cluster, body)
    assert (answer.usage["completion_tokens"], answer.choices[0].finish) == (count, reason)
    assert answer == ask(alone, body)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "fields",
    [
        dict(n=4),
        dict(echo=True),
        dict(response_format=schema_format(), ignore_eos=False),
        dict(presence_penalty=1, frequency_penalty=1, repetition_penalty=1.5, temperature=0, max_tokens=100),
    ],
    ids=["n", "echo", "schema", "penalties"],
)
def test_no_feature_breaks_only_when_split(cluster, alone, fields, stream):
    body = request(f"{fields} {stream}", stream=stream, **fields)
    # A prompt that is scored is computed where it is sampled.
    assert (ask if "echo" in fields else ask_split)(cluster, body) == ask(alone, body)


def test_transferred_kv_is_not_reported_as_cached(cluster):
    cold, warm = ask_split(cluster, request("twice")), ask(cluster, request("twice"))
    assert [answer.usage["prompt_tokens_details"]["cached_tokens"] for answer in (cold, warm)] == [0, 96]


def test_an_idle_process_burns_no_core(cluster, alone):
    ask_split(cluster, request("before idling", response_format=schema_format()))
    processes = [psutil.Process(process.pid) for process in cluster.processes + alone.processes if process.alive]
    for process in processes:
        process.cpu_percent()
    time.sleep(10)
    percents = [process.cpu_percent() for process in processes]
    print("idle CPU, in percent:", percents)
    assert len(percents) == 5 and max(percents) < 2


def test_no_block_leaks_when_prefill_dies_mid_transfer(cluster, alone, threads):
    body, failed = request("orphaned", 1000), growth(cluster, "transfers_failed")
    answer = start_half_a_transfer(cluster, threads, body)
    cluster.prefill.kill()
    cluster.link.cut()  # a dead process's unsent bytes die with it
    assert answer.result() == ask(alone, body)
    assert failed() == 1
    cluster.wait_clean(10)
    cluster.prefill.start()
    cluster.wait_ready()


@pytest.mark.parametrize("name", ["prefill", "decode", "router"])
def test_a_restarted_peer_is_found_again(cluster, alone, name):
    process, body = getattr(cluster, name), request(f"after {name}")
    process.kill()
    process.start()
    cluster.wait_ready()
    wait_for(lambda: len(cluster.workers()) == 2)
    assert ask_split(cluster, body) == ask(alone, body)


def test_mismatched_workers_are_refused_by_field(cluster, tiny_model, tmp_path):
    """test_workers.py has the worker with another dtype."""
    retokenized = shutil.copytree(tiny_model, tmp_path / "retokenized")
    tokenizer = json.loads((retokenized / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (retokenized / "tokenizer.json").write_text(json.dumps(tokenizer))
    layout = cluster.workers()[0]["layout"]
    strangers = {
        "tokenizer": cluster.start_worker("decode", model=retokenized),
        "weights": cluster.start_worker("decode", model=write_tiny_llama(tmp_path / "retrained", seed=1)),
    }
    for field, stranger in strangers.items():
        assert stranger.wait(120) == 1
        assert "refused this worker" in stranger.log and field in stranger.log.splitlines()[-1]
    # The kernels fix the block size, so no real worker of this build can have another.
    with FakeWorker(cluster.router_address, cluster.checkpoint, **layout | {"block_size": 32}) as stranger:
        assert "block_size" in wait_for(lambda: stranger.refusal)
    assert len(cluster.workers()) == 2

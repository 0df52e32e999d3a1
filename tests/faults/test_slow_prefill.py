"""Faults of a split server that only show when steps take time, so these workers run real weights."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.checkpoints import SMALL_MODEL
from support.cluster import Cluster, wait_for
from support.relay import relayed_workers
from support.traffic import ask, open_request, random_prompt

CHUNK, PEER_TIMEOUT = 400, 2
FLAGS = ["--disaggregate", "always", "--threads", 1, "--max-num-batched-tokens", CHUNK, "--peer-timeout", PEER_TIMEOUT]
GREEDY = dict(max_tokens=4, temperature=0, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(SMALL_MODEL, 0, 0, flags=FLAGS, wait=False)
    with cluster, relayed_workers(cluster, "prefill", "decode") as (prefill, decode):
        cluster.prefill, cluster.decode, cluster.link = prefill.process, decode.process, prefill.kv_link
        ask(cluster, GREEDY | {"prompt": random_prompt("one chunk", CHUNK + 1)})
        cluster.chunk_bytes = cluster.describe(cluster.decode)["kv_bytes_received"]
        yield cluster


@pytest.fixture(autouse=True)
def begins_clean(cluster):
    cluster.wait_ready()
    cluster.wait_clean(30)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_no_work_goes_on_for_nobody(cluster, stream):
    def chunks_sent():
        return (cluster.link.passed - passed) // cluster.chunk_bytes

    steps, passed = cluster.describe(cluster.prefill)["steps"], cluster.link.passed
    with open_request(cluster, GREEDY | {"prompt": random_prompt(stream, 20 * CHUNK + 1), "stream": stream}):
        wait_for(lambda: chunks_sent() >= 2, 60)
    at_leaving = chunks_sent()
    wait_for(lambda: cluster.describe(cluster.prefill)["steps"] > steps)
    cluster.wait_clean(60)
    assert at_leaving <= cluster.describe(cluster.prefill)["steps"] - steps <= at_leaving + 2 < 20


def test_a_queue_is_not_mistaken_for_a_dead_peer(cluster):
    before = cluster.describe(cluster.decode)
    # Requests for one token run whole on the prefill worker.
    urgent = dict(prompt=[random_prompt(f"urgent {number}", 8000) for number in range(20)], max_tokens=1, priority=-1)
    with ThreadPoolExecutor() as threads:
        with open_request(cluster, urgent):
            wait_for(lambda: cluster.describe(cluster.prefill)["waiting"])
            queued = threads.submit(ask, cluster, GREEDY | {"prompt": random_prompt("queued", CHUNK + 1)})
            wait_for(lambda: cluster.describe(cluster.decode)["running"])
            time.sleep(1.5 * PEER_TIMEOUT)
            assert not queued.done()
        assert queued.result().choices[0].finish == "length"
    after = cluster.describe(cluster.decode)
    assert after["transfers_failed"] == before["transfers_failed"]
    assert after["kv_bytes_received"] == before["kv_bytes_received"] + cluster.chunk_bytes


def test_a_frozen_peer_does_not_block_the_step_loop(cluster):
    body, failed = (
        GREEDY | {"prompt": random_prompt("frozen", 40)},
        cluster.describe(cluster.decode)["transfers_failed"],
    )
    with closing(cluster.stream("Once", max_tokens=8000, ignore_eos=True)) as events, ThreadPoolExecutor() as threads:
        next(events)
        cluster.prefill.freeze()
        try:
            newcomer, last, longest_gap = threads.submit(ask, cluster, body), time.monotonic(), 0
            while not newcomer.done():
                next(events)
                last, longest_gap = time.monotonic(), max(longest_gap, time.monotonic() - last)
        finally:
            cluster.prefill.thaw()
    assert longest_gap < 0.75 * PEER_TIMEOUT
    assert cluster.describe(cluster.decode)["transfers_failed"] == failed + 1
    cluster.wait_ready()
    assert newcomer.result() == ask(cluster, body | {"cache_salt": "cold again"})

"""Placement and failover on real workers. The tests share one cluster, and all but the last leave it whole."""

import random
import signal
import time

import pytest

from support.cluster import Cluster, wait_for

SAMPLED = dict(max_tokens=600, temperature=0.9, seed=5, ignore_eos=True, logprobs=1, frequency_penalty=0.5)


@pytest.fixture(scope="module")
def cluster(tiny_model):
    flags = ["--disaggregate", "always", "--threads", 1, "--peer-timeout", 3]
    with Cluster(tiny_model, prefill=1, decode=2, flags=flags) as cluster:
        yield cluster


def random_prompt(seed, length=100):
    return random.Random(seed).choices(range(100, 40000), k=length)


def scored_text(choices):
    choices = list(choices)
    logprobs = [value for choice in choices for value in (choice["logprobs"] or {}).get("token_logprobs", [])]
    return "".join(choice["text"] for choice in choices), logprobs


def disturbed(cluster, prompt, disturb):
    """Streams a reply, and calls `disturb` with its worker, which is held still meanwhile so that it cannot finish."""
    cluster.wait_clean()
    decoders, events = cluster.role("decode"), cluster.stream(prompt, **SAMPLED)
    first = next(events)
    for process in decoders:
        process.freeze()
    worker = next(worker for worker in cluster.workers() if worker["requests"])
    for process in decoders:
        if process.pid != worker["pid"]:
            process.thaw()
    disturb(cluster.process_of(worker))
    return scored_text(event["choices"][0] for event in (first, *events))


def test_each_turn_of_interleaved_chats_lands_where_its_cache_is(cluster):
    def sample_steps():
        """A request's last report carries its worker's totals."""
        return {worker["id"]: worker["steps"] for worker in cluster.workers() if worker["role"] == "decode"}

    chats = [random_prompt(seed) for seed in range(3)]
    homes = [set() for _ in chats]
    for turn in range(10):
        for number, chat in enumerate(chats):
            earlier, before = len(chat), sample_steps()
            chat += random_prompt(f"{number} {turn}", 48)
            usage = cluster.complete(chat, max_tokens=2, ignore_eos=True)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= (earlier - 16 if turn else 0)
            homes[number] |= {worker for worker, steps in sample_steps().items() if steps > before[worker]}
    assert [len(home) for home in homes] == [1, 1, 1] and len(set.union(*homes)) == 2


def test_a_killed_decoder_changes_no_bit(cluster):
    prompt = random_prompt("killed")
    before = cluster.metric("splitserve_failovers_total")
    result = disturbed(cluster, prompt, lambda process: process.kill())
    cluster.start_worker("decode")
    assert cluster.metric("splitserve_failovers_total") == before + 1
    assert result == scored_text(cluster.complete(prompt, **SAMPLED)["choices"])
    cluster.wait_ready()


def test_a_terminated_decoder_hands_over_and_exits_with_0(cluster):
    prompt, leavers = random_prompt("terminated"), []

    def terminate(process):
        leavers.append(process)
        process.send(signal.SIGTERM)
        process.thaw()

    before = cluster.metric("splitserve_moves_total")
    result = disturbed(cluster, prompt, terminate)
    cluster.start_worker("decode")
    assert leavers[0].wait() == 0
    assert cluster.metric("splitserve_moves_total") == before + 1
    assert result == scored_text(cluster.complete(prompt, **SAMPLED)["choices"])
    cluster.wait_ready()


def test_a_router_that_stalls_until_its_workers_give_up_resumes_their_requests(cluster):
    prompt = random_prompt("stalled")

    def stall(process):
        cluster.router.freeze()
        time.sleep(3.5)
        process.thaw()
        wait_for(lambda: "is silent" in process.log)
        cluster.router.thaw()

    before = cluster.metric("splitserve_failovers_total")
    assert disturbed(cluster, prompt, stall) == scored_text(cluster.complete(prompt, **SAMPLED)["choices"])
    assert cluster.metric("splitserve_failovers_total") == before


def test_roles_switch_live_and_workers_find_a_restarted_router(cluster):
    prompt = random_prompt("roles")
    expected = cluster.complete(prompt, **SAMPLED | {"max_tokens": 20})["choices"]
    workers = cluster.workers()
    for role in ("prefill", "decode", None):
        for worker in workers:
            cluster.http.post(f"/workers/{worker['id']}/role", json={"role": role or worker["role"]}).raise_for_status()
        assert cluster.complete(prompt, **SAMPLED | {"max_tokens": 20}, cache_salt=str(role))["choices"] == expected
    cluster.router.kill()
    cluster.router.start()
    cluster.wait_ready()
    assert cluster.complete(prompt, **SAMPLED | {"max_tokens": 20})["choices"] == expected
    cluster.wait_clean()


def test_a_mismatched_worker_serves_the_routers_that_take_it(cluster, tiny_model):
    with Cluster(tiny_model, 0, 0) as other:
        routers = ["--router", cluster.router_address, "--router", other.router_address]
        stranger = other.start_worker("mixed", ["--dtype", "bfloat16", "--threads", 1, *routers])
        other.wait_ready()
        wait_for(lambda: "refused this worker" in stranger.log)
        assert other.complete("Hello", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        assert "dtype" in stranger.log and not cluster.describe(stranger)


def test_the_last_worker_finishes_its_streams_before_it_exits(cluster):
    last, *others = cluster.role("decode")
    for process in others + cluster.role("prefill"):
        assert process.terminate() == 0
    wait_for(lambda: len(cluster.workers()) == 1)
    events = cluster.stream(random_prompt("last"), **SAMPLED)
    next(events)
    last.send(signal.SIGTERM)
    assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
    assert last.wait() == 0
    wait_for(lambda: cluster.http.get("/health").status_code == 503)

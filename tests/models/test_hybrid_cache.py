"""Windows, states and experts through the engine: every route gives the bits of one uncached worker serving alone."""

import functools

import numpy as np
import pytest

from splitserve.engine.protocol.request import Request, Sampling
from splitserve.engine.speculation.costs import Costs
from splitserve.kernels.cpu.backend import CpuBackend
from support.engines import Engines
from support.families import FAMILIES, WINDOW, prompt, tiny

SETTINGS = dict(dtype="bfloat16", kv_cache_memory="16MiB", max_model_len=400, speculate="off")
HYBRIDS = ["gemma3-window-first", "gemma3-full-first", "qwen3.5-state-first", "qwen3.5-full-first"]
STEM = prompt(8 * WINDOW + 1)


def request(tokens, max_tokens=20):
    return Request("", tokens, max_tokens, Sampling(seed=len(tokens)), logprobs=2)


# Around a block, a window, and a window that ends on a block.
EDGES = [request(STEM[:n]) for n in (1, 2, 15, 16, 17, WINDOW - 1, WINDOW, WINDOW + 1, 47, 48, 49, 55, 56, 57, 200)]


def engines(family, split=False, **settings):
    return Engines(tiny(family), split, **SETTINGS | settings)


def alone(family, requests):
    with engines(family, prefix_caching=False, threads=1) as plain:
        return [plain.run(request)[0] for request in requests]


@functools.cache
def edges_alone(family):
    return alone(family, EDGES)


@pytest.mark.parametrize(("family", "split"), [(f, True) for f in FAMILIES] + [(f, False) for f in HYBRIDS])
def test_edges_in_a_crowd_cold_then_warm(family, split):
    with engines(family, split, max_num_batched_tokens=37, threads=2) as both:
        assert both.run(*EDGES) == edges_alone(family)
        warm = both.run(*EDGES)
        assert warm == edges_alone(family)
        assert [result.start.cached_tokens for result in warm] == [(len(r.prompt) - 1) // 16 * 16 for r in EDGES]
        assert (both.decode.receiver.bytes_received > 0, both.decode.receiver.failures) == (split, 0)
        both.wait_clean()


@pytest.mark.parametrize("family", FAMILIES)
def test_preempted_and_failed_over(family):
    expected = edges_alone(family)
    with engines(family, True, max_num_batched_tokens=50, kv_offload_memory="200KiB") as both:
        tickets, scheduler = [both.submit(request) for request in EDGES], both.decode.scheduler
        for turn in range(60):
            both.step()
            if streams := [sequence for sequence in scheduler.running if sequence.streaming]:
                scheduler.preempt(streams[turn % len(streams)])
        assert both.finish(tickets) == expected and scheduler.preemptions > 10
        both.wait_clean()
    with engines(family, True) as others:
        for request, whole, cut in zip(EDGES, expected, [1, 15, 16, 17, 19] * 3, strict=True):
            (rest,) = others.finish([others.submit(request, whole.tokens[:cut])])
            assert (rest.tokens, rest.logprobs) == (whole.tokens, whole.logprobs[cut:])


@pytest.mark.parametrize("split", [False, True], ids=["mixed", "split"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_pool_that_holds_little_more_than_one_request(family, split):
    blocks = 28 if "gemma" in family else 56
    with engines(family, split, blocks=blocks, max_num_batched_tokens=16, kv_offload_memory="200KiB") as small:
        assert small.run(*EDGES, *EDGES) == edges_alone(family) * 2
        small.wait_clean()


@pytest.mark.parametrize("family", HYBRIDS)
def test_speculation_leaves_no_trace_of_rejected_drafts(family, monkeypatch):
    monkeypatch.setattr(Costs, "estimate", lambda self, streams, rows: np.full(len(rows), float(len(rows) > 1)))
    monkeypatch.setattr(CpuBackend, "crowded", False)
    few_tokens = Sampling(temperature=8, seed=0, logit_bias={9: 100, 10: 100})
    requests = [Request("", STEM[:n], 80, few_tokens, logprobs=1) for n in (5, 60)]
    with engines(family, speculate="auto") as speculating:
        assert [speculating.run(request)[0] for request in requests] == alone(family, requests)
        assert speculating.decode.speculator.drafted > speculating.decode.speculator.accepted > 0


@pytest.mark.parametrize("split", [False, True], ids=["mixed", "split"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_each_of_five_turns_reuses_the_last(family, split):
    chat, requests, results = [], [], []
    with engines(family, split) as both:
        for turn in range(5):
            requests.append(request(chat + prompt(WINDOW + 3, turn), 25))
            results += both.run(requests[-1])
            # A prefill worker has seen the last prompt, but not its reply.
            assert results[-1].start.cached_tokens >= len(chat) - 16 - 25 * split
            chat = requests[-1].prompt + results[-1].tokens
    assert results == alone(family, requests)


@pytest.mark.parametrize("split", [False, True], ids=["mixed", "split"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_burst_computes_its_shared_prefix_once(family, split):
    requests = [request(STEM[:192] + prompt(20, seed + 1), 2) for seed in range(6)]
    with engines(family, split, max_num_batched_tokens=64) as both:
        assert both.run(*requests) == alone(family, requests)
        assert sum(engine.tokens_computed for engine in both.all) == 192 + 6 * 21
        both.wait_clean()


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_transfer_that_breaks_halfway(family):
    with engines(family, True, max_num_batched_tokens=32, timeout=0.3) as both:
        ticket = both.submit(request(STEM))
        both.until(lambda: both.prefill.steps >= 6)
        both.all.remove(both.prefill)
        assert both.finish([ticket]) == alone(family, [request(STEM)])
        assert both.decode.receiver.failures == 1 and both.decode.receiver.bytes_received > 0
        both.wait_clean()


@pytest.mark.parametrize("family", ["mistral", "gemma3-full-first"])
def test_at_eight_windows_a_windowed_layer_holds_and_sends_a_window_and_a_block(family):
    with engines(family, True, max_num_batched_tokens=32) as both:
        ticket = both.submit(request(STEM))
        both.until(lambda: both.results[ticket].tokens)
        (sequence,) = both.decode.scheduler.running
        windowed = next(table for table in sequence.tables if table.group.kind.window)
        held = [len(windowed.held) for _ in iter(lambda: both.step() or both.results[ticket].finish, "length")]
        full_blocks = (len(sequence.tables) - 1) * (len(STEM) // 16)
        sent = both.prefill.sender.bytes_sent / both.prefill.pages.block_bytes - full_blocks
    window_blocks = -(-WINDOW // 16)
    assert (sent, max(held)) == (window_blocks, window_blocks + 1)

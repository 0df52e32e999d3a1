"""What is reused, what is moved, and what is counted as cached."""

import gc
import random

import psutil
import pytest

from splitserve.engine.cache import pages
from splitserve.engine.cache.cache import Cache
from splitserve.engine.cache.groups import Attention, Group
from splitserve.engine.protocol.keys import BLOCK_SIZE, cache_scope
from splitserve.engine.protocol.request import Request, Sampling
from splitserve.engine.sequence import Sequence
from splitserve.engine.step_times import StepTimes
from support.engines import Engines

both_modes = pytest.mark.parametrize("split", [False, True], ids=["mixed", "split"])


def text(length, seed=0):
    return random.Random(seed).choices(range(49152), k=length)


def ask(prompt, max_tokens=4, **fields):
    return Request("ask", prompt, max_tokens, Sampling(seed=5), logprobs=1, **fields)


@pytest.mark.parametrize("reports", [(16, 8, 16), (16, 8), (32, 16, 32)])
def test_progress_that_goes_backwards_gives_no_block_two_owners(tiny_model, reports):
    request = ask(text(60))
    with Engines(tiny_model, blocks=5, max_model_len=80, max_num_batched_tokens=reports[0]) as engines:
        (expected,) = engines.run(request)
        engines.run(ask(text(76, seed=1)))
        scheduler = engines.decode.scheduler

        ticket = engines.submit(request)
        engines.step()
        (sequence,) = scheduler.running
        for report in reports:
            scheduler.cache.advance(sequence, report)
            assert sequence.computed == reports[0]
        if len(reports) == 2:
            engines.decode.abort(ticket)
        else:
            assert engines.finish([ticket]) == [expected]

        engines.run(ask(text(40, seed=2)))  # evicts and overwrites part of the chain
        pool = scheduler.cache.pool
        assert sorted([*pool.empty, *pool.cached]) == list(range(5))
        assert engines.run(request) == [expected]


@both_modes
def test_scopes_do_not_share(tiny_model, split):
    scopes = [cache_scope("ab", "c"), cache_scope("a", "bc"), cache_scope("ab", ""), cache_scope("a", "")]
    with Engines(tiny_model, split) as engines:
        for expected in (0, 48):
            results = [engines.run(ask(text(50), cache_scope=scope))[0] for scope in scopes]
            assert [result.start.cached_tokens for result in results] == [expected] * 4


@both_modes
@pytest.mark.parametrize("length", [15, 16, 17, 31, 32, 33])
def test_a_hit_at_a_block_edge(tiny_model, split, length):
    with Engines(tiny_model, split) as engines:
        (cold,), (warm,) = engines.run(ask(text(length), 20)), engines.run(ask(text(length), 20))
    assert warm == cold
    assert (cold.start.cached_tokens, warm.start.cached_tokens) == (0, (length - 1) // BLOCK_SIZE * BLOCK_SIZE)


@both_modes
def test_caching_can_be_turned_off(tiny_model, split):
    with Engines(tiny_model, split, prefix_caching=False) as engines:
        assert [engines.run(ask(text(50)))[0].start.cached_tokens for _ in range(2)] == [0, 0]


def test_each_turn_reuses_the_last_with_its_reply(tiny_model):
    with Engines(tiny_model) as engines:
        history = []
        for turn in range(5):
            prompt = history + text(30, seed=turn)
            (result,) = engines.run(ask(prompt, 40))
            assert result.start.cached_tokens == max(0, len(history) - 1) // BLOCK_SIZE * BLOCK_SIZE
            history = prompt + result.tokens


def test_only_missing_blocks_move(tiny_model):
    with Engines(tiny_model, split=True, max_model_len=2048) as engines:
        receiver, block = engines.decode.receiver, engines.decode.pages.block_bytes
        engines.run(ask(text(2000)))
        assert receiver.bytes_received == 124 * block
        engines.run(ask(text(2000)))
        assert receiver.bytes_received == 124 * block
        (longer,) = engines.run(ask(text(2040)))
        assert receiver.bytes_received == 126 * block
        # Decode computed block 124 as its tail, so prefill must compute it too before it can go on.
        assert (engines.prefill.tokens_computed, longer.start.cached_tokens) == (127 * BLOCK_SIZE, 124 * BLOCK_SIZE)


def test_prefill_serves_its_own_hits(tiny_model):
    with Engines(tiny_model, split=True, blocks=10, max_model_len=160) as engines:
        (cold,) = engines.run(ask(text(100)))
        source, engines.source = engines.source, None
        engines.run(ask(text(156, seed=1)))  # takes all of decode's pool
        engines.source = source
        (warm,) = engines.run(ask(text(100)))
        assert (warm, warm.start.cached_tokens, engines.prefill.tokens_computed) == (cold, 96, 96)


@both_modes
def test_a_burst_computes_and_moves_its_prefix_once(tiny_model, split):
    with Engines(tiny_model, split, max_model_len=2048) as engines:
        results = engines.run(*[ask(text(1500) + text(20, seed=user + 1), 1) for user in range(8)])
        shared = 1500 // BLOCK_SIZE * BLOCK_SIZE
        assert sum(engine.tokens_computed for engine in engines.all) == shared + 8 * (1520 - shared)
        assert engines.decode.receiver.bytes_received == split * (93 + 8) * engines.decode.pages.block_bytes
        assert [result.start.cached_tokens for result in results] == [0] + [shared] * 7


@both_modes
def test_a_follower_takes_over_from_a_producer_that_aborts(tiny_model, split):
    with Engines(tiny_model) as engines:
        expected = engines.run(ask(text(400)))
    with Engines(tiny_model, split, max_num_batched_tokens=32) as engines:
        producer, follower = engines.submit(ask(text(400))), engines.submit(ask(text(400)))
        engines.until(lambda: engines.decode.scheduler.cache.pool.in_use > 4)
        engines.decode.abort(producer)
        assert engines.finish([follower]) == expected
        engines.wait_clean()


def test_evicted_blocks_come_back_from_host_memory(tiny_model):
    with Engines(tiny_model, blocks=10, max_model_len=160, kv_offload_memory="1MiB") as engines:
        cold = [engines.run(ask(text(150, seed)))[0] for seed in range(3)]
        warm = [engines.run(ask(text(150, seed)))[0] for seed in range(3)]
    assert warm == cold
    assert [result.start.cached_tokens for result in warm] == [144] * 3


def test_eviction_takes_the_oldest_chain_from_its_tail():
    cache = Cache((Group(Attention()),), blocks=6)
    old, new = (Sequence(text(48, seed), b"") for seed in range(2))
    for sequence in (old, new):
        cache.open(sequence)
        sequence.tables[0].grow(48)
        cache.advance(sequence, 48)
    for sequence in (old, new):
        cache.release(sequence)
    for evicted in [sequence.tables[0].key(slot) for sequence in (old, new) for slot in (2, 1, 0)]:
        assert evicted in cache.pool.holders
        cache.pool.allocate()
        assert evicted not in cache.pool.holders


def test_auto_follows_measured_step_times():
    flat, steep = StepTimes(), StepTimes()
    assert flat.spare(8) == 0
    for tokens in (1, 8, 64):
        flat.record(tokens, 0.02)
        steep.record(tokens, 0.02 * tokens)
    assert (flat.spare(8), steep.spare(8)) == (120, 8)


def test_auto_takes_on_prompts_when_prefill_is_behind_and_paces_them(tiny_model):
    requests = [ask(text(20), 60), ask(text(500, seed=1)), ask(text(200, seed=2))]
    with Engines(tiny_model) as engines:
        expected = engines.run(*requests)
    with Engines(tiny_model, split=True, disaggregate="auto") as engines:
        decode, stream = engines.decode, engines.submit(requests[0])
        engines.until(lambda: engines.results[stream].tokens)
        decode.scheduler.spare = lambda streams: 20
        tickets, before = [stream, *map(engines.submit, requests[1:])], decode.tokens_computed
        engines.step()
        assert decode.tokens_computed - before == 1 + 20
        assert engines.finish(tickets) == expected
        assert engines.prefill.tokens_computed == 16 + 496


@pytest.mark.parametrize(("mode", "blocks_moved"), [("auto", 0), ("always", 1)])
def test_auto_computes_a_short_gap_itself(tiny_model, mode, blocks_moved):
    """Whatever the timings: 32 tokens cost at most twice what 16 do."""
    with Engines(tiny_model, split=True, disaggregate=mode) as engines:
        receiver, block = engines.decode.receiver, engines.decode.pages.block_bytes
        engines.run(ask(text(512 - 16), 1))
        assert receiver.bytes_received == 30 * block
        engines.run(ask(text(32, seed=1), 1))
        assert receiver.bytes_received == (30 + blocks_moved) * block


@pytest.mark.parametrize(("question", "fetches"), [(100, False), (280, True)])
def test_auto_answers_a_short_turn_without_having_the_reply_recomputed(tiny_model, monkeypatch, question, fetches):
    monkeypatch.setattr(StepTimes, "spare", lambda self, tokens: 16)
    with Engines(tiny_model, split=True, disaggregate="auto") as engines:
        (first,) = engines.run(ask(text(60), 160))
        before, turn = engines.prefill.tokens_computed, ask(text(60) + first.tokens + text(question, seed=1))
        results = engines.run(turn)
        assert before == 48 and (engines.prefill.tokens_computed > before) == fetches
    with Engines(tiny_model) as engines:
        assert results == engines.run(turn)


def test_auto_does_not_take_a_prompt_that_it_computed_for_a_reply(tiny_model, monkeypatch):
    """Or a system prompt that was computed here once would keep all of its users from the prefill workers."""
    monkeypatch.setattr(StepTimes, "spare", lambda self, tokens: 16)
    with Engines(tiny_model, split=True, disaggregate="auto") as engines:
        source, engines.source = engines.source, None
        engines.run(ask(text(300), 40))
        engines.source = source
        engines.run(ask(text(300) + text(100, seed=1)))
        assert engines.prefill.tokens_computed == 384


def test_memory_is_taken_ahead_of_use_and_no_cached_value_changes(tiny_model, monkeypatch):
    def resident():
        (area,) = (area for area in psutil.Process().memory_maps(grouped=False) if holds(area, pool.data_ptr()))
        return area.rss

    def holds(area, address):
        start, stop = (int(bound, 16) for bound in area.addr.split("-"))
        return start <= address < stop

    monkeypatch.setattr(pages, "AHEAD_TOKENS", 1 << 30)
    monkeypatch.setattr(pages, "AHEAD_BYTES", 64 << 20)
    with Engines(tiny_model) as engines:
        (cold,), pool = engines.run(ask(text(200))), engines.decode.pages.settled()
        gc.collect()  # an earlier pool may be part of the same mapping
        before = resident()
        while engines.decode.pages.touch_ahead():
            pass
        assert 48 << 20 <= resident() - before <= 80 << 20
        (warm,) = engines.run(ask(text(200)))
        assert warm == cold and warm.start.cached_tokens == 192

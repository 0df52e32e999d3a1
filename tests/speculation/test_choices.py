"""What is drafted, and when."""

import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.configs.errors import StartupError
from splitserve.engine.protocol.request import Request, Sampling
from splitserve.engine.speculation import costs, speculator, suffix
from splitserve.engine.speculation.costs import Costs
from splitserve.engine.speculation.suffix import History
from splitserve.kernels.cpu.backend import CpuBackend
from support.checkpoints import write_tiny_llama
from support.engines import Engines

TEXT = random.Random(0).sample(range(20, 49152), k=5000)
REPEATER = Request("repeats", TEXT[:20], 100, Sampling(0, logit_bias={5: 100}))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=200), st.integers(1, 200))
def test_a_draft_is_what_followed_an_earlier_ending(whole, prompt):
    tokens = whole[:prompt]
    history = History(tokens)
    for token in whole[prompt:]:
        history.update()
        tokens.append(token)
    history.update()
    following = {tokens[end] for end in range(2, len(tokens)) if tokens[end - 2 : end] == tokens[-2:]}
    assert bool(history.chances(1)) == bool(following)
    assert not following or history.continuation(1)[0] in following


def test_a_long_prompt_is_indexed_in_slices_and_then_copied():
    history = History(TEXT + TEXT[100:110])
    for _ in range(len(TEXT) // suffix.SLICE):
        history.update()
        assert history.chances(5) == []
    history.update()
    assert history.continuation(5) == TEXT[110:115]


def test_a_match_that_keeps_holding_earns_longer_drafts():
    tokens = TEXT[:200] + TEXT[:2]
    history, chances = History(tokens), []
    for token in TEXT[2:150]:
        history.update()
        chances.append(history.chances(20)[-1])
        tokens.append(token)
    assert chances[0] < 0.01 and chances[-1] > 0.8


def test_costs_are_hopeful_about_the_unknown_and_forget_the_old():
    known, rows = Costs(), np.array([1, 2, 4])
    known.record(1, 1, 5.0)
    assert known.estimate(1, rows) is None
    known.record(1, 1, 1.0)
    assert known.estimate(1, rows).tolist() == [1, 1, 2]
    assert known.estimate(4, rows * 4) is None
    for _ in range(2):
        known.record(1, 4, 4.0)
    assert known.estimate(1, rows).tolist() == [1, 2, 4]
    for _ in range(costs.LIFETIME):
        known.tick()
    assert known.estimate(1, rows) is None


@pytest.fixture
def engines(tiny_model, monkeypatch):
    monkeypatch.setattr(Costs, "estimate", lambda self, streams, rows: np.ones(len(rows)))
    with Engines(tiny_model, threads=1, max_num_batched_tokens=64) as engines:
        yield engines


def test_a_repeating_reply_takes_few_steps(engines):
    assert engines.run(REPEATER)[0].tokens == [5] * 100
    assert engines.decode.steps < 15


def test_nothing_is_drafted_when_rows_cost_in_proportion(engines, monkeypatch):
    monkeypatch.setattr(Costs, "estimate", lambda self, streams, rows: rows * 1.0)
    engines.run(REPEATER)
    assert engines.decode.speculator.drafted == 0


def test_nothing_is_drafted_in_a_crowd(engines):
    engines.run(*[Request("", TEXT[:2], 20, REPEATER.sampling)] * (speculator.MOST_STREAMS + 1))
    assert engines.decode.speculator.drafted == 0


def test_nothing_is_drafted_while_another_worker_needs_the_cores(engines, monkeypatch):
    monkeypatch.setattr(CpuBackend, "crowded", True)
    engines.run(REPEATER)
    assert engines.decode.speculator.drafted == 0


def test_drafting_waits_until_a_prompt_is_done(engines):
    stream, prompt = engines.submit(REPEATER), engines.submit(Request("long", TEXT[:500], 1))
    engines.finish([prompt])
    assert len(engines.results[stream].tokens) > 5 and engines.decode.speculator.drafted == 0
    engines.finish([stream])
    assert engines.decode.speculator.accepted > 50


def test_a_last_token_in_flight_does_not_pause_the_others_drafts(tiny_model, monkeypatch):
    monkeypatch.setattr(Costs, "estimate", lambda self, streams, rows: np.ones(len(rows)) if streams == 1 else None)
    monkeypatch.setattr(CpuBackend, "asynchronous", True)
    with Engines(tiny_model, threads=1) as engines:
        engines.submit(REPEATER)
        engines.finish([engines.submit(Request("short", TEXT[30:40], 10))])
        assert engines.decode.speculator.drafted > 0


def test_a_draft_model_needs_the_same_vocabulary(tiny_model, tmp_path):
    path = write_tiny_llama(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match="vocabularies differ"):
        Engines(tiny_model, threads=1, draft_model=str(tmp_path))


def test_a_draft_model_comes_out_of_the_memory_budget(tiny_model):
    with Engines(tiny_model, threads=1) as alone, Engines(tiny_model, threads=1, draft_model=str(tiny_model)) as both:
        assert alone.decode.info.blocks_total - both.decode.info.blocks_total == 1024
    with pytest.raises(StartupError, match="raise --kv-cache-memory"):
        Engines(tiny_model, threads=1, draft_model=str(tiny_model), kv_cache_memory="8MiB")

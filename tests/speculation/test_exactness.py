"""Whatever is drafted, tokens and log-probabilities equal those of a worker that does not speculate."""

import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from splitserve.configs.folders import cache_folder
from splitserve.engine import engine
from splitserve.engine.protocol.request import Request, Sampling, Thinking
from splitserve.engine.speculation import small_copy
from splitserve.engine.speculation.costs import Costs
from splitserve.kernels.cpu.backend import CpuBackend
from support import engines as support
from support import families
from support.checkpoints import write_tiny_llama

pytestmark = pytest.mark.usefixtures("free_drafts")
Engines = partial(support.Engines, threads=1)
TEXT = random.Random(0).choices(range(20, 49152), k=150)
LOOPING = {5: 30, 6: 30, 7: 30}
REQUESTS = [
    Request("greedy", TEXT[:15], 70, Sampling(0), logprobs=0),
    Request("seeded", TEXT[:47], 60, Sampling(0.8, 0.95, seed=1), logprobs=2, prompt_logprobs=1),
    Request("loops", TEXT[:33], 60, Sampling(0.3, logit_bias=LOOPING, seed=2)),
    Request("stops", TEXT[:100], 60, Sampling(logit_bias={2: 100}), min_tokens=31, stop_ids=[2]),
    Request("penalised", TEXT, 42, Sampling(0, frequency_penalty=2, logit_bias=LOOPING), logprobs=1),
    Request("thinks", TEXT[:70], 60, thinking=Thinking(10, 11, [198, 11], True, 19), response_max_tokens=25),
    Request("grammar", TEXT[5:90], 60, grammar=LLMatcher.grammar_from_regex("[0-9]{40}"), stop_ids=[2]),
]
TIGHT = dict(blocks=14, max_model_len=192, max_num_batched_tokens=40)


class Asynchronous(CpuBackend):
    asynchronous = True

    def __init__(self):
        super().__init__(torch.float32, 1, cache_folder(), None)


class Oracle:
    """Knows the answers, and gives them with seeded mistakes, as long as there is room for."""

    def __init__(self, requests, results, mistakes=0.2):
        self.answers = {request.id: result.tokens for request, result in zip(requests, results, strict=True)}
        self.random, self.mistakes = random.Random(0), mistakes

    def chances(self, stream, most):
        return [1.0] * most

    def seconds(self, streams):
        return 0

    def propose(self, rooms, least):
        def drafts(reply, room):
            ahead = (self.answers[reply.request.id] + [9] * room)[reply.length :][:room]
            return [9 if self.random.random() < self.mistakes else token for token in ahead]

        return {stream: drafts(stream.reply, room) for stream, room in rooms.items()}

    def forget(self, stream):
        pass


@pytest.fixture
def free_drafts(monkeypatch):
    """Takes the clock, and whatever else runs on this machine, out of the decision."""
    monkeypatch.setattr(Costs, "estimate", lambda self, streams, rows: np.full(len(rows), float(len(rows) > 1)))
    monkeypatch.setattr(CpuBackend, "crowded", False)
    # Whether streams start together depends on transfers and grammars, and these replies are too short to await calm.
    monkeypatch.setattr("splitserve.engine.speculation.speculator.CALM_STEPS", 1)


def plain(folder, requests=REQUESTS):
    with Engines(folder, speculate="off", prefix_caching=False) as engines:
        results = [engines.run(request)[0] for request in requests]
        assert engines.decode.speculator.drafted == 0
        return results


@pytest.fixture(scope="module")
def expected(tiny_model):
    return plain(tiny_model)


@pytest.mark.parametrize(
    "settings",
    [
        dict(split=True, max_num_batched_tokens=15),
        dict(backend=Asynchronous, max_num_seqs=7),
        dict(backend=Asynchronous, split=True, **TIGHT),
        TIGHT,
    ],
    ids=["few tokens", "few outputs", "overlapped and short of blocks", "short of blocks"],
)
def test_right_and_wrong_drafts(tiny_model, expected, settings):
    with Engines(tiny_model, **settings) as engines:
        speculator = engines.decode.speculator
        speculator.proposers[:] = [Oracle(REQUESTS, expected)]
        assert engines.run(*REQUESTS[:3]) + engines.run(*REQUESTS[3:]) == expected
        assert speculator.drafted > speculator.accepted > 50
        engines.wait_clean()


def test_a_stop_token_among_right_drafts_ends_the_reply(tiny_model, expected):
    request = Request("seeded", TEXT[:47], 60, REQUESTS[1].sampling, stop_ids=[expected[1].tokens[30]])
    with Engines(tiny_model) as engines:
        engines.decode.speculator.proposers[:] = [Oracle(REQUESTS, expected, mistakes=0)]
        (result,) = engines.run(request)
        assert (result.tokens, result.finish) == (expected[1].tokens[:31], "stop")
        assert engines.decode.steps < 10


def test_the_next_turn_reuses_only_what_was_accepted(tiny_model, expected):
    following = Request("next", REQUESTS[0].prompt + expected[0].tokens + TEXT[:5], 5, Sampling(0), logprobs=1)
    with Engines(tiny_model) as engines:
        engines.decode.speculator.proposers[:] = [Oracle(REQUESTS, expected)]
        engines.run(REQUESTS[0])
        engines.decode.speculator.proposers.clear()
        (result,) = engines.run(following)
    assert [result] == plain(tiny_model, [following])
    assert result.start.cached_tokens == 80


@pytest.mark.parametrize("backend", [None, Asynchronous], ids=["waiting", "overlapped"])
def test_suffix_matching(tiny_model, expected, backend):
    with Engines(tiny_model, True, backend) as engines:
        assert engines.run(*REQUESTS) == expected
        status = engines.decode.status("decode", False)
        assert status.tokens_drafted > status.drafts_accepted > 0


@pytest.mark.parametrize("backend", [None, Asynchronous], ids=["waiting", "overlapped"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny_model, backend):
    requests = [*REQUESTS[:2], Request("long", TEXT * 2, 60, Sampling(top_k=20, seed=3))]
    with Engines(tiny_model, True, backend, draft_model=str(tiny_model)) as engines:
        speculator = engines.decode.speculator
        del speculator.proposers[0]
        assert engines.run(*requests) == engines.run(*requests) == plain(tiny_model, requests)
        assert speculator.drafted == speculator.accepted > 200
        assert speculator.proposers[0]._cache.pool.in_use == 0


def test_a_draft_model_that_is_no_good(tiny_model, expected, tmp_path):
    stranger = write_tiny_llama(tmp_path, seed=1, num_hidden_layers=1, max_position_embeddings=128)
    with Engines(tiny_model, draft_model=str(stranger)) as engines:
        speculator = engines.decode.speculator
        del speculator.proposers[0]
        assert engines.run(*REQUESTS) == expected
        assert speculator.drafted > 2 * speculator.accepted


@pytest.mark.parametrize("family", ["gemma3-window-first", "qwen3.5-state-first"])
@pytest.mark.parametrize("settings", [dict(split=True), dict(backend=Asynchronous)], ids=["split", "overlapped"])
def test_windows_and_recurrent_state(family, settings):
    folder = families.tiny(family)
    requests = [Request(str(n), families.prompt(n, n), 100, Sampling(seed=n), logprobs=1) for n in (5, 48, 61)]
    wanted = plain(folder, requests)
    following = Request("next", requests[0].prompt + wanted[0].tokens + [7], 1, Sampling(0), logprobs=1)
    with Engines(folder, **settings) as engines:
        speculator = engines.decode.speculator
        speculator.proposers[:] = [Oracle(requests, wanted)]
        assert engines.run(*requests) == wanted
        assert speculator.drafted > speculator.accepted > 100
        (result,) = engines.run(following)
        assert [result] == plain(folder, [following]) and result.start.cached_tokens == 96
        engines.wait_clean()


def test_a_small_copy_is_packed_by_another_process_and_then_drafts(tmp_path, monkeypatch):
    folder, loads = write_tiny_llama(tmp_path / "model", vocab_size=512), []
    requests = [Request(str(n), families.prompt(40, n), 60, Sampling(n, seed=n), logprobs=1) for n in (0, 1)]
    wanted = plain(folder, requests)
    # A cache with the compiled kernels, but without a copy from an earlier run.
    (tmp_path / "kernels").symlink_to(cache_folder() / "kernels")
    monkeypatch.setenv("SPLITSERVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(small_copy, "LEAST_WEIGHT_BYTES", 0)
    monkeypatch.setattr(engine, "load_draft", lambda *arguments: loads.append(arguments) or (arguments[0], None))
    with Engines(folder, split=True) as engines:
        (loaded, settings), speculator = loads[0], engines.decode.speculator
        maker = small_copy.CopyMaker(loaded, settings, engines.decode)
        assert not loaded.small_copy.cached
        speculator.proposers.clear()
        engines.until(lambda: maker.tend(nullcontext) or speculator.proposers)
        assert engines.run(*requests) == wanted
        assert speculator.drafted > speculator.accepted > 60
        engines.wait_clean()

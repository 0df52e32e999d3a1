"""The GPU's way of stepping, on CPU kernels: tokens collected a step late, and pages sent by layer and by handle."""

import random

import pytest
import torch
from llguidance import LLMatcher

from splitserve.configs.folders import cache_folder
from splitserve.engine.protocol.request import Request, Sampling, Thinking
from splitserve.engine.transfer import sender
from splitserve.kernels.cpu.backend import CpuBackend
from splitserve.kernels.interface import Download
from support.engines import Engines

TEXT = random.Random(0).choices(range(20, 49152), k=150)
REQUESTS = [
    Request("plain", TEXT[:47], 40, Sampling(seed=1), logprobs=2),
    Request("one", TEXT[:32], 1, logprobs=0, prompt_logprobs=1),
    Request("stops", TEXT[:100], 40, Sampling(logit_bias={2: 100}), min_tokens=11, stop_ids=[2]),
    Request("penalised", TEXT, 40, Sampling(0, frequency_penalty=2, logit_bias={5: 30, 6: 30}), logprobs=1),
    Request("thinks", TEXT[:70], 40, thinking=Thinking(10, 11, [198, 11], True, 9), response_max_tokens=15),
    Request("grammar", TEXT[5:90], 40, grammar=LLMatcher.grammar_from_regex("[0-9]{20}"), stop_ids=[2]),
]


class Slow(Download):
    polls = 0

    def ready(self):
        self.polls += 1
        return self.polls > 2


class Asynchronous(CpuBackend):
    asynchronous = True

    def __init__(self, shelf=None):
        super().__init__(torch.float32, 1, cache_folder(), None)
        self.shelf, self.neighbourhood = shelf, None if shelf is None else "here"

    def download(self, tensors):
        return Slow(tensors)

    def export_pages(self, layers, blocks, by_handle):
        (data,) = super().export_pages(layers, blocks, False).wait()
        if by_handle:
            self.shelf.append(data)
            data = torch.tensor([len(self.shelf) - 1]).view(torch.uint8)
        return Slow([data])

    def import_pages(self, layers, blocks, data, by_handle):
        super().import_pages(layers, blocks, self.shelf[data.view(torch.int64)] if by_handle else data, False)


@pytest.fixture(scope="module")
def expected(tiny_model):
    with Engines(tiny_model, prefix_caching=False) as engines:
        return [engines.run(request)[0] for request in REQUESTS]


@pytest.mark.parametrize("mode", ["mixed", "bytes", "handles"])
@pytest.mark.parametrize(
    "settings",
    [{}, dict(max_num_batched_tokens=3), dict(blocks=12, max_model_len=192, max_num_batched_tokens=40)],
    ids=str,
)
def test_the_answer_is_the_same(tiny_model, expected, monkeypatch, mode, settings):
    monkeypatch.setattr(sender, "MESSAGE_BYTES", 1)
    shelf = [] if mode == "handles" else None
    with Engines(tiny_model, mode != "mixed", lambda: Asynchronous(shelf), **settings) as engines:
        assert engines.run(*REQUESTS) == expected
        assert engines.run(*REQUESTS) == expected
        assert engines.decode.receiver.failures == 0 and bool(shelf) == (mode == "handles")
        engines.wait_clean()


def test_a_step_is_launched_before_the_last_one_is_collected(tiny_model):
    with Engines(tiny_model, backend=Asynchronous) as engines:
        ticket = engines.submit(REQUESTS[0])
        for steps in range(1, 5):
            engines.step()
            assert (engines.decode.steps, len(engines.results[ticket].tokens)) == (steps, steps - 1)
        engines.decode.abort(ticket)
        assert engines.decode.step() == []
        engines.wait_clean()


def test_a_handle_that_will_not_open_costs_one_transfer(tiny_model, expected):
    class Distant(Asynchronous):
        def import_pages(self, layers, blocks, data, by_handle):
            CpuBackend.import_pages(self, layers, blocks, data, by_handle)

    with Engines(tiny_model, True, lambda: Distant([]), prefix_caching=False) as engines:
        assert [engines.run(REQUESTS[0])[0] for _ in range(3)] == [expected[0]] * 3
        assert (engines.decode.receiver.failures, engines.decode.receiver.bytes_received > 0) == (1, True)

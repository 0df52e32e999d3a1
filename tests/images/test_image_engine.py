"""Images in the engine: transformers' answer on every back end, and the same bits by every path."""

from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from splitserve.engine.protocol.request import Request, Sampling
from splitserve.engine.speculation.costs import Costs
from splitserve.kernels.cpu.backend import CpuBackend
from splitserve.kernels.reference import ReferenceBackend
from support.api import user
from support.engines import Engines
from support.pictures import asking, noise, saved, their_inputs, their_processor

ONE, OTHER, WIDE = saved(noise(90, 60)), saved(noise(90, 60, seed=1)), saved(noise(90, 20))
TILES = 7  # of ONE and of OTHER


@pytest.fixture(scope="module")
def ask(front):
    def ask(*pieces, **fields):
        defaults = dict(max_tokens=8, seed=1, logprobs=True, top_logprobs=2, ignore_eos=True)
        return front.request(messages=[asking(*pieces)], **defaults | fields)

    return ask


@pytest.fixture(scope="module")
def crowd(ask, front):
    text = front.request(messages=[user("No picture here.")], max_tokens=40, seed=2, logprobs=True)
    return [text, ask(ONE, "What?"), ask("Compare", OTHER, "with", WIDE, "in a few plain words."), ask(ONE, "Why?")]


@pytest.fixture(scope="module")
def alone(tiny_vlm, crowd):
    with Engines(tiny_vlm, prefix_caching=False) as engines:
        return [engines.run(request)[0] for request in crowd]


def encoded(engines):
    return [engine.encoder.tiles_encoded for engine in engines.all]


REFERENCE = partial(ReferenceBackend, torch.float32)


@pytest.mark.parametrize("backend", [None, REFERENCE], ids=["cpu", "reference"])
def test_logprobs_match_transformers(tiny_vlm, front, backend):
    from transformers import AutoModelForImageTextToText

    messages = [asking("See", WIDE, "and", ONE, "Well?")]
    request = front.request(messages=messages, max_tokens=3, logprobs=True, ignore_eos=True)
    with Engines(tiny_vlm, backend=backend, max_num_batched_tokens=32, max_num_seqs=2) as engines:
        (result,) = engines.run(request)

    inputs = their_inputs(their_processor(tiny_vlm), messages)
    tokens = torch.tensor([request.prompt + result.tokens[:-1]])
    with torch.no_grad():
        logits = AutoModelForImageTextToText.from_pretrained(tiny_vlm)(tokens, pixel_values=inputs.pixel_values).logits
    expected = logits[0, -3:].log_softmax(1)[range(3), result.tokens]
    assert [logprob.value for logprob in result.logprobs] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, dict(split=True), dict(max_num_batched_tokens=7, max_num_seqs=4), dict(threads=1), dict(threads=3)],
    ids=str,
)
def test_a_crowd_gets_the_same_bits_cold_and_cached(tiny_vlm, crowd, alone, settings):
    with Engines(tiny_vlm, **settings) as engines:
        assert engines.run(*crowd) == alone
        assert engines.run(*crowd) == alone
        assert sum(encoded(engines)) == encoded(engines)[-1] == 2 * TILES + 4
        engines.wait_clean()


@pytest.mark.parametrize("split", [False, True])
def test_preempted_and_moved_requests_get_the_same_bits(tiny_vlm, crowd, alone, split):
    with Engines(tiny_vlm, split=split) as engines:
        for request, whole in zip(crowd, alone, strict=True):
            (moved,) = engines.finish([engines.submit(request, whole.tokens[:3])])
            assert (moved.tokens, moved.logprobs) == (whole.tokens, whole.logprobs[3:])
    with Engines(tiny_vlm, split=split, prefix_caching=False) as engines:
        ticket, scheduler = engines.submit(crowd[2]), engines.decode.scheduler
        for moment in (lambda: sum(encoded(engines)) >= 3, lambda: len(engines.results[ticket].tokens) >= 3):
            engines.until(moment)
            scheduler.preempt(scheduler.running[0])
        assert engines.finish([ticket]) == [alone[2]]


def test_the_same_text_with_another_image_is_no_hit(tiny_vlm, ask):
    one, other = ask(ONE, "What?"), ask(OTHER, "What?")
    with Engines(tiny_vlm, split=True) as engines:
        (first,), (second,) = engines.run(one), engines.run(other)
        assert one.prompt == other.prompt and first.logprobs != second.logprobs
        assert second.start.cached_tokens == 0 and encoded(engines) == [0, 2 * TILES]
        engines.run(ask(ONE, "What?", cache_salt="another tenant"))
        assert encoded(engines) == [0, 3 * TILES]


@pytest.mark.parametrize("disaggregate", ["auto", "always"])
def test_a_second_question_encodes_nothing_wherever_the_blocks_end(tiny_vlm, ask, disaggregate):
    with Engines(tiny_vlm, split=True, disaggregate=disaggregate) as engines:
        for shift in range(0, 16, 3):
            pieces, before = ("a " * shift, saved(noise(90, 20, seed=shift))), encoded(engines)[1]
            engines.run(ask(*pieces, "Hm?"))
            for question in ("Why?", "And what is there to say about its colours, and its shapes, at some length?"):
                request = ask(*pieces, question)
                (result,) = engines.run(request)
                assert result.start.cached_tokens > request.images[0].starts[-1]
            assert encoded(engines) == [0, before + 4]


def test_a_stream_gets_a_token_between_any_two_tiles(tiny_vlm, ask, crowd):
    with Engines(tiny_vlm, speculate="off") as engines:
        stream = engines.results[engines.submit(replace(crowd[0], max_tokens=400, stop_ids=[]))]
        engines.until(lambda: stream.tokens)
        engines.submit(ask(ONE))
        engines.submit(ask(OTHER))
        while (tiles := sum(encoded(engines))) < 2 * TILES:
            tokens = len(stream.tokens)
            engines.step()
            assert len(stream.tokens) == tokens + 1 and sum(encoded(engines)) <= tiles + 1


@pytest.mark.parametrize("split", [False, True])
def test_an_image_that_a_worker_cannot_decode_fails_only_its_request(tiny_vlm, crowd, alone, split):
    broken = replace(crowd[1], images=[replace(crowd[1].images[0], data=b"no image", digest=b"other")])
    with Engines(tiny_vlm, split=split) as engines:
        failed, *others = engines.run(broken, *crowd)
        assert failed.finish == "error" and "not a PNG" in failed.error and others == alone
        engines.wait_clean()


def test_a_moved_request_sees_its_last_tile_beside_a_stream_that_drafts(tiny_vlm, ask, monkeypatch):
    monkeypatch.setattr(Costs, "estimate", lambda self, streams, rows: np.full(len(rows), float(len(rows) > 1)))
    monkeypatch.setattr(CpuBackend, "crowded", False)
    shifted = (ask("a " * shift, WIDE) for shift in range(16))
    request = next(request for request in shifted if len(request.prompt) % 16 == 14)
    assert request.images[0].starts[-1] + 16 > len(request.prompt) - 14
    with Engines(tiny_vlm) as engines:
        (whole,) = engines.run(request)
        stream = engines.results[engines.submit(Request("loops", [5] * 9, 400, Sampling(0, logit_bias={5: 100})))]
        engines.until(lambda: len(stream.tokens) > 20)
        (moved,) = engines.finish([engines.submit(request, whole.tokens[:1])])
        assert (moved.tokens, moved.logprobs) == (whole.tokens, whole.logprobs[1:])
        assert engines.decode.speculator.accepted > 0

"""The promise: tokens and log-probabilities equal, to the bit, those of one uncached mixed worker serving alone."""

import random

import pytest

from splitserve.engine.protocol.request import Request, Sampling
from support.checkpoints import SMALL_MODEL
from support.engines import Engines

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0.8, top_p=0.95, seed=1),
    Sampling(top_k=40, min_p=0.02, seed=2, choice=1),
    Sampling(presence_penalty=0.5, frequency_penalty=0.3, repetition_penalty=1.2, logit_bias={7: 6}, seed=3),
]
STEM = random.Random(0).choices(range(20, 49152), k=200)


def traffic(lengths, max_tokens):
    """Prompts that share prefixes of many lengths, one of them scored."""
    rng = random.Random(1)
    return [
        Request(
            str(length),
            STEM[: length - index % 3 * 5] + rng.choices(range(20, 49152), k=index % 3 * 5),
            max_tokens,
            SAMPLINGS[index % 4],
            logprobs=3,
            prompt_logprobs=2 if index == 4 else None,
        )
        for index, length in enumerate(lengths)
    ]


REQUESTS = traffic([1, 15, 16, 17, 47, 31, 32, 33, 127, 128, 129, 200], 40)


def alone(model, requests, **settings):
    with Engines(model, prefix_caching=False, threads=1, **settings) as engines:
        return [engines.run(request)[0] for request in requests]


@pytest.fixture(scope="module", params=["bfloat16", "float16", "float32"])
def baseline(request, tiny_model):
    return request.param, alone(tiny_model, REQUESTS, dtype=request.param)


@pytest.mark.parametrize("split", [False, True], ids=["mixed", "split"])
@pytest.mark.parametrize(
    "settings",
    [
        dict(prefix_caching=False),
        dict(max_num_batched_tokens=7, threads=2),
        dict(max_num_batched_tokens=50, threads=3, max_num_seqs=5),
        dict(disaggregate="auto"),
    ],
    ids=str,
)
def test_in_a_crowd_cold_then_warm(tiny_model, baseline, split, settings):
    dtype, expected = baseline
    with Engines(tiny_model, split, dtype=dtype, **settings) as engines:
        assert engines.run(*REQUESTS) == expected
        assert engines.run(*REQUESTS) == expected
        assert (engines.decode.receiver.bytes_received > 0, engines.decode.receiver.failures) == (split, 0)
        engines.wait_clean()


@pytest.mark.parametrize("split", [False, True], ids=["mixed", "split"])
@pytest.mark.parametrize("offload", [0, "200KiB"])
def test_under_preemption_and_constant_eviction(tiny_model, baseline, split, offload):
    dtype, expected = baseline
    with Engines(tiny_model, split, dtype=dtype, blocks=15, max_model_len=240, kv_offload_memory=offload) as engines:
        assert engines.run(*REQUESTS, *REQUESTS) == expected * 2
        assert engines.decode.scheduler.preemptions > 0
        engines.wait_clean()


def test_resuming_from_any_token(tiny_model, baseline):
    dtype, expected = baseline
    with Engines(tiny_model, split=True, dtype=dtype) as engines:
        for request, whole, cut in zip(REQUESTS, expected, [1, 15, 16, 17, 39, 40] * 2, strict=True):
            (rest,) = engines.finish([engines.submit(request, whole.tokens[:cut])])
            assert (rest.tokens, rest.logprobs, rest.finish) == (whole.tokens, whole.logprobs[cut:], whole.finish)


def test_on_real_weights():
    requests = traffic([17, 40, 64, 65, 30, 140], 24)
    with Engines(SMALL_MODEL, True, blocks=12, max_model_len=192, max_num_batched_tokens=37, threads=2) as engines:
        assert engines.run(*requests) == alone(SMALL_MODEL, requests)
        assert engines.decode.scheduler.preemptions > 0

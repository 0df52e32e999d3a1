"""The CPU sampler against the reference, which sorts."""

import math

import pytest
import torch

from splitserve.configs.folders import cache_folder
from splitserve.kernels.cpu.backend import CpuBackend
from splitserve.kernels.interface import Draws
from splitserve.kernels.reference import ReferenceBackend

REFERENCE = ReferenceBackend(torch.float32)


@pytest.fixture(scope="module")
def cpu():
    return CpuBackend(torch.float32, 2, cache_folder(), None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draws_from(rows, temperature=(1.0,), top_k=(0,), top_p=(1.0,), min_p=(0.0,)):
    def pick(options, dtype=torch.float32):
        return torch.tensor(options, dtype=dtype)[torch.randint(len(options), (rows,))]

    keys = torch.randint(-(2**63), 2**63 - 1, (rows,))
    return Draws(pick(temperature), pick(top_k, torch.int32), pick(top_p), pick(min_p), keys)


def varied_draws(rows):
    return draws_from(
        rows, (0, 1e-30, 0.3, 0.8, 2, 100), (0, 0, 1, 5, 50, 10**6), (1, 0.95, 0.47, 1e-6), (0, 0, 0.05, 1)
    )


@pytest.mark.parametrize("vocabulary", [1, 17, 1001, 5000])
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_samples_equal_the_reference(cpu, vocabulary, ties, masked):
    logits, draws = (3 * torch.randn(200, vocabulary + 3))[:, :vocabulary], varied_draws(200)
    if ties:
        logits.round_()
    logits[:, 1::7] = -math.inf
    if masked:
        draws = draws._replace(allowed=torch.randint(-(2**31), 2**31, (200, -(-vocabulary // 32))).int() | 1)
    before = logits.clone()
    assert torch.equal(cpu.sample(logits, draws), REFERENCE.sample(logits, draws))
    assert torch.equal(logits, before)


def test_samples_follow_the_filtered_distribution(cpu):
    shares, rows = torch.tensor([0.02, 0.4, 0.03, 0.3, 0.15, 0.1]), 40_000
    drawn = cpu.sample(shares.log().expand(rows, -1), draws_from(rows, top_p=(0.9,))).bincount(minlength=6)
    assert drawn[0] == drawn[2] == 0
    torch.testing.assert_close(drawn / rows, shares * (shares > 0.05) / 0.95, rtol=0, atol=0.01)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_broken_logits_still_give_ids_in_range(cpu, poison):
    logits = torch.randn(100, 37)
    logits[:50], logits[50:, ::3] = poison, poison
    for ids in cpu.sample(logits, varied_draws(100)), cpu.score(logits, torch.zeros(100).long(), 5).top_ids:
        assert 0 <= ids.min() <= ids.max() < 37


@pytest.mark.parametrize(("vocabulary", "top"), [(3, 5), (17, 17), (1001, 0), (49152, 20)])
def test_scores_match_the_reference(cpu, vocabulary, top):
    logits, tokens = 3 * torch.randn(6, vocabulary), torch.randint(vocabulary, (6,))
    logits[:3].round_()
    logits[::2, 1::3] = -math.inf
    for ours, theirs in zip(cpu.score(logits, tokens, top), REFERENCE.score(logits, tokens, top), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)


def test_a_row_alone_gets_the_bits_it_gets_in_a_batch(cpu):
    single = CpuBackend(torch.float32, 1, cache_folder(), None)
    logits, draws = 3 * torch.randn(9, 3001), varied_draws(9)
    tokens = cpu.sample(logits, draws)
    scores = cpu.score(logits, tokens, 4)
    for row in range(9):
        own = slice(row, row + 1)
        assert single.sample(logits[own].clone(), Draws(*(setting[own] for setting in draws[:5]))) == tokens[row]
        for alone, together in zip(single.score(logits[own].clone(), tokens[own], 4), scores, strict=True):
            assert torch.equal(alone, together[own])

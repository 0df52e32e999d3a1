"""The GPU back end's sampler and scorer against the reference."""

import itertools

import pytest
import torch

from splitserve.kernels.interface import Draws
from splitserve.kernels.reference import ReferenceBackend
from support.gpu import DEVICE, TRITON_MARKS, gpu_backend

pytestmark = TRITON_MARKS
reference = ReferenceBackend(torch.float32)


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return gpu_backend()


def draws_for(settings, allowed=None):
    """`settings` holds a (temperature, top-k, top-p, min-p) for each row."""
    temperature, top_k, top_p, min_p = torch.tensor(settings, dtype=torch.float32).T
    keys = torch.randint(-(2**63), 2**63 - 1, (len(settings),))
    return Draws(temperature, top_k.int(), top_p, min_p, keys, allowed)


def strided(logits):
    """On the device, between columns that would win if they were read."""
    return torch.nn.functional.pad(logits, (1, 2), value=1e9).to(DEVICE)[:, 1:-2]


def sample(backend, logits, draws):
    given = strided(logits)
    tokens = backend.sample(given, Draws(*(None if field is None else field.to(DEVICE) for field in draws)))
    torch.testing.assert_close(given.cpu(), logits, atol=0, rtol=0, equal_nan=True)
    return tokens.tolist()


def assert_same_samples(backend, logits, draws):
    assert sample(backend, logits, draws) == reference.sample(logits, draws).tolist()


def test_every_combination_of_filters(backend):
    settings = [(0, 5, 0.5, 0.1), *itertools.product([0.7, 2], [0, 20], [1, 0.4], [0, 0.3])]
    assert_same_samples(backend, torch.randn(len(settings), 4099), draws_for(settings))


def test_extreme_settings(backend):
    settings = [(1e-30, 0, 1, 0), (1e6, 0, 1, 0), (1, 1, 1, 0), (1, 76, 1, 0), (1, 77, 1, 0), (1, 10**9, 0.9, 0)]
    settings += [(1, 0, 0, 0), (1, 0, 1e-9, 0), (1, 0, 1, 1)]
    assert_same_samples(backend, torch.randn(len(settings), 77) - 50, draws_for(settings))


def test_tokens_that_tie_at_a_cut_all_stay(backend):
    settings = [(0, 0, 1, 0), (3, 2, 1, 0), (3, 0, 0.05, 0), (3, 30, 0.5, 0)] * 4
    assert_same_samples(backend, torch.randint(-3, 1, (len(settings), 77)).float(), draws_for(settings))


def test_top_p_is_taken_over_what_top_k_leaves(backend):
    logits, draws = torch.linspace(0, 1, 77).repeat(12, 1), draws_for([(1, 4, 0.4, 0)] * 12)
    assert set(sample(backend, logits, draws)) == {75, 76}


def test_masks_and_minus_infinity(backend):
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (1, 3, 1, 0), (1, 0, 0.5, 0), (2, 50, 0.9, 0.01)] * 2
    logits = torch.randn(10, 4099).masked_fill(torch.rand(10, 4099) < 0.3, -torch.inf)
    allowed = torch.randint(-(2**31), 2**31, (10, 129), dtype=torch.int32)
    allowed[5:, :-2] = 0  # fewer are left than the last row's top-k
    assert_same_samples(backend, logits, draws_for(settings, allowed))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token(backend, value):
    logits = torch.randn(4, 77)
    logits[:2], logits[2:, ::3] = value, value
    assert set(sample(backend, logits, draws_for([(0, 0, 1, 0), (1, 5, 0.5, 0.1)] * 2))) <= set(range(77))


@pytest.mark.parametrize(("vocabulary", "top"), [(3, 5), (77, 0), (77, 1), (8195, 20)])
def test_scores(backend, vocabulary, top):
    logits, tokens = 3 * torch.randn(4, vocabulary), torch.randint(vocabulary, (4,))
    logits[0, 1::4096] += 100  # the likeliest share a lane
    logits[1] = (logits[1].clamp(max=0.4) / 2).round()  # ties, of 0.0 with -0.0 among them
    logits[2, 2:] = -torch.inf
    actual, expected = backend.score(strided(logits), tokens.to(DEVICE), top), reference.score(logits, tokens, top)
    torch.testing.assert_close([field.cpu() for field in actual], list(expected), atol=1e-5, rtol=1e-6)

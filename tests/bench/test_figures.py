from itertools import pairwise
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.server.bench.client import Choice, Chunk, Delta, PromptDetails, Reply, Transcript, Usage
from splitserve.server.bench.metrics import LatencyLimits, measure, percentile
from splitserve.server.bench.play import Recording
from splitserve.server.bench.text import Ruler, Writer, count_pieces
from splitserve.server.bench.workloads import resized

LIMITS = LatencyLimits(first_token_ms=1500, per_token_ms=300)


def test_figures_of_known_replies():
    replies = [
        Reply(10, [11, 11.25, 12], "", Usage(100, 5, PromptDetails(30))),
        Reply(10, [12, 12.125], "", Usage(200, 2, PromptDetails(0))),  # starts late
        Reply(12, [12.5, 14], "", Usage(300, 3, PromptDetails(0))),  # decodes slowly
    ]
    metrics = measure(Recording(replies, []), LIMITS, 0)
    assert (metrics.output_rate, metrics.input_rate, metrics.goodput) == (10 / 4, 600 / 2.5, 1 / 4)
    assert (metrics.first_token_p50_ms, metrics.first_token_p99_ms) == (1000, 2000)
    assert (metrics.gap_p50_ms, metrics.gap_p99_ms) == (250, 1500)
    assert (metrics.input_tokens, metrics.cached_tokens) == (200, 10)


def test_interference_counts_the_gaps_that_touch_its_window_and_counts_them_whole():
    long_prompt = Reply(100, [103, 104], "", Usage(2000, 2))
    metrics = measure(Recording([long_prompt], [[0, 99, 101, 101.5, 108, 200]]), LIMITS, 0)
    assert (metrics.gap_p50_ms, metrics.gap_max_ms, metrics.first_token_p50_ms) == (2000, 6500, 3000)
    assert metrics.output_rate is metrics.goodput is metrics.cached_tokens is None


def test_role_and_finish_chunks_are_not_tokens():
    choices = [Choice(Delta("")), Choice(Delta(reasoning="a")), Choice(Delta("")), Choice(Delta("b"))]
    transcript = Transcript()
    for now, choice in enumerate([*choices, Choice(Delta(""), "length")]):
        transcript.add(Chunk([choice]), now)
    assert transcript.arrivals == [1, 2, 3]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=300), st.sampled_from([50, 99, 100]))
def test_percentiles_match_numpy(values, percent):
    assert percentile(values, percent) == np.percentile(values, percent, method="inverted_cdf")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 30_000), st.integers())
def test_a_passage_has_the_length_asked_for(pieces, seed):
    assert count_pieces(Writer(Ruler(0, 1.5), Random(seed)).passage(1.5 * pieces)) == pieces


def test_poisson_intervals_are_exponential():
    plan = resized("poisson", {"users": 2000, "rate": 4, "input_tokens": 1}).plan(Writer(Ruler(), Random(0)))
    intervals = [later.at - earlier.at for earlier, later in pairwise(plan.conversations)]
    assert (np.mean(intervals), np.std(intervals)) == pytest.approx((0.25, 0.25), rel=0.1)

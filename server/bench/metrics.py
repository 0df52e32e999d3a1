"""The figures of one run, computed from its recording."""

import math
from itertools import pairwise
from statistics import fmean

from msgspec import Struct

from .client import Reply
from .play import Recording


class LatencyLimits(Struct, frozen=True):
    """What a reply must meet to count towards goodput."""

    first_token_ms: float
    per_token_ms: float

    def met_by(self, reply: Reply) -> bool:
        decoding_ms = 1000 * (reply.arrivals[-1] - reply.arrivals[0])
        allowed_ms = self.per_token_ms * (reply.usage.completion_tokens - 1)
        return first_token_ms(reply) <= self.first_token_ms and decoding_ms <= allowed_ms


class Metrics(Struct, frozen=True):
    """None marks a figure that the run does not define, or that the server does not report."""

    output_rate: float | None
    input_rate: float
    goodput: float | None
    first_token_p50_ms: float | None
    first_token_p99_ms: float | None
    gap_p50_ms: float | None
    gap_p99_ms: float | None
    gap_max_ms: float | None
    input_tokens: float
    cached_tokens: float | None
    client_cpu_percent: float


def percentile(values: list[float], percent: int) -> float | None:
    """By nearest rank, so the result is always a value that was observed."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else None


def first_token_ms(reply: Reply) -> float:
    return 1000 * (reply.arrivals[0] - reply.sent)


def measure(recording: Recording, limits: LatencyLimits, client_cpu_percent: float) -> Metrics:
    replies = recording.replies
    start = min(reply.sent for reply in replies)
    last_prefill = max(reply.arrivals[0] for reply in replies)
    end = max(reply.arrivals[-1] for reply in replies)
    gaps = [
        1000 * (later - earlier)
        for arrivals in recording.streams or [reply.arrivals for reply in replies]
        for earlier, later in pairwise(arrivals)
        if later >= start and earlier <= end
    ]
    firsts = [first_token_ms(reply) for reply in replies]
    details = [reply.usage.prompt_tokens_details for reply in replies]
    cached = [detail.cached_tokens for detail in details if detail and detail.cached_tokens is not None]
    # Background streams are cut off before they report usage, so a run that has them has no output rate.
    counted = not recording.streams
    return Metrics(
        output_rate=sum(reply.usage.completion_tokens for reply in replies) / (end - start) if counted else None,
        input_rate=sum(reply.usage.prompt_tokens for reply in replies) / (last_prefill - start),
        goodput=sum(map(limits.met_by, replies)) / (end - start) if counted else None,
        first_token_p50_ms=percentile(firsts, 50),
        first_token_p99_ms=percentile(firsts, 99),
        gap_p50_ms=percentile(gaps, 50),
        gap_p99_ms=percentile(gaps, 99),
        gap_max_ms=percentile(gaps, 100),
        input_tokens=fmean(reply.usage.prompt_tokens for reply in replies),
        cached_tokens=sum(cached) / len(replies) if cached else None,
        client_cpu_percent=client_cpu_percent,
    )

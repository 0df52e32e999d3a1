"""Where a request's time went. It is worked out when the request ends, from times already known."""

from collections import OrderedDict
from typing import Literal, NamedTuple

from msgspec import Struct

from .job import Job

KEPT_TIMELINES = 4096


class Phase(NamedTuple):
    name: Literal["queue", "transfer", "prefill", "decode"]
    begin: float
    end: float


def phases(job: Job, now: float) -> list[Phase]:
    """Workers report durations, which are laid out backwards from the first output, so no clocks need agree."""
    if job.start is None or job.first_output_at is None:
        return [Phase("queue", job.submitted_at, now)]
    prefill_at = max(job.submitted_at, job.first_output_at - job.start.prefill_seconds)
    transfer_at = max(job.submitted_at, prefill_at - job.start.transfer_seconds)
    laid_out = [
        Phase("queue", job.submitted_at, transfer_at),
        Phase("transfer", transfer_at, prefill_at),
        Phase("prefill", prefill_at, job.first_output_at),
        Phase("decode", job.first_output_at, now),
    ]
    return [phase for phase in laid_out if phase.end > phase.begin]


class Timeline(Struct, frozen=True, gc=False):
    outcome: str
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    failovers: int
    seconds: dict[str, float]  # of each phase that took any time; empty until a worker has reported its times


class Timelines:
    """The latest requests' timelines. Each is filed under its cache scope, so only its own tenant can name it."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[bytes, str], Timeline] = OrderedDict()

    def record(self, job: Job, outcome: str, now: float) -> None:
        if job.index:  # a client's other choices share the first one's id
            return
        request, start = job.request, job.start
        key = request.cache_scope, request.id
        self._kept[key] = Timeline(
            outcome=outcome,
            prompt_tokens=len(request.prompt),
            cached_tokens=start.cached_tokens if start else 0,
            generated_tokens=len(job.generated),
            failovers=job.failovers,
            seconds={name: end - begin for name, begin, end in phases(job, now)} if start else {},
        )
        self._kept.move_to_end(key)
        if len(self._kept) > KEPT_TIMELINES:
            self._kept.popitem(last=False)

    def find(self, scope: bytes, request_id: str) -> Timeline | None:
        return self._kept.get((scope, request_id))

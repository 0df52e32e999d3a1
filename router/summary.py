"""A router at one moment, as `GET /status` tells it. The difference of two gives rates and means."""

from msgspec import Struct

from ..engine.protocol.messages import Status, WorkerInfo


class Durations(Struct, frozen=True):
    count: int
    seconds: float  # their sum


class Totals(Struct, frozen=True):
    """Since the router started."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    first_token: Durations
    inter_token: Durations


class WorkerSummary(Struct, frozen=True):
    info: WorkerInfo
    status: Status


class Summary(Struct, frozen=True):
    epoch: str  # new at each start, when the totals begin again
    uptime_seconds: float
    ready: bool
    active_requests: int
    queued_requests: int
    totals: Totals
    workers: list[WorkerSummary]

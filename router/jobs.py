"""The life of a request: placed, fed by a worker, moved when that worker cannot go on, and ended."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ..configs.errors import StartupError
from ..configs.router import RouterConfig
from ..engine.protocol.messages import Abort, Output, Source, Submit, ToWorker
from ..engine.protocol.request import Request
from .backlog import Backlog
from .errors import Rejected, Unavailable
from .job import Job
from .metrics import Metrics
from .placement import Placement
from .registry import Registry, Worker
from .stream import Stream, Update
from .timeline import Timelines

if TYPE_CHECKING:
    from .tracing import Tracing

log = logging.getLogger(__name__)
MAX_FAILOVERS = 2  # or one poisonous request would kill every worker in turn
MAX_IDLE_MOVES = 16  # moves that are not the request's fault are free, but may not go round for ever


class Jobs:
    def __init__(
        self, workers: Registry, settings: RouterConfig, metrics: Metrics, send: Callable[[bytes, ToWorker], bool]
    ) -> None:
        self._settings = settings
        self._metrics = metrics
        self._send = send
        self._placement = Placement(workers, settings)
        self._backlog = Backlog(settings)
        self._tracing = _start_tracing(settings.otlp_traces_endpoint)
        self._live: set[Job] = set()
        self._parked: dict[Job, float] = {}  # jobs without a worker, and when each gives up
        self.timelines = Timelines()
        metrics.queued.set_function(lambda: self.queued)
        metrics.active.set_function(lambda: self.active)

    @property
    def queued(self) -> int:
        return self._backlog.requests

    @property
    def active(self) -> int:
        return len(self._live)

    def submit(self, requests: Sequence[Request]) -> Stream:
        self._backlog.admit(requests)
        stream, now = Stream(), time.monotonic()
        for index, request in enumerate(requests):
            job = Job(request, stream, index, now)
            stream.expect(index, partial(self._end, job, "aborted"))
            self._live.add(job)
            if self._tracing:
                self._tracing.begin(job)
            self._place(job)
        return stream

    def accept(self, peer: bytes, worker: Worker | None, outputs: list[Output]) -> None:
        """The router has the last word: only the next tokens of a current attempt count."""
        jobs, now, accepted = worker.jobs if worker else {}, time.monotonic(), 0
        for output in outputs:
            if (job := jobs.get(output.ticket)) is None:
                if output.finish is None:
                    self._send(peer, Abort(output.ticket))
            elif output.position != len(job.generated):
                self.move(job, "a message from its worker went missing")
            elif output.finish == "error":
                self._fail(job, Rejected(output.error or "A worker refused the request."))
            else:
                accepted += len(output.tokens)
                self._advance(job, output, now)
        self._metrics.generated_tokens.inc(accepted)

    def move(self, job: Job, reason: str) -> None:
        """Resumes a job from its tokens, at no cost to its failovers."""
        job.idle_moves += 1
        if job.idle_moves > MAX_IDLE_MOVES:
            self._fail(job, Unavailable(f"The request was moved {MAX_IDLE_MOVES} times without making progress."))
        elif job in self._live:
            self._metrics.moves.inc()
            self._resume(job, reason)

    def fail_over(self, job: Job) -> None:
        if job.failovers == MAX_FAILOVERS:
            self._fail(job, Unavailable(f"{MAX_FAILOVERS + 1} workers failed while running this request."))
        elif job in self._live:  # it may have ended with a sibling
            job.failovers += 1
            self._metrics.failovers.inc()
            self._resume(job, "its worker was lost")

    def retry_parked(self) -> None:
        now = time.monotonic()
        for job, deadline in list(self._parked.items()):
            if job in self._live and not self._place(job) and now >= deadline:
                self._fail(job, Unavailable(f"No worker returned within {self._settings.failover_grace:g} seconds."))

    def close(self) -> None:
        for job in list(self._live):
            self._fail(job, Unavailable("The server is shutting down."))
        if self._tracing:
            self._tracing.close()

    def _place(self, job: Job) -> bool:
        """Hands the job to a worker, or parks it."""
        if place := self._placement.choose(job.request):
            worker, source = place
            ticket = secrets.randbits(63)
            named = source and Source(source.info.id, source.info.kv_address)
            if self._send(worker.peer, Submit(ticket, job.request, job.generated, named)):
                job.attach(ticket, worker, source)
                self._parked.pop(job, None)
                log.debug("%s: placed on worker %s", job.request.id, worker.info.id)
                return True
        self._parked.setdefault(job, time.monotonic() + self._settings.failover_grace)
        return False

    def _advance(self, job: Job, output: Output, now: float) -> None:
        tokens, finish = output.tokens, output.finish
        if tokens or finish in ("stop", "length"):
            update = Update(job.index, tokens, output.logprobs, finish if finish in ("stop", "length") else None)
            if job.first_output_at is None:
                job.first_output_at = now
                job.start = update.start = output.start
                self._backlog.release(job.request)
                self._metrics.began(job, now)
            else:
                self._metrics.inter_token.observe(now - job.last_output_at)
            if job.source is not None:
                job.release_source()
            job.generated += tokens
            job.last_output_at, job.idle_moves = now, 0
            job.stream.put(update)
        if finish is not None:
            job.detach()
            if finish == "lost":
                self.move(job, "its worker gave it up")
            else:
                self._end(job, finish)

    def _resume(self, job: Job, reason: str) -> None:
        log.info("%s: resuming after %d tokens, because %s", job.request.id, len(job.generated), reason)
        self._withdraw(job)
        self._place(job)

    def _withdraw(self, job: Job) -> None:
        if job.worker is not None:
            self._send(job.worker.peer, Abort(job.ticket))
        job.detach()

    def _fail(self, job: Job, error: Rejected | Unavailable) -> None:
        if job in self._live:
            # A worker's complaint may quote the request, so only the client sees it.
            rejected = isinstance(error, Rejected)
            log.warning("%s: %s", job.request.id, "rejected by its worker" if rejected else error)
            self._end(job, "rejected" if rejected else "unavailable")
            job.stream.fail(error)

    def _end(self, job: Job, outcome: str) -> None:
        if job not in self._live:
            return
        self._live.remove(job)
        self._parked.pop(job, None)
        self._withdraw(job)
        if job.first_output_at is None:
            self._backlog.release(job.request)
        self._metrics.requests.labels(outcome).inc()
        self.timelines.record(job, outcome, time.monotonic())
        if self._tracing:
            self._tracing.end(job, outcome)


def _start_tracing(endpoint: str | None) -> "Tracing | None":
    if endpoint is None:
        return None
    try:
        from .tracing import Tracing
    except ImportError:
        raise StartupError('--otlp-traces-endpoint needs the otel extra: pip install ".[otel]"') from None
    return Tracing(endpoint)

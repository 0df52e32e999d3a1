"""The router: it keeps track of workers, and hands their messages to the requests that they concern."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from typing import Self

from ..configs.checkpoint import Checkpoint
from ..configs.folders import local_router_address
from ..configs.router import RouterConfig
from ..configs.settings import LinkConfig
from ..engine.protocol.messages import (
    HEARTBEAT_SECONDS,
    Acknowledge,
    Drain,
    Heartbeat,
    Refuse,
    Report,
    SetRole,
    Status,
    ToRouter,
    ToWorker,
)
from ..engine.protocol.request import Request
from .errors import Unavailable
from .jobs import Jobs
from .link import Link
from .metrics import Metrics
from .registry import Registry, Worker
from .stream import Stream
from .summary import Summary, WorkerSummary

log = logging.getLogger(__name__)
TICK_SECONDS = 0.1


class Router:
    def __init__(self, checkpoint: Checkpoint, settings: RouterConfig, link: LinkConfig) -> None:
        self.address = settings.listen or local_router_address()
        self.workers = Registry(checkpoint)
        self.metrics = Metrics(self.workers)
        self._link_settings = link
        self._acknowledge = Acknowledge(epoch=secrets.token_hex(8))
        self._jobs = Jobs(self.workers, settings, self.metrics, self._send)
        self.timelines = self._jobs.timelines
        self._started_at = time.monotonic()

    async def __aenter__(self) -> Self:
        self._link = Link(self.address, self._link_settings, self._receive)
        self._tick(time.monotonic())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._timer.cancel()
        self._jobs.close()
        self._link.close()
        for worker in self.workers:
            self.workers.remove(worker)

    @property
    def max_model_len(self) -> int:
        return self.workers.max_model_len

    @property
    def ready(self) -> bool:
        return bool(self.workers.generators)

    def summary(self) -> Summary:
        return Summary(
            epoch=self._acknowledge.epoch,
            uptime_seconds=time.monotonic() - self._started_at,
            ready=self.ready,
            active_requests=self._jobs.active,
            queued_requests=self._jobs.queued,
            totals=self.metrics.totals(),
            workers=[WorkerSummary(worker.info, worker.status) for worker in self.workers],
        )

    def submit(self, requests: Sequence[Request]) -> Stream:
        """Starts all of the requests, or raises `Overloaded` or `Unavailable` and starts none."""
        if not self.ready:
            raise Unavailable("No worker is ready.")
        return self._jobs.submit(requests)

    async def command(self, worker: Worker, order: Drain | SetRole) -> None:
        """Returns once the worker reports that it has obeyed."""

        def obeyed() -> bool:
            status = worker.status
            return status.draining if isinstance(order, Drain) else status.role == order.role and not status.draining

        deadline = time.monotonic() + self._link_settings.peer_timeout
        sent = self._send(worker.peer, order)
        while not obeyed():
            if not sent or time.monotonic() > deadline:
                raise Unavailable(f"Worker {worker.info.id} did not confirm the change.")
            await asyncio.sleep(TICK_SECONDS / 2)

    def _send(self, peer: bytes, message: ToWorker) -> bool:
        if self._link.send(peer, message):
            return True
        # The caller may be halfway through changing a job, so the worker's jobs move afterwards.
        asyncio.get_running_loop().call_soon(self._disconnected, peer)
        return False

    def _receive(self, peer: bytes, message: ToRouter) -> None:
        worker = self.workers.at(peer)
        match message:
            case Report(outputs, status):
                # The status goes first, so that what a draining worker gives up does not return to it.
                if worker and status:
                    self.workers.update(worker, status)
                self._jobs.accept(peer, worker, outputs)
            case Heartbeat() if worker is None:
                self._join(peer, message)
            case Heartbeat():
                self._send(peer, self._acknowledge)
        if worker is not None:
            worker.silence = 0.0
            if message.status is not None:
                self._update(worker, message.status)

    def _join(self, peer: bytes, heartbeat: Heartbeat) -> None:
        info, role = heartbeat.info, heartbeat.status.role
        if reason := self.workers.mismatch(info):
            log.warning("refused worker %s: %s", info.id, reason)
            self._send(peer, Refuse(reason))
            return
        former = self.workers.named(info.id)
        if former is not None and self._link.send(former.peer, self._acknowledge):
            return  # the worker knows this router by several addresses; unanswered, this link is a spare
        self._send(peer, self._acknowledge)
        self.workers.add(Worker(peer, info, heartbeat.status))
        log.info("%s worker %s joined from %s, pid %d", role, info.id, info.host, info.pid)
        if not self.workers.same_arithmetic:
            kinds = ", ".join(sorted({worker.info.arithmetic for worker in self.workers}))
            log.warning("workers differ in arithmetic (%s), so answers may depend on where they run", kinds)
        if former is not None:
            self.workers.remove(former)
            for job in list(former.jobs.values()):
                self._jobs.move(job, "its worker's connection was remade")
        self._jobs.retry_parked()

    def _update(self, worker: Worker, status: Status) -> None:
        self.workers.update(worker, status)
        if status.draining and self.ready:
            for job in list(worker.jobs.values()):
                self._jobs.move(job, "its worker is draining")

    def _tick(self, previous: float) -> None:
        now = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, now)
        # While the router itself was stalled it was not listening, so that time is nobody's silence.
        listened = min(now - previous, 2 * TICK_SECONDS)
        for worker in self.workers:
            worth_probing = worker.jobs or worker.silence >= HEARTBEAT_SECONDS
            worker.silence += listened
            if worker.silence > self._link_settings.peer_timeout:
                self._lose(worker, "it is silent")
            elif worth_probing:  # a send is how ZMQ reveals that a peer has gone
                self._send(worker.peer, self._acknowledge)
        self._jobs.retry_parked()

    def _disconnected(self, peer: bytes) -> None:
        if worker := self.workers.at(peer):
            self._lose(worker, "its connection closed")

    def _lose(self, worker: Worker, reason: str) -> None:
        expected = worker.status.draining and not worker.jobs
        log.log(logging.INFO if expected else logging.WARNING, "worker %s left: %s", worker.info.id, reason)
        self.workers.remove(worker)
        for job in list(worker.jobs.values()):
            self._jobs.fail_over(job)
        self._jobs.retry_parked()

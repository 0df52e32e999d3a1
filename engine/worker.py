"""The worker process: an engine, the routers that feed it, and the loop between them."""

import gc
import logging
import signal
import time
from contextlib import closing

import torch
import zmq

from ..configs.checkpoint import Checkpoint
from ..configs.errors import StartupError
from ..configs.folders import local_router_address
from ..configs.settings import EngineConfig, LinkConfig, ModelConfig, WorkerConfig
from ..kernels.interface import Backend
from .engine import Engine
from .fetching import courtesy
from .parallel.leader import load_ranks
from .parallel.processes import Followers
from .protocol import messages
from .protocol.messages import Heartbeat, Output, Report, Role, Status, ToWorker
from .protocol.sockets import Sockets
from .pulse import Pulse
from .router_link import RouterLink
from .routers import Routers
from .speculation.small_copy import CopyMaker
from .transfer.endpoint import Endpoint
from .warm_up import warm_up

log = logging.getLogger(__name__)
POLL_SECONDS = 0.001
FAREWELL_MILLISECONDS = 200  # for the last reports to leave


def serve(model: ModelConfig, settings: EngineConfig, link: LinkConfig, worker: WorkerConfig) -> None:
    """Returns once SIGTERM has drained the worker."""
    torch.set_num_threads(1)  # the kernels have their own threads, and torch's would spin beside them
    checkpoint = Checkpoint.open(model)
    with (
        closing(Sockets(link)) as sockets,
        closing(Endpoint.open(sockets, worker, link.peer_timeout)) as endpoint,
        Followers() as followers,
    ):
        addresses = worker.router or [local_router_address()]
        links = Routers(addresses, sockets, link.peer_timeout)
        loaded = load_ranks(checkpoint, settings, followers)
        with closing(Engine(loaded, settings, endpoint)) as engine, torch.inference_mode():
            warm_up(engine)
            engine.grammars.warm_up()
            followers.patience = link.peer_timeout
            gc.freeze()  # a full collection over the imported libraries would stall a step
            log.info("Worker %s is ready: %s, %d blocks", engine.info.id, engine.info.arithmetic, loaded.blocks)
            Worker(engine, loaded.backend, links, worker.role, CopyMaker(loaded, settings, engine)).run()


class Worker:
    def __init__(self, engine: Engine, backend: Backend, links: Routers, role: Role, copy: CopyMaker) -> None:
        self._engine, self._backend, self._links, self._copy = engine, backend, links, copy
        self._role: Role = role
        self._draining = self._leaving = False
        self._owners: dict[int, RouterLink] = {}
        self._pulse = Pulse(self._beat)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_leaving", True))
        engine, scheduler = self._engine, self._engine.scheduler
        while not self._leaving or self._owners or scheduler.running or scheduler.waiting:
            steps, departures, started = engine.steps, scheduler.departures, time.monotonic()
            self._links.refresh()
            for link in self._links:
                self._listen(link)
            outputs = engine.step(self._pulse.computing)
            self._report(outputs, ended=scheduler.departures != departures)
            pause = self._pulse.beat_if_due()
            if (engine.steps, scheduler.departures) == (steps, departures):
                if self._role != "prefill":
                    self._copy.tend(self._pulse.computing)
                self._wait(0 if engine.expecting or self._use_lull() else pause)
            elif self._backend.crowded and (share := courtesy(scheduler.running)):
                self._wait(min(pause, started + (1 + share) * engine.step_seconds - time.monotonic()))
        self._beat()
        for link in self._links:
            link.socket.linger = FAREWELL_MILLISECONDS

    def _use_lull(self) -> bool:
        self._backend.rest()
        return not self._engine.scheduler.running and self._backend.quiet and self._engine.pages.touch_ahead()

    def _wait(self, seconds: float) -> None:
        self._backend.rest()
        sockets = [link.socket for link in self._links] + self._engine.sockets
        zmq.select(sockets, [], [], max(seconds, POLL_SECONDS))

    def _listen(self, link: RouterLink) -> None:
        for message in link.receive():
            self._handle(link, message)
        if link.fell_silent:
            log.warning("The router at %s is silent; dropping its requests", link.address)
            self._disown(link, None)

    def _handle(self, link: RouterLink, message: ToWorker) -> None:
        match message:
            case messages.Submit():
                self._owners[message.ticket] = link
                self._engine.submit(message)
            case messages.Abort():
                self._owners.pop(message.ticket, None)
                self._engine.abort(message.ticket)
            case messages.Acknowledge() if link.epoch is None:
                log.info("Joined the router at %s", link.address)
                link.epoch = message.epoch
            case messages.Acknowledge():
                self._disown(link, message.epoch)
            case messages.Refuse():
                self._take_refusal(link, message.reason)
            case messages.SetRole():
                self._role, self._draining = message.role, False
                self._beat()
            case messages.Drain():
                self._draining = True
                self._beat()

    def _take_refusal(self, link: RouterLink, reason: str) -> None:
        """While a cluster changes its model, one name stands for the routers of both."""
        link.take_refusal()
        complaint = f"the router at {link.address} refused this worker: {reason}"
        if all(other.refused for other in self._links):
            raise StartupError(complaint)
        log.warning("Staying for the other routers, though %s", complaint)

    def _disown(self, link: RouterLink, epoch: str | None) -> None:
        """Should the router come back after all, it learns that it must resume these."""
        tickets = [ticket for ticket, owner in self._owners.items() if owner is link]
        for ticket in tickets:
            self._engine.abort(ticket)
        self._report([Output(ticket, 0, [], finish="lost") for ticket in tickets], ended=True)
        link.epoch = epoch

    def _report(self, outputs: list[Output], ended: bool) -> None:
        status = self._status() if ended else None
        for link in self._links:
            own = [output for output in outputs if self._owners.get(output.ticket) is link]
            if own or status:
                link.send(Report(own, status))
        for output in outputs:
            if output.finish:
                self._owners.pop(output.ticket, None)

    def _beat(self) -> None:
        heartbeat = Heartbeat(self._engine.info, self._status())
        for link in self._links:
            if not link.refused:
                link.send(heartbeat)
        self._engine.sender.beat()
        self._engine.receiver.beat()

    def _status(self) -> Status:
        return self._engine.status(self._role, self._draining or self._leaving)

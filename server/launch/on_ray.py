"""`splitserve up --ray`: Ray places an actor for each worker, and replaces one whose process or node is lost.

An actor starts its worker and tends it just as the launcher does on one host.
"""

import logging
import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import RayError, RayTaskError

from ...configs.errors import StartupError
from ...configs.launch import LaunchConfig, LogConfig
from ...configs.router import RouterConfig
from ...configs.settings import EngineConfig, LinkConfig, ModelConfig, Settings
from ...configs.sources import Section, Sources, environment_for
from ...engine.protocol.addresses import family_of, netloc
from ...engine.protocol.messages import WorkerInfo
from .listener import dialable
from .supervisor import Child

log = logging.getLogger(__name__)
TEND_SECONDS = 1.0
CONNECT_SECONDS = 5.0


class Order(NamedTuple):
    """It holds the cluster key, so it goes with each call: Ray stores constructor arguments and runtime_env."""

    role: str
    router_address: str
    settings: list[Settings]


class Keeper:
    """The actor."""

    _child: Child | None = None

    def tend(self, order: Order, joined: set[int], was_ready: bool) -> tuple[str, bool]:
        """Returns this host's name, and whether this worker or one that it replaces was ever ready."""
        if self._child is None:
            self._child = Child(order.role, order.router_address, environment_for(order.settings, os.environ))
            self._child.was_ready = was_ready
        self._child.tend(joined, time.monotonic())
        return socket.gethostname(), self._child.was_ready


@dataclass
class Slot:
    order: Order
    keeper: Any
    call: Any = None  # the one that has not been answered yet
    host: str = ""
    was_ready: bool = False


def connect(address: str, sources: Sources) -> Sources:
    """Joins the cluster, and gives the router an address and a key by which other nodes can reach it."""
    listen = sources.build(RouterConfig).listen
    if listen and not listen.startswith("tcp://"):
        raise StartupError("with --ray, workers may be on other hosts, so --listen must be a tcp:// address")
    try:
        if address != "auto":  # Ray itself would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from None
    node = ray.util.get_node_ip_address()
    with socket.create_server((node, 0), family=family_of(node)) as vacant:
        listen = f"tcp://{netloc(node, vacant.getsockname()[1])}"
    return sources.with_defaults(listen=listen, cluster_key=secrets.token_hex(32))


class RaySupervisor:
    def __init__(self, sources: Sources, router_address: str) -> None:
        roles = sources.build(LaunchConfig).roles
        model = anchored(sources.build(ModelConfig), "model")
        engine = anchored(sources.build(EngineConfig), "draft_model")
        present = ray.cluster_resources()
        if engine.device == "auto":
            engine = engine.model_copy(update={"device": "cuda" if present.get("GPU") else "cpu"})
        cpus, gpus = resources_of(engine)
        for kind, needed in (("CPU", cpus * len(roles)), ("GPU", gpus * len(roles))):
            if needed > present.get(kind, 0):
                log.warning(
                    "the workers need %d %ss and Ray has %d; some will wait", needed, kind, present.get(kind, 0)
                )
        keeper: Any = ray.remote(num_cpus=cpus, num_gpus=gpus, max_restarts=-1)(Keeper)
        settings = [model, engine, sources.build(LinkConfig), sources.build(LogConfig)]
        address = dialable(router_address, ray.util.get_node_ip_address())
        self._slots = [Slot(Order(role, address, settings), keeper.remote()) for role in roles]
        self._due = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        ray.shutdown()  # which ends the actors, and with them their workers

    @property
    def all_were_ready(self) -> bool:
        return all(slot.was_ready for slot in self._slots)

    def tend(self, workers: Iterable[WorkerInfo]) -> None:
        """Never waits for Ray. Raises if a worker ends before it was ever ready."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + TEND_SECONDS
        joined: dict[str, set[int]] = defaultdict(set)
        for worker in workers:
            joined[worker.host].add(worker.pid)
        for slot in self._slots:
            if slot.call is None or _take_answer(slot):
                slot.call = slot.keeper.tend.remote(slot.order, joined[slot.host], slot.was_ready)


def anchored(settings: Section, field: str) -> Section:
    """Makes a model's folder absolute, because an actor has a working folder of its own."""
    if (name := getattr(settings, field)) and (folder := Path(name).expanduser()).is_dir():
        return settings.model_copy(update={field: str(folder.absolute())})
    return settings


def resources_of(engine: EngineConfig) -> tuple[int, int]:
    """The CPUs and GPUs that one worker reserves."""
    ranks = engine.tensor_parallel_size
    return ranks * (engine.threads or 1), ranks if engine.device == "cuda" else 0


def _take_answer(slot: Slot) -> bool:
    """False if there is none yet."""
    if not ray.wait([slot.call], timeout=0)[0]:
        return False
    try:
        slot.host, slot.was_ready = ray.get(slot.call)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, StartupError):
            raise error.cause from None
        if not slot.was_ready:
            raise StartupError(f"Ray could not start the {slot.order.role} worker: {error}") from None
        if slot.host:
            log.warning("waiting for Ray to replace the %s worker's actor on %s: %s", slot.order.role, slot.host, error)
        slot.host = ""
    return True

"""Where a worker serves KV, and how it reaches its peers."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Self

import zmq

from ...configs.errors import StartupError
from ...configs.folders import runtime_folder
from ...configs.settings import WorkerConfig
from ..protocol.addresses import family_of, host_and_port, look_up, netloc
from ..protocol.sockets import Sockets

log = logging.getLogger(__name__)
NAME_SECONDS = 60  # a router's name may appear only once the router has started


@dataclass(frozen=True)
class Endpoint:
    socket: zmq.Socket
    address: str  # as peers dial it
    dial: Callable[[str], zmq.Socket]
    timeout: float

    @classmethod
    def open(cls, sockets: Sockets, settings: WorkerConfig, timeout: float) -> Self:
        listener = sockets.listen(settings.kv_listen or _default_address(settings.router), settings.kv_encryption)
        address = settings.kv_advertise or listener.getsockopt_string(zmq.LAST_ENDPOINT)
        if address.startswith(("tcp://0.0.0.0:", "tcp://[::]:")):
            raise StartupError("--kv-listen names every interface, so --kv-advertise must say which one peers dial")
        return cls(listener, address, partial(sockets.dial, encrypt=settings.kv_encryption), timeout)

    def close(self) -> None:
        bound = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.socket.close()
        if bound.startswith("ipc://"):
            Path(bound.removeprefix("ipc://")).unlink(missing_ok=True)


def _default_address(routers: list[str]) -> str:
    """A private socket beside local routers, or a free port on the interface that leads to a remote one."""
    remote = [address for address in routers if address.startswith("tcp://")]
    if not remote:
        return f"ipc://{runtime_folder()}/kv-{os.getpid()}-{secrets.token_hex(2)}"
    host, port = host_and_port(_first_to_resolve(remote))
    try:
        with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
            probe.connect((host, port))  # picks a route and sends nothing
            return f"tcp://{netloc(probe.getsockname()[0], '*')}"
    except OSError as error:
        raise StartupError(f"found no route to {host} ({error}); check --router, or set --kv-listen") from None


def _first_to_resolve(routers: list[str]) -> str:
    names, deadline = " or ".join(routers), time.monotonic() + NAME_SECONDS
    for attempt in count():
        if found := [address for router in routers for address in look_up(router)]:
            return found[0]
        if time.monotonic() > deadline:
            break
        if attempt == 0:
            log.warning("Waiting up to %d s for %s to resolve", NAME_SECONDS, names)
        time.sleep(1)
    raise StartupError(f"could not resolve {names}; check --router")

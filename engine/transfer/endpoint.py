"""Where a worker serves KV, and how it reaches its peers."""

import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import zmq

from ...configs.errors import StartupError
from ...configs.folders import runtime_folder
from ...configs.settings import WorkerConfig
from ..protocol.sockets import Sockets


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
        if address.startswith("tcp://0.0.0.0:"):
            raise StartupError("--kv-listen names every interface, so --kv-advertise must say which one peers dial")
        return cls(listener, address, partial(sockets.dial, encrypt=settings.kv_encryption), timeout)

    def close(self) -> None:
        bound = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.socket.close()
        if bound.startswith("ipc://"):
            Path(bound.removeprefix("ipc://")).unlink(missing_ok=True)


def _default_address(routers: list[str]) -> str:
    """A private socket beside local routers, or a free port on the interface that leads to a remote one."""
    remote = next((urlsplit(address) for address in routers if address.startswith("tcp://")), None)
    if remote is None:
        return f"ipc://{runtime_folder()}/kv-{os.getpid()}-{secrets.token_hex(2)}"
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((remote.hostname, remote.port))  # picks a route and sends nothing
            return f"tcp://{probe.getsockname()[0]}:*"
    except (OSError, TypeError, ValueError) as error:
        raise StartupError(f"found no route to {remote.geturl()} ({error}); check it, or set --kv-listen") from None

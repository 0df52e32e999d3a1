"""A worker's links to every router that its --router addresses stand for, as routers come and go."""

import logging
import threading
import time
from collections.abc import Iterator

from .protocol.addresses import look_up
from .protocol.messages import HEARTBEAT_SECONDS
from .protocol.sockets import Sockets
from .router_link import RouterLink

log = logging.getLogger(__name__)
LOOK_UP_SECONDS = 2


class Routers:
    def __init__(self, addresses: list[str], sockets: Sockets, timeout: float) -> None:
        self._sockets, self._timeout = sockets, timeout
        self._found = {address: look_up(address) for address in addresses}
        for address, found in self._found.items():
            if not found:
                log.warning("%s does not resolve yet", address)
        self._links: dict[str, RouterLink] = {}
        self._due = 0.0
        self.refresh()
        threading.Thread(target=self._keep_looking, name="look-up", daemon=True).start()

    def __iter__(self) -> Iterator[RouterLink]:
        return iter(self._links.values())

    def refresh(self) -> None:
        """A router that is no longer listed may be draining, so it keeps its link until it falls silent."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + HEARTBEAT_SECONDS
        listed = {address for found in self._found.values() for address in found}
        for address in self._links.keys() - listed:
            if self._links[address].epoch is None:
                self._links.pop(address).socket.close()
        for address in listed - self._links.keys():
            self._links[address] = RouterLink(address, self._sockets.dial(address, queue=False), self._timeout)

    def _keep_looking(self) -> None:
        """Off the step loop, which a slow name server must not stall. One that fails leaves its last answer."""
        while True:
            time.sleep(LOOK_UP_SECONDS)
            self._found = {address: look_up(address) or last for address, last in self._found.items()}

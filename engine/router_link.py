"""A worker's connection to one router."""

import logging
import time
from collections.abc import Iterator

import msgspec
import zmq

from .protocol.messages import Acknowledge, ToRouter, ToWorker
from .protocol.sockets import arrivals, offer

log = logging.getLogger(__name__)


class RouterLink:
    def __init__(self, address: str, socket: zmq.Socket, timeout: float) -> None:
        self.address, self.socket = address, socket
        self.epoch: str | None = None  # None while the router is not answering
        self._timeout = timeout
        self._heard_at = 0.0
        self._decoder = msgspec.msgpack.Decoder(ToWorker)

    @property
    def fell_silent(self) -> bool:
        return self.epoch is not None and time.monotonic() - self._heard_at > self._timeout

    def receive(self) -> Iterator[ToWorker]:
        for frames in arrivals(self.socket):
            try:
                message = self._decoder.decode(frames[0].buffer)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                log.warning("Ignored a malformed message from %s: %r", self.address, str(error)[:200])
                continue
            self._heard_at = time.monotonic()
            if not isinstance(message, Acknowledge) or message.epoch != self.epoch:
                yield message

    def send(self, message: ToRouter) -> None:
        """The router sees a lost message as a gap or as silence, and resumes what it concerned."""
        offer(self.socket, msgspec.msgpack.encode(message))

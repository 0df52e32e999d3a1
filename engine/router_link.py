"""A worker's connection to one router."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import zmq

from .protocol.messages import Acknowledge, Output, Report, ToRouter, ToWorker
from .protocol.sockets import MALFORMED, arrivals, offer

log = logging.getLogger(__name__)
REFUSAL_SECONDS = 10  # then the worker asks again, since those that it differed from may have left


class Ticketed(msgspec.Struct):
    ticket: int


class RouterLink:
    def __init__(self, address: str, socket: zmq.Socket, timeout: float) -> None:
        self.address, self.socket = address, socket
        self.epoch: str | None = None  # None while the router is not answering
        self._timeout = timeout
        self._heard_at = self._refused_until = 0.0
        self._decoder = msgspec.msgpack.Decoder(ToWorker)

    @property
    def fell_silent(self) -> bool:
        return self.epoch is not None and time.monotonic() - self._heard_at > self._timeout

    @property
    def refused(self) -> bool:
        return time.monotonic() < self._refused_until

    def take_refusal(self) -> None:
        self._refused_until = time.monotonic() + REFUSAL_SECONDS

    def receive(self) -> Iterator[ToWorker]:
        for frames in arrivals(self.socket):
            try:
                message = self._decoder.decode(frames[0].buffer)
            except MALFORMED as error:
                self._reject(frames[0].buffer, str(error)[:200])
                continue
            self._heard_at = time.monotonic()
            if not isinstance(message, Acknowledge) or message.epoch != self.epoch:
                yield message

    def send(self, message: ToRouter) -> None:
        """The router sees a lost message as a gap or as silence, and resumes what it concerned."""
        offer(self.socket, msgspec.msgpack.encode(message))

    def _reject(self, data: memoryview, reason: str) -> None:
        """A request that cannot be read is answered if at all possible, or its client would wait for ever."""
        log.warning("Ignored a malformed message from %s: %r", self.address, reason)
        with suppress(*MALFORMED):
            ticket = msgspec.msgpack.decode(data, type=Ticketed).ticket
            self.send(Report([Output(ticket, 0, [], finish="error", error=f"The request is not valid: {reason}")]))

"""The router's ZMQ socket, driven by the event loop."""

import asyncio
import logging
import socket
from collections.abc import Callable

import msgspec
import zmq

from ..configs.errors import StartupError
from ..configs.settings import LinkConfig
from ..engine.protocol.messages import ToRouter, ToWorker
from ..engine.protocol.sockets import MALFORMED, Sockets, offer

log = logging.getLogger(__name__)
MESSAGES_PER_TURN = 64  # then HTTP gets the loop


class Link:
    def __init__(self, address: str, settings: LinkConfig, deliver: Callable[[bytes, ToRouter], None]) -> None:
        _require_vacant(address)
        self._deliver = deliver
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToRouter).decode
        self._loop = asyncio.get_running_loop()
        self._next_turn: asyncio.Handle | None = None
        self._sockets = Sockets(settings)
        try:
            self._socket = self._sockets.listen(address)
        except StartupError:
            self._sockets.close()
            raise
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._receive_soon()

    def send(self, peer: bytes, message: ToWorker) -> bool:
        """False if the peer has disconnected, or has stopped reading for so long that its queue is full."""
        # ZMQ's descriptor signals edges, and a send may swallow one.
        self._receive_soon()
        return offer(self._socket, peer, self._encode(message))

    def close(self) -> None:
        if self._next_turn is not None:
            self._next_turn.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close(linger=100)  # long enough for the last aborts to leave
        self._sockets.close()

    def _receive_soon(self) -> None:
        if self._next_turn is None:
            self._next_turn = self._loop.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._next_turn = None
        self._receive()

    def _receive(self) -> None:
        for _ in range(MESSAGES_PER_TURN):
            try:
                peer, frame, *_ = self._socket.recv_multipart(zmq.DONTWAIT)
                message = self._decode(frame)
            except zmq.Again:
                return
            except MALFORMED as error:
                log.warning("ignored a malformed message from a worker (%s)", type(error).__name__)
            else:
                self._deliver(peer, message)
        self._receive_soon()


def _require_vacant(address: str) -> None:
    """ZMQ would silently take an ipc:// path away from a live router."""
    if address.startswith("ipc://"):
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(address.removeprefix("ipc://"))
            except OSError:
                return
        raise StartupError(f"another router is listening on {address}; choose another --listen")

"""Serves KV: each fetch becomes a sequence in this worker's scheduler, whose blocks are sent as they fill."""

import logging
import time
from dataclasses import dataclass

import msgspec
import zmq

from ..cache.pages import Pages
from ..protocol.keys import BLOCK_SIZE
from ..protocol.messages import WorkerInfo
from ..protocol.sockets import MALFORMED, arrivals, offer
from ..scheduler import Scheduler
from ..sequence import Sequence
from .messages import MESSAGE_BYTES, WINDOW_BYTES, Blocks, Cancel, Credit, Failure, Fetch, ToSender

log = logging.getLogger(__name__)
MAX_EXPORTS = 16384


@dataclass
class Export:
    peer: bytes
    transfer: int
    sequence: Sequence
    sent: int
    confirmed: int
    heard_at: float


class Sender:
    def __init__(
        self, socket: zmq.Socket, info: WorkerInfo, vocab_size: int, scheduler: Scheduler, pages: Pages, timeout: float
    ) -> None:
        self.socket = socket
        self.bytes_sent = 0
        self._info, self._vocab_size, self._timeout = info, vocab_size, timeout
        self._scheduler, self._pages = scheduler, pages
        self._exports: dict[tuple[bytes, int], Export] = {}
        self._decoder = msgspec.msgpack.Decoder(ToSender)

    def poll(self) -> None:
        now = time.monotonic()
        for peer, header, *_ in arrivals(self.socket):
            try:
                self._handle(peer.bytes, self._decoder.decode(header.buffer), now)
            except MALFORMED:
                log.warning("Ignored a malformed message on the KV socket")
        for export in list(self._exports.values()):
            # Blocks are held on a lease, so that a frozen peer cannot keep them.
            if now - export.heard_at > self._timeout:
                self._end(export)

    def flush(self) -> None:
        """Sends every finished block for which there is credit."""
        per_message, window = (max(1, size // self._pages.block_bytes) for size in (MESSAGE_BYTES, WINDOW_BYTES))
        for export in list(self._exports.values()):
            ready = min(export.sequence.computed // BLOCK_SIZE, export.confirmed + window)
            reachable = True
            while reachable and export.sent < ready:
                reachable = self._send(export, min(per_message, ready - export.sent))
            if not reachable or export.sent * BLOCK_SIZE == len(export.sequence.tokens):
                self._end(export)

    def beat(self) -> None:
        """Tells each peer that its fetch is alive, however long it has been in the queue."""
        for export in self._exports.values():
            self._send(export, 0)

    def _handle(self, peer: bytes, message: ToSender, now: float) -> None:
        export = self._exports.get((peer, message.transfer))
        match message:
            case Fetch() if export is None:
                if reason := self._objection(message):
                    offer(self.socket, peer, msgspec.msgpack.encode(Failure(message.transfer, reason)))
                    return
                sequence = Sequence(message.tokens, message.scope, message.priority)
                export = Export(peer, message.transfer, sequence, message.first, message.first, now)
                self._exports[peer, message.transfer] = export
                self._scheduler.add(sequence)
            case Credit() if export is not None:
                export.confirmed, export.heard_at = max(export.confirmed, min(message.received, export.sent)), now
            case Cancel() if export is not None:
                self._end(export)

    def _objection(self, fetch: Fetch) -> str | None:
        if fetch.epoch != self._info.id:
            return "another worker is at this address now"
        if field := self._info.layout.difference(fetch.layout):
            return f"the workers differ in {field}"
        length = len(fetch.tokens)
        if length % BLOCK_SIZE or not fetch.first * BLOCK_SIZE < length <= self._info.max_model_len:
            return "the blocks asked for are out of range"
        if max(fetch.tokens) >= self._vocab_size:
            return "a token id is out of range"
        return "too many transfers are open" if len(self._exports) >= MAX_EXPORTS else None

    def _send(self, export: Export, count: int) -> bool:
        header = Blocks(export.transfer, self._info.id, export.sent, count, export.sequence.work)
        pages = self._pages.read(export.sequence.blocks[export.sent : export.sent + count]) if count else b""
        if not offer(self.socket, export.peer, msgspec.msgpack.encode(header), pages):
            return False
        export.sent += count
        self.bytes_sent += len(pages)
        return True

    def _end(self, export: Export) -> None:
        del self._exports[export.peer, export.transfer]
        self._scheduler.remove(export.sequence)

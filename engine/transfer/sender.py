"""Serves KV: each fetch becomes a sequence in this worker's scheduler, whose blocks are sent as they fill."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field

import msgspec
import zmq

from ...kernels.interface import Download
from ..cache.pages import Pages
from ..protocol.keys import BLOCK_SIZE, blocks_for
from ..protocol.messages import MAX_FRAME_BYTES, WorkerInfo
from ..protocol.sockets import MALFORMED, arrivals, offer
from ..scheduler import Scheduler
from ..sequence import Sequence
from .messages import Alive, Blocks, Cancel, Credit, Failure, Fetch, ToSender

log = logging.getLogger(__name__)
MAX_EXPORTS = 16384
WINDOW_BYTES = 128 << 20  # of one transfer may be unconfirmed, or two steps' blocks if that is more
MESSAGE_BYTES = 4 << 20  # a message holds as many layers as fit this, and at least one


@dataclass
class Export:
    peer: bytes
    transfer: int
    sequence: Sequence
    sent: int  # blocks, with those that are only staged
    confirmed: int
    heard_at: float
    by_handle: bool
    staged: deque[tuple[Blocks, Download]] = field(default_factory=deque)


class Sender:
    def __init__(
        self, socket: zmq.Socket, info: WorkerInfo, vocab_size: int, scheduler: Scheduler, pages: Pages, timeout: float
    ) -> None:
        self.socket = socket
        self.bytes_sent = 0
        self._info, self._vocab_size, self._timeout = info, vocab_size, timeout
        self._scheduler, self._pages = scheduler, pages
        self._exports: dict[tuple[bytes, int], Export] = {}
        self._window = max(WINDOW_BYTES // pages.block_bytes, 2 * blocks_for(scheduler.max_tokens))
        self._layer_bytes = pages.block_bytes // pages.layers
        self._decoder = msgspec.msgpack.Decoder(ToSender)

    @property
    def staging(self) -> bool:
        """Whether the device is still making pages that are due to be sent."""
        return any(export.staged for export in self._exports.values())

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
        """Stages every finished block for which there is credit, and sends the layers that are ready."""
        for export in list(self._exports.values()):
            ready = min(export.sequence.computed // BLOCK_SIZE, export.confirmed + self._window)
            while export.sent < ready:
                self._stage(export, min(ready - export.sent, MAX_FRAME_BYTES // self._layer_bytes))
            reachable = self._send_ready(export)
            if not reachable or (export.sent * BLOCK_SIZE == len(export.sequence.tokens) and not export.staged):
                self._end(export)

    def beat(self) -> None:
        for export in self._exports.values():
            offer(self.socket, export.peer, msgspec.msgpack.encode(Alive(export.transfer)))

    def _handle(self, peer: bytes, message: ToSender, now: float) -> None:
        export = self._exports.get((peer, message.transfer))
        match message:
            case Fetch() if export is None:
                if reason := self._objection(message):
                    offer(self.socket, peer, msgspec.msgpack.encode(Failure(message.transfer, reason)))
                    return
                sequence = Sequence(message.tokens, message.scope, message.priority)
                by_handle = message.neighbourhood is not None and message.neighbourhood == self._pages.neighbourhood
                export = Export(peer, message.transfer, sequence, message.first, message.first, now, by_handle)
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

    def _stage(self, export: Export, count: int) -> None:
        sequence, total = export.sequence, self._pages.layers
        blocks = sequence.blocks[export.sent : export.sent + count]
        per_message = max(1, MESSAGE_BYTES // (count * self._layer_bytes))
        for first in range(0, total, per_message):
            layers = range(first, min(total, first + per_message))
            header = Blocks(
                export.transfer, self._info.id, export.sent, count, first, len(layers), sequence.work, export.by_handle
            )
            export.staged.append((header, self._pages.read(layers, blocks, export.by_handle)))
        export.sent += count

    def _send_ready(self, export: Export) -> bool:
        while export.staged and export.staged[0][1].ready():
            header, pages = export.staged.popleft()
            if not offer(self.socket, export.peer, msgspec.msgpack.encode(header), pages.wait()[0].numpy().data):
                return False
            self.bytes_sent += header.count * header.layers * self._layer_bytes
        return True

    def _end(self, export: Export) -> None:
        del self._exports[export.peer, export.transfer]
        self._scheduler.remove(export.sequence)

"""Serves KV: each fetch becomes a sequence in this worker's scheduler, whose blocks are sent as they fill."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import msgspec
import zmq

from ...kernels.interface import Download
from ..cache.pages import Pages
from ..protocol.keys import BLOCK_SIZE, blocks_for
from ..protocol.messages import MAX_FRAME_BYTES, WorkerInfo
from ..protocol.sockets import MALFORMED, arrivals, offer
from ..scheduler import Scheduler
from ..sequence import Sequence
from ..vision.encoder import Encoder
from .messages import Alive, Blocks, Cancel, Credit, Embeddings, Failure, Fetch, ToSender

log = logging.getLogger(__name__)
MAX_EXPORTS = 16384
WINDOW_BYTES = 128 << 20  # of one transfer may be unconfirmed, or two steps' blocks if that is more
MESSAGE_BYTES = 2 << 20  # a message holds as many layers as fit this, and at least one
HANDLE_BYTES = 128 << 20  # the same by handle, where taking a message interrupts a sender on the same GPU


@dataclass
class Export:
    peer: bytes
    transfer: int
    sequence: Sequence
    wanted: list[range]  # each group's slots that are not yet staged
    heard_at: float
    by_handle: bool
    sent: int = 0  # blocks, with those that are only staged
    confirmed: int = 0
    staged: deque[tuple[Blocks | Embeddings, Download]] = field(default_factory=deque)


class Sender:
    def __init__(
        self, socket: zmq.Socket, info: WorkerInfo, vocab_size: int, scheduler: Scheduler, pages: Pages, timeout: float
    ) -> None:
        self.socket = socket
        self.bytes_sent = 0
        self.encoder: Encoder | None = None
        self._info, self._vocab_size, self._timeout = info, vocab_size, timeout
        self._scheduler, self._pages = scheduler, pages
        self._exports: dict[tuple[bytes, int], Export] = {}
        self._unhandled: list[tuple[bytes, Fetch | Cancel]] = []
        step_blocks = blocks_for(scheduler.max_tokens) * len(scheduler.cache.groups)
        self._window = max(WINDOW_BYTES // pages.block_bytes, 2 * step_blocks)
        self._layer_bytes = pages.block_bytes // pages.layers
        self._decoder = msgspec.msgpack.Decoder(ToSender)

    @property
    def serving(self) -> bool:
        return bool(self._exports)

    @property
    def staging(self) -> bool:
        """Whether the device is still making pages that are due to be sent."""
        return any(export.staged for export in self._exports.values())

    @property
    def behind(self) -> bool:
        """Whether `beat` has taken messages off the socket that `poll` has yet to handle."""
        return bool(self._unhandled)

    def poll(self) -> None:
        now = time.monotonic()
        self._read(now)
        for peer, message in self._unhandled:
            self._handle(peer, message, now)
        self._unhandled.clear()
        for export in list(self._exports.values()):
            # Blocks are held on a lease, so that a frozen peer cannot keep them.
            if now - export.heard_at > self._timeout:
                self._end(export)

    def flush(self) -> None:
        """Stages every finished block for which there is credit, and sends the layers that are ready."""
        for export in list(self._exports.values()):
            for group in range(len(export.wanted)):
                while count := self._sendable(export, group):
                    self._stage(export, group, count)
            if fault := export.sequence.fault:
                offer(self.socket, export.peer, msgspec.msgpack.encode(Failure(export.transfer, fault)))
            if fault or not self._send_ready(export) or not (export.staged or any(export.wanted)):
                self._end(export)

    def beat(self) -> None:
        """Also runs in the middle of a step, so it answers new fetches but leaves the scheduler alone."""
        if len(self._unhandled) < MAX_EXPORTS:
            self._read(time.monotonic())
        new = [(peer, message.transfer) for peer, message in self._unhandled if isinstance(message, Fetch)]
        for peer, transfer in [*self._exports, *new]:
            offer(self.socket, peer, msgspec.msgpack.encode(Alive(transfer)))

    def _read(self, now: float) -> None:
        for peer, header, *_ in arrivals(self.socket):
            try:
                message = self._decoder.decode(header.buffer)
            except MALFORMED:
                log.warning("Ignored a malformed message on the KV socket")
                continue
            if not isinstance(message, Credit):
                self._unhandled.append((peer.bytes, message))
            elif export := self._exports.get((peer.bytes, message.transfer)):
                export.confirmed, export.heard_at = max(export.confirmed, min(message.received, export.sent)), now

    def _handle(self, peer: bytes, message: Fetch | Cancel, now: float) -> None:
        export = self._exports.get((peer, message.transfer))
        match message:
            case Fetch() if export is None:
                if reason := self._objection(message):
                    offer(self.socket, peer, msgspec.msgpack.encode(Failure(message.transfer, reason)))
                    return
                sequence = Sequence(message.tokens, message.scope, message.priority)
                sequence.images = message.images
                by_handle = message.neighbourhood is not None and message.neighbourhood == self._pages.neighbourhood
                export = Export(peer, message.transfer, sequence, self._wanted(message), now, by_handle)
                self._exports[peer, message.transfer] = export
                self._scheduler.add(sequence)
            case Cancel() if export is not None:
                self._end(export)

    def _objection(self, fetch: Fetch) -> str | None:
        if fetch.epoch != self._info.id:
            return "another worker is at this address now"
        if field := self._info.layout.difference(fetch.layout):
            return f"the workers differ in {field}"
        length = len(fetch.tokens)
        if length % BLOCK_SIZE or length > self._info.max_model_len or not any(self._wanted(fetch)):
            return "the blocks asked for are out of range"
        if max(fetch.tokens) >= self._vocab_size:
            return "a token id is out of range"
        return "too many transfers are open" if len(self._exports) >= MAX_EXPORTS else None

    def _wanted(self, fetch: Fetch) -> list[range]:
        """Empty unless each group is asked only for slots that it needs, which are the ones that it will hold."""
        needed = [group.needed(len(fetch.tokens)) for group in self._scheduler.cache.groups]
        pairs = zip(fetch.firsts, needed, strict=False)
        wanted = [range(first, slots.stop) for first, slots in pairs if first >= slots.start]
        return wanted if len(wanted) == len(needed) else []

    def _sendable(self, export: Export, group: int) -> int:
        wanted, sequence = export.wanted[group], export.sequence
        finished = sequence.computed // BLOCK_SIZE * sequence.tables[group].group.width - wanted.start
        credit = export.confirmed + self._window - export.sent
        return max(0, min(len(wanted), finished, credit, MAX_FRAME_BYTES // self._layer_bytes))

    def _stage(self, export: Export, group: int, count: int) -> None:
        slots, export.wanted[group] = export.wanted[group][:count], export.wanted[group][count:]
        blocks = [export.sequence.tables[group].block(slot) for slot in slots]
        header = partial(Blocks, export.transfer, self._info.id, group, slots.start, count)
        per_message = max(1, (HANDLE_BYTES if export.by_handle else MESSAGE_BYTES) // (count * self._layer_bytes))
        for first in range(0, self._pages.layers, per_message):
            layers = range(first, min(self._pages.layers, first + per_message))
            pages = self._pages.read(layers, blocks, export.by_handle)
            export.staged.append((header(first, len(layers), export.sequence.work, export.by_handle), pages))
        export.sent += count
        if self.encoder and not any(export.wanted) and (tile := self.encoder.last_tile(export.sequence)):
            export.staged.appendleft((Embeddings(export.transfer), tile))

    def _send_ready(self, export: Export) -> bool:
        while export.staged and export.staged[0][1].ready():
            header, pages = export.staged.popleft()
            if not offer(self.socket, export.peer, msgspec.msgpack.encode(header), pages.wait()[0].numpy().data):
                return False
            if isinstance(header, Blocks):
                self.bytes_sent += header.count * header.layers * self._layer_bytes
        return True

    def _end(self, export: Export) -> None:
        del self._exports[export.peer, export.transfer]
        self._scheduler.remove(export.sequence)

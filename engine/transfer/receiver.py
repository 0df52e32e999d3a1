"""Fetches the blocks that a sequence lacks into the cache.

However a transfer ends, the sequence then takes what the cache has, like any other hit, and computes the rest.
"""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import torch
import zmq

from ...configs.errors import StartupError
from ..cache.pages import Pages
from ..protocol.messages import Layout, Source
from ..protocol.sockets import MALFORMED, arrivals, offer
from ..scheduler import Scheduler
from ..sequence import Sequence
from ..vision.encoder import Encoder
from .messages import Alive, Blocks, Cancel, Credit, Embeddings, Failure, Fetch, ToReceiver, ToSender
from .peers import Peer

log = logging.getLogger(__name__)
DRAIN_SECONDS = 0.004


@dataclass
class Import:
    transfer: int
    peer: Peer
    sequence: Sequence
    pinned: list[int]  # the sequence's `received`, until a preemption takes that away
    wanted: list[range]  # each group's slots that have not come yet
    started_at: float
    heard_at: float
    confirmed: int = 0
    work: int = 0
    last: Blocks | None = None  # the latest message, if more layers of its slots are to come

    @property
    def revoked(self) -> bool:
        return self.pinned is not self.sequence.received


class Receiver:
    def __init__(
        self, dial: Callable[[str], zmq.Socket], layout: Layout, scheduler: Scheduler, pages: Pages, timeout: float
    ) -> None:
        self.bytes_received = self.failures = 0
        self.encoder: Encoder | None = None
        self._dial, self._layout, self._timeout = dial, layout, timeout
        self._scheduler, self._pages = scheduler, pages
        self._peers: dict[Source, Peer] = {}
        self._imports: dict[int, Import] = {}
        self._by_sequence: dict[Sequence, Import] = {}
        self._decoder = msgspec.msgpack.Decoder(ToReceiver)

    @property
    def sockets(self) -> list[zmq.Socket]:
        return [socket for peer in self._peers.values() for socket in (peer.socket, peer.monitor)]

    def is_fetching(self, sequence: Sequence) -> bool:
        return sequence in self._by_sequence

    def fetch(self, sequence: Sequence, source: Source) -> None:
        try:
            peer = self._peers.get(source) or self._peers.setdefault(source, Peer(source, self._dial))
        except StartupError as error:
            self._give_up(sequence, source, str(error))
            return
        now, wanted = time.monotonic(), self._scheduler.cache.pin_present(sequence)
        job = Import(secrets.randbits(63), peer, sequence, sequence.received, wanted, now, now)
        self._imports[job.transfer] = self._by_sequence[sequence] = job
        if not any(wanted):
            self._finish(job)
            return
        tokens, firsts = sequence.tokens[: sequence.reusable], [slots.start for slots in wanted]
        near = self._pages.neighbourhood if peer.takes_handles else None
        rest = sequence.scope, sequence.priority, near, sequence.images
        self._send(job, Fetch(job.transfer, source.id, self._layout, tokens, firsts, *rest))

    def cancel(self, sequence: Sequence) -> None:
        if job := self._by_sequence.pop(sequence, None):
            del self._imports[job.transfer]
            sequence.work += job.work
            sequence.transfer_seconds += time.monotonic() - job.started_at
            self._send(job, Cancel(job.transfer))

    def stop_fetching(self) -> None:
        """Has every running sequence compute here what has not come yet."""
        for job in list(self._imports.values()):
            self._finish(job)
        for sequence in self._scheduler.running:
            sequence.source = None

    def poll(self) -> None:
        now = time.monotonic()
        for job in list(self._imports.values()):
            if job.revoked:
                self.cancel(job.sequence)
        behind = [peer for peer in list(self._peers.values()) if not self._drain(peer)]
        for job in list(self._imports.values()):
            if now - job.heard_at > self._timeout and job.peer not in behind:
                self._fail(job, f"it was silent for {self._timeout:g} s")

    def beat(self) -> None:
        for job in self._imports.values():
            self._send(job, Credit(job.transfer, job.confirmed))

    def _drain(self, peer: Peer) -> bool:
        """Returns False if it leaves messages for the next step, so that a burst of blocks delays streams little."""
        broken, now = peer.broken, time.monotonic()
        for frames in arrivals(peer.socket):
            self._handle(peer, frames, now)
            if time.monotonic() - now > DRAIN_SECONDS and peer.socket.poll(0):
                return False
        if broken or peer.idle:
            self._hang_up(peer)
        return True

    def _handle(self, peer: Peer, frames: list[zmq.Frame], now: float) -> None:
        try:
            message = self._decoder.decode(frames[0].buffer)
        except MALFORMED:
            log.warning("Ignored a malformed message from worker %s", peer.source.id)
            return
        if (job := self._imports.get(message.transfer)) is None or job.peer is not peer:
            return
        job.heard_at = now
        match message:
            case Alive():
                pass
            case Embeddings():
                if self.encoder and len(frames) == 2:
                    self.encoder.take_last_tile(job.sequence, frames[1].buffer)
            case Failure():
                self._fail(job, repr(message.reason[:200]))
            case Blocks() if len(frames) == 2 and len(frames[1]) and self._is_next(job, message):
                self._store(job, message, frames[1].buffer)
            case Blocks():
                self._fail(job, "its blocks were not the ones expected")

    def _is_next(self, job: Import, blocks: Blocks) -> bool:
        if blocks.epoch != job.peer.source.id or blocks.group >= len(job.wanted):
            return False
        wanted, last = job.wanted[blocks.group], job.last
        follows = (last.group, last.count, last.first_layer + last.layers) if last else (blocks.group, blocks.count, 0)
        return (
            (blocks.group, blocks.count, blocks.first_layer) == follows
            and blocks.first == wanted.start
            and 0 < blocks.count <= len(wanted)
            and 0 < blocks.layers <= self._pages.layers - blocks.first_layer
        )

    def _store(self, job: Import, blocks: Blocks, data: memoryview) -> None:
        fresh = 0 if job.last else blocks.count
        if job.revoked or not self._scheduler.make_room(job.sequence, fresh):
            self.cancel(job.sequence)
            if not self._scheduler.running:  # an old window and a new one do not fit, but one that slides will
                job.sequence.source = None
            return
        job.pinned.extend([self._scheduler.cache.pool.allocate() for _ in range(fresh)])
        layers = range(blocks.first_layer, blocks.first_layer + blocks.layers)
        try:
            pages = torch.frombuffer(data, dtype=torch.uint8)
            self._pages.write(layers, job.pinned[-blocks.count :], pages, blocks.by_handle)
        except ValueError as error:
            job.peer.takes_handles = False
            self._fail(job, str(error))
            return
        self.bytes_received += blocks.count * blocks.layers * self._pages.block_bytes // self._pages.layers
        job.last, job.work = blocks, blocks.work
        if layers.stop == self._pages.layers:
            self._publish(job, blocks.group, blocks.count)

    def _publish(self, job: Import, group: int, count: int) -> None:
        table, wanted = job.sequence.tables[group], job.wanted[group]
        filled = zip(job.pinned[-count:], wanted[:count], strict=True)
        job.pinned[-count:] = [table.pool.publish(block, table.key(slot)) for block, slot in filled]
        job.wanted[group], job.last = wanted[count:], None
        job.confirmed += count
        if any(job.wanted):
            self._send(job, Credit(job.transfer, job.confirmed))
        else:
            self._finish(job)

    def _finish(self, job: Import) -> None:
        self.cancel(job.sequence)
        job.sequence.source = None
        if not job.revoked:
            self._scheduler.cache.reuse(job.sequence)

    def _hang_up(self, peer: Peer) -> None:
        for job in [job for job in self._imports.values() if job.peer is peer]:
            self._fail(job, "the connection was lost")
        self._peers.pop(peer.source).close()

    def _fail(self, job: Import, reason: str) -> None:
        self._finish(job)
        self._give_up(job.sequence, job.peer.source, reason)

    def _give_up(self, sequence: Sequence, source: Source, reason: str) -> None:
        log.warning("Computing a prompt here, since the transfer from worker %s failed: %s", source.id, reason)
        self.failures += 1
        sequence.source = None

    def _send(self, job: Import, message: ToSender) -> None:
        # A message that cannot be queued needs no handling of its own: the peer's silence ends the transfer.
        offer(job.peer.socket, msgspec.msgpack.encode(message))
        job.peer.used_at = time.monotonic()

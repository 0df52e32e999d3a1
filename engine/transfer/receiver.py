"""Fetches the whole blocks that a sequence lacks. Whatever goes wrong, it keeps what came and computes the rest."""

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
from ..protocol.keys import BLOCK_SIZE
from ..protocol.messages import Layout, Source
from ..protocol.sockets import MALFORMED, arrivals, offer
from ..scheduler import Scheduler
from ..sequence import Sequence
from .messages import Alive, Blocks, Cancel, Credit, Failure, Fetch, ToReceiver, ToSender
from .peers import Peer

log = logging.getLogger(__name__)


@dataclass
class Import:
    transfer: int
    peer: Peer
    sequence: Sequence
    received: int  # blocks, counted from the sequence's start
    started_at: float
    heard_at: float
    work: int = 0
    partial: int = 0  # further blocks, of which only `layers` have come
    layers: int = 0


class Receiver:
    def __init__(
        self, dial: Callable[[str], zmq.Socket], layout: Layout, scheduler: Scheduler, pages: Pages, timeout: float
    ) -> None:
        self.bytes_received = self.failures = 0
        self._dial, self._layout, self._timeout = dial, layout, timeout
        self._scheduler, self._pages = scheduler, pages
        self._peers: dict[Source, Peer] = {}
        self._imports: dict[int, Import] = {}
        self._by_sequence: dict[Sequence, Import] = {}
        self._decoder = msgspec.msgpack.Decoder(ToReceiver)

    @property
    def sockets(self) -> list[zmq.Socket]:
        return [socket for peer in self._peers.values() for socket in (peer.socket, peer.monitor)]

    @property
    def waiting(self) -> bool:
        return bool(self._imports)

    def is_fetching(self, sequence: Sequence) -> bool:
        return sequence in self._by_sequence

    def fetch(self, sequence: Sequence, source: Source) -> None:
        try:
            peer = self._peers.get(source) or self._peers.setdefault(source, Peer(source, self._dial))
        except StartupError as error:
            self._give_up(sequence, source, str(error))
            return
        now, first = time.monotonic(), sequence.computed // BLOCK_SIZE
        job = Import(secrets.randbits(63), peer, sequence, first, now, now)
        self._imports[job.transfer] = self._by_sequence[sequence] = job
        tokens = sequence.tokens[: sequence.reusable]
        near = self._pages.neighbourhood if peer.takes_handles else None
        self._send(
            job, Fetch(job.transfer, source.id, self._layout, tokens, first, sequence.scope, sequence.priority, near)
        )

    def cancel(self, sequence: Sequence) -> None:
        if job := self._by_sequence.pop(sequence, None):
            del self._imports[job.transfer]
            sequence.work += job.work
            sequence.transfer_seconds += time.monotonic() - job.started_at
            self._send(job, Cancel(job.transfer))

    def poll(self) -> None:
        now = time.monotonic()
        for job in list(self._imports.values()):
            if not self._is_wanted(job):
                self.cancel(job.sequence)
        for peer in list(self._peers.values()):
            broken = peer.broken
            for frames in arrivals(peer.socket):
                self._handle(peer, frames, now)
            if broken or peer.idle:
                self._hang_up(peer)
        for job in list(self._imports.values()):
            if now - job.heard_at > self._timeout:
                self._fail(job, f"it was silent for {self._timeout:g} s")

    def beat(self) -> None:
        for job in self._imports.values():
            self._send(job, Credit(job.transfer, job.received))

    def _is_wanted(self, job: Import) -> bool:
        """False once the sequence has been preempted, or has moved on by other means."""
        sequence = job.sequence
        unmoved = (sequence.computed, len(sequence.blocks)) == (job.received * BLOCK_SIZE, job.received + job.partial)
        return unmoved and self._scheduler.is_running(sequence)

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
            case Failure():
                self._fail(job, repr(message.reason[:200]))
            case Blocks() if len(frames) == 2 and len(frames[1]) and self._is_next(job, message):
                self._store(job, message, frames[1].buffer)
            case Blocks():
                self._fail(job, "its blocks were not the ones expected")

    def _is_next(self, job: Import, blocks: Blocks) -> bool:
        return (
            blocks.epoch == job.peer.source.id
            and (blocks.first, blocks.first_layer) == (job.received, job.layers)
            and job.partial in (0, blocks.count)
            and 0 < blocks.count <= job.sequence.reusable // BLOCK_SIZE - blocks.first
            and 0 < blocks.layers <= self._pages.layers - blocks.first_layer
        )

    def _store(self, job: Import, blocks: Blocks, data: memoryview) -> None:
        sequence, last = job.sequence, blocks.first + blocks.count
        if not self._is_wanted(job) or not self._scheduler.grow(sequence, last * BLOCK_SIZE):
            self.cancel(sequence)
            return
        layers = range(blocks.first_layer, blocks.first_layer + blocks.layers)
        try:
            pages = torch.frombuffer(data, dtype=torch.uint8)
            self._pages.write(layers, sequence.blocks[blocks.first : last], pages, blocks.by_handle)
        except ValueError as error:
            job.peer.takes_handles = False
            self._fail(job, str(error))
            return
        self.bytes_received += blocks.count * blocks.layers * self._pages.block_bytes // self._pages.layers
        job.partial, job.layers, job.work = blocks.count, layers.stop, blocks.work
        if job.layers == self._pages.layers:
            self._complete(job, last)

    def _complete(self, job: Import, blocks: int) -> None:
        job.received, job.partial, job.layers = blocks, 0, 0
        self._scheduler.cache.advance(job.sequence, blocks * BLOCK_SIZE)
        if job.sequence.computed < job.sequence.reusable:
            self._send(job, Credit(job.transfer, blocks))
        else:
            self.cancel(job.sequence)
            job.sequence.source = None

    def _hang_up(self, peer: Peer) -> None:
        for job in [job for job in self._imports.values() if job.peer is peer]:
            self._fail(job, "the connection was lost")
        self._peers.pop(peer.source).close()

    def _fail(self, job: Import, reason: str) -> None:
        self.cancel(job.sequence)
        self._give_up(job.sequence, job.peer.source, reason)

    def _give_up(self, sequence: Sequence, source: Source, reason: str) -> None:
        log.warning("Computing a prompt here, since the transfer from worker %s failed: %s", source.id, reason)
        self.failures += 1
        sequence.source = None

    def _send(self, job: Import, message: ToSender) -> None:
        # A message that cannot be queued needs no handling of its own: the peer's silence ends the transfer.
        offer(job.peer.socket, msgspec.msgpack.encode(message))
        job.peer.used_at = time.monotonic()

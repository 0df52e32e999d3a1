"""Fetches the whole blocks that a sequence lacks. Whatever goes wrong, it keeps what came and computes the rest."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import zmq

from ...configs.errors import StartupError
from ..cache.pages import Pages
from ..protocol.keys import BLOCK_SIZE
from ..protocol.messages import Layout, Source
from ..protocol.sockets import MALFORMED, arrivals, offer
from ..scheduler import Scheduler
from ..sequence import Sequence
from .messages import Blocks, Cancel, Credit, Failure, Fetch, ToReceiver, ToSender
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
        self._send(job, Fetch(job.transfer, source.id, self._layout, tokens, first, sequence.scope, sequence.priority))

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
        return job.sequence.computed == job.received * BLOCK_SIZE and self._scheduler.is_running(job.sequence)

    def _handle(self, peer: Peer, frames: list[zmq.Frame], now: float) -> None:
        try:
            message = self._decoder.decode(frames[0].buffer)
        except MALFORMED:
            log.warning("Ignored a malformed message from worker %s", peer.source.id)
            return
        if (job := self._imports.get(message.transfer)) is None or job.peer is not peer:
            return
        job.heard_at = now
        if isinstance(message, Failure):
            self._fail(job, repr(message.reason[:200]))
        elif len(frames) != 2 or not self._is_next(job, message, len(frames[1])):
            self._fail(job, "its blocks were not the ones expected")
        elif message.count:
            self._store(job, message, frames[1].buffer)

    def _is_next(self, job: Import, blocks: Blocks, size: int) -> bool:
        return (
            blocks.epoch == job.peer.source.id
            and blocks.first == job.received
            and (blocks.first + blocks.count) * BLOCK_SIZE <= job.sequence.reusable
            and size == blocks.count * self._pages.block_bytes
        )

    def _store(self, job: Import, blocks: Blocks, data: memoryview) -> None:
        sequence, last = job.sequence, blocks.first + blocks.count
        if not self._is_wanted(job) or not self._scheduler.grow(sequence, last * BLOCK_SIZE):
            self.cancel(sequence)
            return
        self._pages.write(sequence.blocks[blocks.first : last], data)
        self._scheduler.cache.advance(sequence, last * BLOCK_SIZE)
        self.bytes_received += len(data)
        job.received, job.work = last, blocks.work
        if sequence.computed < sequence.reusable:
            self._send(job, Credit(job.transfer, last))
        else:
            self.cancel(sequence)
            sequence.source = None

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

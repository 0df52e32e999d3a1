"""Decides what each step computes. It holds no tensors and no sockets."""

import bisect
import itertools
import time
from collections.abc import Callable

from msgspec import Struct

from .cache.cache import Cache
from .cache.tables import most_blocks
from .protocol.keys import BLOCK_SIZE
from .sequence import Sequence


class Chunk(Struct, frozen=True, gc=False):
    sequence: Sequence
    start: int
    end: int
    outputs: int  # how many positions, counted from the end, need logits
    drafts: list[int] = []  # guesses at the tokens after `end`, which run with the chunk


def _rank(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.arrival


class Scheduler:
    """Queued sequences hold no blocks. Running ones take blocks only as their KV is about to be written."""

    def __init__(self, cache: Cache, max_sequences: int, max_tokens: int) -> None:
        self.cache = cache
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.departures = 0  # each may have made room for a waiting sequence
        self.spare: Callable[[int], int] = lambda _: max_tokens  # tokens for paced prompts, beside so many streams
        self.reach: Callable[[Sequence, int], int] = lambda _, end: end  # cuts a chunk short of inputs not yet ready
        self._arrivals = itertools.count()

    def add(self, sequence: Sequence) -> None:
        self.cache.open(sequence)
        sequence.arrival = next(self._arrivals)
        bisect.insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        for line in (self.running, self.waiting):
            if (index := _position(line, sequence)) is not None:
                del line[index]
        self.cache.release(sequence)
        self.departures += 1

    def is_running(self, sequence: Sequence) -> bool:
        return _position(self.running, sequence) is not None

    def admit(self) -> None:
        """Strictly in order, so a long prompt is never passed over for good."""
        if not self.waiting or len(self.running) >= self.max_sequences:
            return
        # Blocks that running prompts will still take, and a block's worth of headroom for each stream.
        headroom = len(self.cache.groups)
        promised = sum([headroom if s.streaming else self._lacking(s) for s in self.running])
        while self.waiting and len(self.running) < self.max_sequences:
            sequence = self.waiting[0]
            if not self._fits(sequence, self.cache.pool.available - promised):
                break
            bisect.insort(self.running, self.waiting.pop(0), key=_rank)
            sequence.admitted_at = sequence.admitted_at or time.monotonic()
            self.cache.reuse(sequence, self._lacking(sequence))
            promised += self._lacking(sequence)

    def is_next(self, sequence: Sequence) -> bool:
        """Takes what the cache has, and says whether it falls to this sequence to produce its next KV."""
        if not sequence.claimed and sequence.awaited not in self.cache.producers:
            self.cache.reuse(sequence, self._lacking(sequence))
            self.cache.claim(sequence)
        return sequence.claimed and sequence.computed < len(sequence.tokens)

    def plan(self) -> list[Chunk]:
        """Streams first, so that their next token never waits for a prompt."""
        chunks = [
            Chunk(s, s.computed, s.computed + 1, 1)
            for s in [s for s in self.running if s.streaming][: self.max_tokens]
            # It may have been preempted for one before it, and needs a block only at a block's start.
            if s.streaming and (s.computed % BLOCK_SIZE or self.grow(s, s.computed + 1))
        ]
        tokens, outputs = self.max_tokens - len(chunks), self.max_sequences - len(chunks)
        spare = max(BLOCK_SIZE, self.spare(len(chunks))) if chunks else tokens
        for sequence in [s for s in self.running if not s.streaming and s.source is None]:
            if not tokens or not outputs:
                break
            if not self.is_running(sequence) or not self.is_next(sequence):
                continue
            # Each output is a vocabulary-wide row, so a prompt that is being scored goes in slices.
            start, first_output = sequence.computed, max(sequence.computed, sequence.logits_from)
            budget = min(tokens, spare) if sequence.paced else tokens
            end = self.cache.stop(sequence, min(len(sequence.tokens), start + budget, first_output + outputs))
            if (end := self.reach(sequence, end)) > start and self.grow(sequence, end):
                chunks.append(Chunk(sequence, start, end, max(0, end - first_output)))
                tokens, spare, outputs = tokens - (end - start), spare - (end - start), outputs - chunks[-1].outputs
        return chunks

    def grow(self, sequence: Sequence, end: int) -> bool:
        """Finds the blocks that computing up to `end` will write, unless the sequence itself has to give way."""
        if not self.make_room(sequence, sum([table.lacking(end) for table in sequence.tables])):
            return False
        for table in sequence.tables:
            table.grow(end)
        return True

    def make_room(self, sequence: Sequence, blocks: int) -> bool:
        """Preempts until `blocks` are available, and returns False if `sequence` was among those that had to go.

        Prompts give way before streams, and the last in rank first. That is the reverse of the order in which
        `plan` serves them, so no planned chunk loses its blocks.
        """
        while self.cache.pool.available < blocks:
            victim = next((s for s in reversed(self.running) if not s.streaming), self.running[-1])
            self.preempt(victim)
            if victim is sequence:
                return False
        return True

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.streaming = False
        bisect.insort(self.waiting, sequence, key=_rank)
        self.preemptions += 1

    def commit(self, chunks: list[Chunk]) -> None:
        advance = self.cache.advance
        for chunk in chunks:
            sequence, end = chunk.sequence, chunk.end
            sequence.work += end - chunk.start
            advance(sequence, end)

    def _fits(self, sequence: Sequence, blocks: int) -> bool:
        """Counting the blocks that it would share takes a walk over its prompt, so that is done only if it matters."""
        short = self._lacking(sequence) - blocks
        return short <= 0 or (blocks >= 0 and self.cache.shared(sequence) >= short)

    def _lacking(self, sequence: Sequence) -> int:
        return max(0, most_blocks(self.cache.groups, len(sequence.tokens), self.max_tokens) - sequence.blocks_held)


def _position(line: list[Sequence], sequence: Sequence) -> int | None:
    index = bisect.bisect_left(line, _rank(sequence), key=_rank)
    return index if index < len(line) and line[index] is sequence else None

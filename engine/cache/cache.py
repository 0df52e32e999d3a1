"""Which blocks each sequence holds: prefix hits, growth, publishing, and who is producing what."""

from ..protocol.keys import BLOCK_SIZE, blocks_for
from ..sequence import Sequence
from .offload import Offload
from .pool import BlockPool


class Cache:
    def __init__(self, blocks: int, host_blocks: int = 0, prefix_caching: bool = True) -> None:
        self.offload = Offload(host_blocks)
        self.pool = BlockPool(blocks, self.offload.spill)
        self.producers: dict[bytes, Sequence] = {}
        self._prefix_caching = prefix_caching

    def demand(self, sequence: Sequence) -> int:
        """How many available blocks a queued sequence would take. Sharing one that is in use takes none."""
        shared = 0
        while (key := self._reusable_key(sequence, shared)) is not None:
            if (block := self.pool.holders.get(key)) is None or not self.pool.references[block]:
                break
            shared += 1
        return blocks_for(len(sequence.tokens)) - shared

    def reuse(self, sequence: Sequence) -> None:
        """Moves the sequence past every next block whose KV is already here."""
        while (key := self._next_key(sequence)) is not None and (block := self._find(key)) is not None:
            sequence.blocks.append(block)
            self.advance(sequence, sequence.computed + BLOCK_SIZE)

    def claim(self, sequence: Sequence) -> bool:
        """Makes the sequence the producer of the blocks that it lacks, unless it should wait for another."""
        key = self._next_key(sequence)
        if key is not None and self.producers.get(key, sequence) is not sequence:
            return False
        if key is not None and key not in self.producers:
            for index in range(len(sequence.blocks), len(sequence.tokens) // BLOCK_SIZE):
                self.producers.setdefault(sequence.key(index), sequence)
        return True

    def grow(self, sequence: Sequence, end: int) -> bool:
        """Gives the sequence blocks for its first `end` tokens, if there are enough."""
        lacking = blocks_for(end) - len(sequence.blocks)
        if lacking > self.pool.available:
            return False
        for _ in range(lacking):
            sequence.blocks.append(self.pool.allocate())
        return True

    def advance(self, sequence: Sequence, end: int) -> None:
        """Notes that KV up to `end` is written in every layer, be it computed, received or found.

        The count only grows, and it alone says what is published, so a late or repeated report has nothing to undo.
        """
        if end <= sequence.computed:
            return
        whole, sequence.computed = sequence.computed // BLOCK_SIZE, end
        if end // BLOCK_SIZE > whole and self._prefix_caching:
            for index in range(whole, end // BLOCK_SIZE):
                key = sequence.key(index)
                sequence.blocks[index] = self.pool.publish(sequence.blocks[index], key)
                self.producers.pop(key, None)

    def release(self, sequence: Sequence) -> None:
        """Takes back all of a sequence's blocks, last first, so that a chain's tail is evicted before its head."""
        for key in sequence.keys[sequence.computed // BLOCK_SIZE :]:
            if self.producers.get(key) is sequence:
                del self.producers[key]
        while sequence.blocks:
            self.pool.release(sequence.blocks.pop())
        sequence.computed = 0

    def _next_key(self, sequence: Sequence) -> bytes | None:
        index = len(sequence.blocks)
        return self._reusable_key(sequence, index) if sequence.computed == index * BLOCK_SIZE else None

    def _reusable_key(self, sequence: Sequence, index: int) -> bytes | None:
        return sequence.key(index) if self._prefix_caching and index < sequence.reusable // BLOCK_SIZE else None

    def _find(self, key: bytes) -> int | None:
        block = self.pool.acquire(key)
        if block is None and self.pool.available and (host := self.offload.hold(key)) is not None:
            block = self.pool.allocate()
            self.offload.load(host, block)
        return block

"""Which blocks each sequence holds: prefix hits, growth, publishing, and who is producing what."""

import itertools
import secrets
from collections.abc import Callable, Iterator
from functools import partial

from ..protocol.keys import BLOCK_SIZE
from ..sequence import Sequence
from .groups import Attention, Group, Recurrent
from .offload import Offload
from .pool import BlockPool
from .tables import Table, new_table


class Cache:
    def __init__(
        self, groups: tuple[Group, ...], blocks: int, host_blocks: int = 0, prefix_caching: bool = True
    ) -> None:
        self.groups = groups
        self.stateful = any(isinstance(group.kind, Recurrent) for group in groups)
        self.offload = Offload(host_blocks)
        self.pool = BlockPool(blocks, self.offload.spill, retains=prefix_caching)
        self.producers: dict[bytes, Sequence] = {}

    def open(self, sequence: Sequence) -> None:
        """Gives a new sequence its empty tables. Without prefix caching, its keys are ones that nobody else has."""
        if not self.pool.retains:
            sequence.scope = secrets.token_bytes(32)
        sequence.tables = [
            new_table(group, self.pool, partial(_slot_key, sequence.key, index, group.width), sequence.landmarks)
            for index, group in enumerate(self.groups)
        ]

    def shared(self, sequence: Sequence) -> int:
        """How many of the blocks that a queued sequence needs are in use already, and so would cost nothing."""
        holders, references = self.pool.holders, self.pool.references

        def in_use(key: bytes) -> bool:
            return key in holders and references[holders[key]] > 0

        position = _longest(sequence, in_use)
        # A block that the sequence will let go of again must be paid for, as it is replaced by one of its own.
        kept = (table for table in sequence.tables if not table.group.needed(len(sequence.tokens)).start)
        return sum(len(table.group.needed(position)) for table in kept)

    def reuse(self, sequence: Sequence, room: int = 0) -> None:
        """Moves a sequence to the longest position that every group can serve, and lets go of what was received.

        Host memory serves too if `room` blocks, which must cover all that the sequence may need, are available.
        """
        # A window is let go of only once the next is held, so for a moment there are two.
        sliding = (table for table in sequence.tables if table.group.needed(len(sequence.tokens)).start)
        fits = room > 0 and room + sum(len(table.held) for table in sliding) <= self.pool.available
        device, host = self.pool.holders, self.offload.pool.holders if fits else {}
        position = _longest(sequence, lambda key: key in device or key in host)
        before, sequence.received = sequence.received, []
        if position > sequence.computed:
            keys = [[table.key(slot) for slot in table.group.needed(position)] for table in sequence.tables]
            found = self._acquire([*itertools.chain.from_iterable(keys)])
            for table, own in zip(sequence.tables, keys, strict=True):
                before += table.held
                table.clear()
                table.adopt(position, [found[key] for key in own])
            self._withdraw(sequence, sequence.computed, position)
            sequence.computed = position
        for block in reversed(before):
            self.pool.release(block)

    def claim(self, sequence: Sequence) -> None:
        """Makes the sequence the producer of the blocks that it lacks, or has it await the one that is."""
        lacking = range(sequence.computed // BLOCK_SIZE, sequence.reusable // BLOCK_SIZE)
        branch = next((index for index in reversed(lacking) if sequence.key(index) in self.producers), None)
        if branch is not None and not self._branches_at_source(sequence, branch):
            sequence.awaited = sequence.key(branch)
            self.producers[sequence.awaited].landmarks.add((branch + 1) * BLOCK_SIZE)
            return
        sequence.claimed = True
        for index in range(lacking.start, len(sequence.tokens) // BLOCK_SIZE):
            self.producers.setdefault(sequence.key(index), sequence)
        if self.stateful:
            # Prompts were seen to branch where attention alone could resume.
            attention = [table for table in sequence.tables if not isinstance(table.group.kind, Recurrent)]
            branched = _longest(sequence, self.pool.holders.__contains__, attention)
            sequence.landmarks.update((branched, sequence.reusable))

    def _branches_at_source(self, sequence: Sequence, branch: int) -> bool:
        """A transfer brings a state only for its end. One that is wanted earlier must be awaited where it is made."""
        producer = self.producers[sequence.key(branch)]
        fetching = sequence.source is not None and producer.source is not None
        return self.stateful and fetching and (branch + 1) * BLOCK_SIZE < producer.reusable

    def pin_present(self, sequence: Sequence) -> list[range]:
        """Readies a transfer: holds each group's next slots that are here already, and returns the rest."""
        lacking: list[range] = []
        for table in sequence.tables:
            slots = table.group.needed(sequence.reusable)
            slots = slots[max(0, table.group.needed(sequence.computed).stop - slots.start) :]
            while slots and (block := self.pool.acquire(table.key(slots[0]))) is not None:
                sequence.received.append(block)
                slots = slots[1:]
            lacking.append(slots)
        return lacking

    def note_reply(self, sequence: Sequence, start: int) -> None:
        """Notes that the sequence's tokens from `start` on were sampled here."""
        self.pool.replies.update(self._latest_blocks(sequence, start))

    def reply_tokens(self, sequence: Sequence) -> int:
        """How many of the sequence's last cached tokens are an earlier reply's."""
        blocks = itertools.takewhile(self.pool.replies.__contains__, self._latest_blocks(sequence, 0))
        return BLOCK_SIZE * sum(1 for _ in blocks)

    def stop(self, sequence: Sequence, end: int) -> int:
        """Shortens a chunk, so that a state is not carried past a place where a snapshot is wanted."""
        return min([end, *(mark for mark in sequence.landmarks if mark > sequence.computed)]) if self.stateful else end

    def advance(self, sequence: Sequence, end: int) -> None:
        """Notes that KV up to `end` is written in every layer.

        The count only grows, and it alone says what is published, so a late or repeated report has nothing to undo.
        """
        start = sequence.computed
        if end <= start:
            return
        sequence.computed = end
        if self.stateful or start // BLOCK_SIZE != end // BLOCK_SIZE:
            for table in sequence.tables:
                table.advance(start, end)
            self._withdraw(sequence, start, end)

    def release(self, sequence: Sequence) -> None:
        """Takes back all of a sequence's blocks, last first, so that a chain's tail is evicted before its head."""
        self._withdraw(sequence, 0, len(sequence.tokens))
        layered = itertools.zip_longest(*(reversed(table.held) for table in sequence.tables))
        for block in itertools.chain(reversed(sequence.received), *layered):
            if block is not None:
                self.pool.release(block)
        for table in sequence.tables:
            table.clear()
        sequence.computed, sequence.received, sequence.claimed, sequence.awaited = 0, [], False, None

    def _latest_blocks(self, sequence: Sequence, start: int) -> Iterator[int]:
        """One attention group's published blocks, from the last back to `start` or to one that has gone."""
        for table in [table for table in sequence.tables if isinstance(table.group.kind, Attention)][:1]:
            for slot in reversed(range(start // BLOCK_SIZE, sequence.computed // BLOCK_SIZE)):
                if (block := self.pool.holders.get(table.key(slot))) is None:
                    return
                yield block

    def _withdraw(self, sequence: Sequence, start: int, end: int) -> None:
        """Ends the sequence's claim on the blocks between two positions, so that their followers move."""
        for key in sequence.keys[start // BLOCK_SIZE : end // BLOCK_SIZE]:
            if self.producers.get(key) is sequence:
                del self.producers[key]

    def _acquire(self, keys: list[bytes]) -> dict[bytes, int]:
        """Holds everything before it allocates anything, since allocating evicts."""
        found = {key: block for key in keys if (block := self.pool.acquire(key)) is not None}
        for key, host in [(key, self.offload.hold(key)) for key in keys if key not in found]:
            assert host is not None
            found[key] = self.pool.publish(self.pool.allocate(), key)
            self.offload.load(host, found[key])
        return found


def _slot_key(block_key: Callable[[int], bytes], group: int, width: int, slot: int) -> bytes:
    return block_key(slot // width) + (slot % width << 16 | group).to_bytes(6)


def _longest(sequence: Sequence, present: Callable[[bytes], bool], tables: list[Table] | None = None) -> int:
    """The last position that may be reused, and at which every group has all that it needs."""
    position, agreed = sequence.reusable, None
    while position != agreed:
        agreed = position
        for table in sequence.tables if tables is None else tables:
            while position > sequence.computed:
                gap = next((slot for slot in table.group.needed(position) if not present(table.key(slot))), None)
                if gap is None:
                    break
                position = gap // table.group.width * BLOCK_SIZE
    return max(position, sequence.computed)

"""One sequence's blocks in one cache group: what each kind of group keeps as the sequence moves on."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence

from ..protocol.keys import BLOCK_SIZE, blocks_for
from .groups import Attention, Group
from .pool import BlockPool


class Table(ABC):
    def __init__(self, group: Group, pool: BlockPool, key: Callable[[int], bytes]) -> None:
        self.group, self.pool, self.key = group, pool, key
        self.blocks = array("i")  # as kernels read them

    @property
    @abstractmethod
    def held(self) -> Sequence[int]:
        """The blocks that it has a reference to, oldest first."""

    @abstractmethod
    def block(self, slot: int) -> int:
        """Where a slot that is needed at the present position is."""

    @abstractmethod
    def adopt(self, position: int, blocks: list[int]) -> None:
        """Starts an empty table at `position`, from the group's needed slots."""

    @abstractmethod
    def lacking(self, end: int) -> int:
        """How many blocks `grow` would take."""

    @abstractmethod
    def grow(self, end: int) -> None:
        """Takes the blocks that computing up to `end` will write."""

    @abstractmethod
    def advance(self, start: int, end: int) -> None:
        """Publishes what the tokens from `start` to `end` completed, and lets go of what is no longer needed."""

    def clear(self) -> None:
        self.blocks = array("i")

    def _release(self, blocks: Iterable[int], keep: bool = True) -> None:
        for block in blocks:
            self.pool.release(block, keep)


class AttentionTable(Table):
    """`blocks[i]` holds the i-th block of tokens. Entries that have slid out of the window are stale."""

    _first = 0

    @property
    def held(self) -> Sequence[int]:
        return self.blocks[self._first :]

    def block(self, slot: int) -> int:
        return self.blocks[slot]

    def adopt(self, position: int, blocks: list[int]) -> None:
        self._first = self.group.needed(position).start
        self.blocks = array("i", [0] * self._first + blocks)

    def lacking(self, end: int) -> int:
        return max(0, blocks_for(end) - len(self.blocks))

    def grow(self, end: int) -> None:
        self.blocks.extend([self.pool.allocate() for _ in range(self.lacking(end))])

    def advance(self, start: int, end: int) -> None:
        for slot in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
            self.blocks[slot] = self.pool.publish(self.blocks[slot], self.key(slot))
        first = self.group.needed(end // BLOCK_SIZE * BLOCK_SIZE).start  # so that the last boundary can be resumed
        self._release(self.blocks[self._first : first])
        self._first = first

    def clear(self) -> None:
        super().clear()
        self._first = 0


class StateTable(Table):
    """`blocks` is the state to read, then the state to write.

    A state that stops at a block's boundary becomes a snapshot: it is published and never written again, and the
    next step writes to fresh blocks. A snapshot that a later one replaces stays cached only if it is at a landmark.
    """

    def __init__(self, group: Group, pool: BlockPool, key: Callable[[int], bytes], landmarks: set[int]) -> None:
        super().__init__(group, pool, key)
        self._landmarks = landmarks
        self.clear()

    @property
    def held(self) -> Sequence[int]:
        return self._snapshot + self._live

    def block(self, slot: int) -> int:
        return self._snapshot[slot % self.group.width]

    def adopt(self, position: int, blocks: list[int]) -> None:
        self._snapshot, self._snapshot_at = blocks, position
        self._landmarks.add(position)

    def lacking(self, end: int) -> int:
        return self.group.width - len(self._live)

    def grow(self, end: int) -> None:
        if not self._live:
            self._live = [self.pool.allocate() for _ in range(self.group.width)]
            self.blocks = array("i", (self._snapshot or self._live) + self._live)  # position 0 reads nothing

    def advance(self, start: int, end: int) -> None:
        if end % BLOCK_SIZE:
            self.blocks = array("i", self._live * 2)
            return
        self._release(self._snapshot, keep=self._snapshot_at in self._landmarks)
        slots = zip(self._live, self.group.needed(end), strict=True)
        self._snapshot = [self.pool.publish(block, self.key(slot)) for block, slot in slots]
        self._snapshot_at, self._live = end, []

    def clear(self) -> None:
        super().clear()
        self._snapshot: list[int] = []
        self._snapshot_at = 0
        self._live: list[int] = []


def new_table(group: Group, pool: BlockPool, key: Callable[[int], bytes], landmarks: set[int]) -> Table:
    if isinstance(group.kind, Attention):
        return AttentionTable(group, pool, key)
    return StateTable(group, pool, key, landmarks)


def most_blocks(groups: Iterable[Group], length: int, step_tokens: int) -> int:
    """The most blocks that a sequence holds on its way to `length` tokens."""

    def most(group: Group) -> int:
        if not isinstance(group.kind, Attention):
            return 2 * group.width
        window = group.kind.window
        return blocks_for(length) if window is None else min(blocks_for(length), blocks_for(window + step_tokens) + 2)

    return sum(map(most, groups))

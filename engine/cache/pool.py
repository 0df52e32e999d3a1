"""One block, one record: a reference count and at most one content key."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    """Every operation takes constant time. A block is empty, referenced, or cached: unreferenced but keyed."""

    def __init__(self, size: int, on_evict: Callable[[bytes, int], None] | None = None, retains: bool = True) -> None:
        self.size, self.retains = size, retains
        self.references = [0] * size
        self.keys: list[bytes | None] = [None] * size
        self.replies: set[int] = set()  # blocks whose tokens were sampled here, so that no other worker has them
        self.holders: dict[bytes, int] = {}
        self.empty = list(reversed(range(size)))  # a stack, so that memory already touched is used first
        self.cached: OrderedDict[int, bytes] = OrderedDict()  # least recently used first
        self._on_evict = on_evict

    @property
    def available(self) -> int:
        return len(self.empty) + len(self.cached)

    @property
    def in_use(self) -> int:
        return self.size - self.available

    def allocate(self) -> int:
        """A block that the caller alone holds, and may write. One must be `available`."""
        if self.empty:
            block = self.empty.pop()
        else:
            block, key = self.cached.popitem(last=False)
            del self.holders[key]
            self.keys[block] = None
            if self._on_evict:
                self._on_evict(key, block)
        self.references[block] = 1
        self.replies.discard(block)
        return block

    def acquire(self, key: bytes) -> int | None:
        """A reference to the block with this content, which nobody may write."""
        block = self.holders.get(key)
        if block is not None:
            self.cached.pop(block, None)
            self.references[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> int:
        """Names a full block, and returns the block that the caller now holds in its place.

        That is another one if the content was already here, so a key never has two holders, however often it is
        published.
        """
        if self.keys[block] not in (None, key):
            raise ValueError(f"block {block} already has other content")
        if (holder := self.acquire(key)) is not None:
            self.release(block)
            return holder
        self.keys[block], self.holders[key] = key, block
        return block

    def release(self, block: int, keep: bool = True) -> None:
        """The last reference leaves a keyed block cached, unless its content is not worth a `keep`."""
        if not self.references[block]:
            raise ValueError(f"block {block} is not referenced")
        self.references[block] -= 1
        if self.references[block]:
            return
        if (key := self.keys[block]) is not None and keep and self.retains:
            self.cached[block] = key
            return
        if key is not None:
            del self.holders[key]
            self.keys[block] = None
        self.empty.append(block)

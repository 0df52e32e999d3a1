"""The router's guess at what a worker has cached. A wrong guess costs time, never the answer."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence


class PrefixMemory:
    """Forgets as a worker evicts: the least recently used first, and a chain's tail before its head."""

    def __init__(self) -> None:
        self._keys: OrderedDict[bytes, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._keys)

    def match(self, chain: Sequence[bytes]) -> int:
        """How many leading blocks are remembered. No key outlives its parent, so bisection finds the edge."""
        keys = self._keys
        if not chain or chain[0] not in keys:
            return 0
        return bisect_left(chain, True, key=lambda key: key not in keys)

    def remember(self, chain: Sequence[bytes], capacity: int) -> None:
        keys = self._keys
        for key in reversed(chain[:capacity]):
            keys[key] = None
            keys.move_to_end(key)
        for _ in range(len(keys) - capacity):
            keys.popitem(last=False)

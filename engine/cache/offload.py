"""A second pool in host memory, for the blocks that the first evicts."""

from typing import NamedTuple

from .pool import BlockPool


class Moves(NamedTuple):
    """Copies that are due, each as {destination: source}. Spills come first, as a load may reuse their block."""

    spills: dict[int, int]
    loads: dict[int, int]


class Offload:
    """Only notes the copies, so that they can be made in bulk. It holds each host block until then."""

    def __init__(self, size: int) -> None:
        self.pool = BlockPool(size)
        self._moves = Moves({}, {})
        self._held: list[int] = []

    def spill(self, key: bytes, block: int) -> None:
        if self.hold(key) is None and self.pool.available:
            host = self.pool.publish(self.pool.allocate(), key)
            self._held.append(host)
            self._moves.spills[host] = block

    def hold(self, key: bytes) -> int | None:
        """The host block with this content, safe from eviction until the moves are taken."""
        if (host := self.pool.acquire(key)) is not None:
            self._held.append(host)
        return host

    def load(self, host: int, block: int) -> None:
        self._moves.loads[block] = host

    def take_moves(self) -> Moves:
        """The caller makes these copies before anything else reads or writes the first pool."""
        moves, self._moves = self._moves, Moves({}, {})
        for host in self._held:
            self.pool.release(host)
        self._held.clear()
        return moves

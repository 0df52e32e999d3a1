"""The tensors behind block numbers."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ...kernels.interface import Backend, Download
from ..protocol.keys import BLOCK_SIZE
from .cache import Cache
from .groups import CachePlan

AHEAD_TOKENS, AHEAD_BYTES = 16384, 640 << 20  # how much of the unused pool is kept ready: the lesser


class Pages:
    def __init__(self, backend: Backend, plan: CachePlan, cache: Cache) -> None:
        self.block_bytes = plan.block_bytes
        self.layers, self.neighbourhood = plan.layers, backend.neighbourhood
        self._backend, self._offload = backend, cache.offload
        self._pool = backend.new_pool(plan.layers, plan.kv_heads, cache.pool.size, BLOCK_SIZE, plan.head_size)
        self._host = torch.empty(plan.shape(cache.offload.pool.size), dtype=backend.kv_dtype)
        self._blocks, self._touched = cache.pool, 0
        self._touching: Iterator[bool] = iter(())

    def touch_ahead(self) -> bool:
        """Does a little towards having memory behind the next blocks, and says whether there was any to do.

        A page's first write waits for the system, on a virtual machine for milliseconds, which would stall streams.
        """
        if next(self._touching, False):
            return True
        ahead = min(AHEAD_TOKENS // BLOCK_SIZE, AHEAD_BYTES // self.block_bytes)
        end = self._blocks.size - max(0, len(self._blocks.empty) - ahead)
        if end <= self._touched:
            return False
        self._touching, self._touched = self._backend.touch(self._pool[:, :, self._touched : end]), end
        return True

    def settled(self) -> Tensor:
        """The pool, once the copies to and from host memory that are due have been made."""
        spills, loads = self._offload.take_moves()
        if spills:
            self._host[:, :, _index(spills)] = self._backend.gather(self._pool, _index(spills.values()))
        if loads:
            self._backend.scatter(self._pool, _index(loads), self._host.index_select(2, _index(loads.values())))
        return self._pool

    def read(self, layers: range, blocks: Iterable[int], by_handle: bool = False) -> Download:
        """A copy, so the blocks may be reused while it waits to be sent."""
        return self._backend.export_pages(self.settled()[layers.start : layers.stop], _index(blocks), by_handle)

    def write(self, layers: range, blocks: Iterable[int], data: Tensor, by_handle: bool = False) -> None:
        """Raises ValueError if `data` is not what `read` gives."""
        self._backend.import_pages(self.settled()[layers.start : layers.stop], _index(blocks), data, by_handle)


def _index(blocks: Iterable[int]) -> Tensor:
    return torch.tensor(list(blocks), dtype=torch.int64)

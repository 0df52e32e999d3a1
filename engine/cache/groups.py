"""What a model declares about its cache. Pool shape, memory budget and transfer sizes all follow from it."""

import math
from dataclasses import dataclass

from ..protocol.keys import BLOCK_SIZE


@dataclass(frozen=True)
class FullAttention:
    """Layers that need every earlier block to resume at a position."""

    layers: int
    kv_heads: int
    head_size: int

    def shape(self, blocks: int) -> tuple[int, ...]:
        return self.layers, self.kv_heads, blocks, 2, BLOCK_SIZE, self.head_size

    def block_bytes(self, element_bytes: int) -> int:
        return math.prod(self.shape(1)) * element_bytes

"""A step's tokens as index tensors: the form in which kernels see a ragged batch over a paged pool."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int  # the position of the first
    blocks: "array[int]"  # int32; the sequence's blocks, at least up to the last token's
    outputs: int  # how many tokens, counted from the end, need logits


@dataclass(frozen=True)
class Batch:
    """All int32. A tile is (first row, rows, first position, where its sequence's blocks start in `blocks`)."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: block * block size + offset, where the row's key and value go
    blocks: Tensor  # every span's blocks, end to end
    tiles: Tensor  # [tiles, 4], covering every row
    output_rows: Tensor  # [outputs]: the rows that need logits
    output_tiles: Tensor  # [tiles, 4], covering those rows, numbered as `output_rows` orders them


class BatchBuffers:
    """Builds each batch at the same addresses, so that a recorded forward pass can be replayed on the next."""

    def __init__(self, max_rows: int, max_blocks: int, block_size: int, tile_rows: int, device: torch.device) -> None:
        self._block_size, self._tile_rows = block_size, tile_rows
        sizes = [max_rows, max_rows, max_rows, max_rows, 4 * max_rows, 4 * max_rows, max_blocks]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        self._offsets = np.cumsum([0, *sizes[:-1]]).tolist()

    def fill(self, spans: Sequence[Span]) -> Batch:
        size = self._block_size
        tokens, positions, slots, output_rows, tiles, output_tiles, blocks = fields = [array("i") for _ in range(7)]
        for span in spans:
            end = span.start + len(span.tokens)
            self._cut(tiles, len(tokens), span.start, end, len(blocks))
            self._cut(output_tiles, len(output_rows), end - span.outputs, end, len(blocks))
            tokens.extend(span.tokens)
            output_rows.extend(range(len(tokens) - span.outputs, len(tokens)))
            positions.extend(range(span.start, end))
            slots.extend([span.blocks[p // size] * size + p % size for p in range(span.start, end)])
            blocks.extend(span.blocks)

        host, views = self._host.numpy(), []
        for offset, field in zip(self._offsets, fields, strict=True):
            host[offset : offset + len(field)] = field
            views.append(self._device[offset : offset + len(field)])
        if self._device is not self._host:
            used = self._offsets[-1] + len(blocks)
            self._device[:used].copy_(self._host[:used])
        return Batch(views[0], views[1], views[2], views[6], views[4].view(-1, 4), views[3], views[5].view(-1, 4))

    def _cut(self, tiles: "array[int]", row: int, start: int, end: int, table: int) -> None:
        for first in range(start, end, self._tile_rows):
            tiles.extend((row + first - start, min(self._tile_rows, end - first), first, table))

"""A step's tokens as index tensors: the form in which kernels see a ragged batch over a paged pool."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]  # -1 - i stands for the token that row i of the step before is still drawing
    start: int  # the position of the first
    blocks: "array[int]"  # int32; the sequence's blocks, at least up to the last token's
    outputs: int  # how many tokens, counted from the end, need logits


class Sizes(NamedTuple):
    rows: int
    tiles: int
    outputs: int
    output_tiles: int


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

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.tokens.shape[0], self.tiles.shape[0], self.output_rows.shape[0], self.output_tiles.shape[0])


# What follows each field's end in its buffer: rows that have no slot, and tiles that have no rows.
_BLANKS = 0, 0, -1, 0, 0, 0, 0


class BatchBuffers:
    """Builds each batch at the same addresses, so that a recorded forward pass can be replayed on the next."""

    def __init__(self, max_rows: int, max_blocks: int, block_size: int, tile_rows: int, device: torch.device) -> None:
        self._block_size, self._tile_rows = block_size, tile_rows
        sizes = [max_rows, max_rows, max_rows, max_rows, 4 * max_rows, 4 * max_rows, max_blocks]
        self._host = torch.tensor(_BLANKS, dtype=torch.int32).repeat_interleave(torch.tensor(sizes))
        self._device = self._host.to(device)
        self._offsets = np.cumsum([0, *sizes[:-1]]).tolist()
        self._lengths = [0] * len(sizes)
        self._send: Callable[[Tensor, Tensor], object] = Tensor.copy_

    def send_with(self, send: Callable[[Tensor, Tensor], object]) -> None:
        """`send(target, source)` will make each batch's one copy to the device, and must not keep `source`."""
        self._device, self._send = self._device.clone(), send

    def padded(self, sizes: Sizes) -> Batch:
        """Whichever batch was built last, followed by blanks up to these sizes."""
        rows, tiles, outputs, output_tiles = sizes
        return self._view([rows, rows, rows, outputs, 4 * tiles, 4 * output_tiles, len(self._host) - self._offsets[-1]])

    def built(self, batch: Batch) -> bool:
        return batch.tokens.data_ptr() == self._device.data_ptr()

    def fill(self, spans: Sequence[tuple[Sequence[int], int, "array[int]", int]], drawn: Tensor | None = None) -> Batch:
        """`spans` are `Span`s, and `drawn` holds the tokens that their negative ones stand for."""
        tokens, starts, tables, outputs = zip(*spans, strict=True)
        counts, sizes, starts, outputs = np.array([[*map(len, tokens)], [*map(len, tables)], starts, outputs])
        blocks, table_starts = np.frombuffer(b"".join(tables), np.int32), sizes.cumsum() - sizes
        owners, places = _enumerate(counts)
        positions = starts[owners] + places
        slots = blocks[table_starts[owners] + positions // self._block_size] * self._block_size
        slots += positions % self._block_size
        wanted = np.flatnonzero(places >= (counts - outputs)[owners])
        tiles = self._cut(counts, starts, table_starts)
        output_tiles = self._cut(outputs, starts + counts - outputs, table_starts)

        fields = [[*chain.from_iterable(tokens)], positions, slots, wanted, tiles, output_tiles, blocks]
        host, lengths = self._host.numpy(), [*map(len, fields)]
        for offset, field, stale, blank in zip(self._offsets, fields, self._lengths, _BLANKS, strict=True):
            host[offset : offset + len(field)] = field
            if stale > len(field):
                host[offset + len(field) : offset + stale] = blank
        self._lengths, batch = lengths, self._view(lengths)
        if self._device is not self._host:
            used = self._offsets[-1] + len(blocks)
            self._send(self._device[:used], self._host[:used])
        if drawn is not None:
            given = batch.tokens
            given.copy_(torch.where(given < 0, drawn.index_select(0, (~given).clamp_(min=0)), given))
        return batch

    def _view(self, lengths: list[int]) -> Batch:
        views = [self._device[offset : offset + length] for offset, length in zip(self._offsets, lengths, strict=True)]
        return Batch(views[0], views[1], views[2], views[6], views[4].view(-1, 4), views[3], views[5].view(-1, 4))

    def _cut(
        self, counts: NDArray[np.int64], starts: NDArray[np.int64], tables: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        owners, places = _enumerate(-(-counts // self._tile_rows))
        skipped = places * self._tile_rows
        rows = np.minimum(counts[owners] - skipped, self._tile_rows)
        return np.array([rows.cumsum() - rows, rows, starts[owners] + skipped, tables[owners]]).T.ravel()


def _enumerate(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For runs of these lengths laid end to end: each item's run, and its place in that run."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]

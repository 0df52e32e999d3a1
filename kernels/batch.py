"""A step's tokens as index tensors: the form in which kernels see a ragged batch over a paged pool."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]  # -1 - i stands for the token that row i of the step before is still drawing
    start: int  # the position of the first
    blocks: "array[int]"  # int32; the sequence's tables `side_by_side`, at least up to the last token's block
    outputs: int  # how many tokens, counted from the end, need logits
    drafts: int = 0  # how many, counted from the end, are guesses that must leave no trace in a recurrent state


Spans = Sequence[tuple[Sequence[int], int, "array[int]", int, int]]  # `Span`s, or plain tuples, which are quicker


def side_by_side(tables: Sequence["array[int]"]) -> "array[int]":
    """One table for each cache group, as [entries, groups]. Padding them to one length lets all groups share tiles."""
    if len(tables) == 1:
        return tables[0]
    joined = array("i", [0]) * (len(tables) * max(map(len, tables)))
    for group, table in enumerate(tables):
        joined[group : len(table) * len(tables) : len(tables)] = table
    return joined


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
    group_slots: Tensor  # [groups, rows]: block * block size + offset, where the row's key and value go
    group_blocks: Tensor  # [groups, entries]: every span's blocks, end to end
    tiles: Tensor  # [tiles, 4], covering every row
    output_rows: Tensor  # [outputs]: the rows that need logits
    output_tiles: Tensor  # [tiles, 4], covering those rows, numbered as `output_rows` orders them
    runs: Tensor  # [spans, 5]: each span as one uncut tile, then how many of its rows a recurrent state keeps
    group: int = 0  # whose slots and blocks kernels see

    def of_group(self, group: int) -> Self:
        return replace(self, group=group)

    @property
    def slots(self) -> Tensor:
        return self.group_slots[self.group]

    @property
    def blocks(self) -> Tensor:
        return self.group_blocks[self.group]

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.tokens.shape[0], self.tiles.shape[0], self.output_rows.shape[0], self.output_tiles.shape[0])


# Tokens, positions, output rows, tiles, output tiles and runs: how many numbers an item has.
_WIDTHS = 1, 1, 1, 4, 4, 5
_NO_SLOT = -1


class BatchBuffers:
    """Builds each batch at the same addresses, so that a recorded forward pass can be replayed on the next.

    Past a batch's end come blanks: rows that have no slot, and tiles and runs that have no rows.
    """

    def __init__(
        self, max_rows: int, max_blocks: int, block_size: int, tile_rows: int, device: torch.device, groups: int = 1
    ) -> None:
        self._block_size, self._tile_rows, self._groups = block_size, tile_rows, groups
        self._max_rows, self.max_blocks = max_rows, max_blocks
        self.spans: Spans = []  # of the latest batch
        *self._offsets, self._slots_at = np.cumsum([0, *(max_rows * width for width in _WIDTHS)]).tolist()
        self._blocks_at = self._slots_at + groups * max_rows
        self._host = torch.zeros(self._blocks_at + groups * max_blocks, dtype=torch.int32)
        self._host_slots = self._host[self._slots_at : self._blocks_at].fill_(_NO_SLOT).view(groups, -1).numpy()
        self._host_blocks = self._host[self._blocks_at :].view(groups, -1).numpy()
        self._device = self._host.to(device)
        self._lengths = [0] * len(_WIDTHS)
        self._send: Callable[[Tensor, Tensor], object] = Tensor.copy_

    def send_with(self, send: Callable[[Tensor, Tensor], object]) -> None:
        """`send(target, source)` will make each batch's copies to the device, and must not keep `source`."""
        self._device, self._send = self._device.clone(), send

    def padded(self, sizes: Sizes) -> Batch:
        """Whichever batch was built last, followed by blanks up to these sizes."""
        rows, tiles, outputs, output_tiles = sizes
        return self._view([rows, rows, outputs, 4 * tiles, 4 * output_tiles, 5 * tiles], self.max_blocks)

    def built(self, batch: Batch) -> bool:
        return batch.tokens.data_ptr() == self._device.data_ptr()

    def fill(self, spans: Spans, drawn: Tensor | None = None) -> Batch:
        """`drawn` holds the tokens that the spans' negative ones stand for."""
        self.spans = spans
        tokens, starts, tables, outputs, drafts = zip(*spans, strict=True)
        numbers = array("q", [*map(len, tokens), *map(len, tables), *starts, *outputs, *drafts])
        counts, sizes, starts, outputs, drafts = np.frombuffer(numbers, np.int64).reshape(5, -1)
        blocks = np.frombuffer(b"".join(tables), np.int32).reshape(-1, self._groups).T
        table_starts = (sizes.cumsum() - sizes) // self._groups
        owners, places = _enumerate(counts)
        positions = starts[owners] + places
        slots = blocks.take(table_starts[owners] + positions // self._block_size, 1) * self._block_size
        slots += positions % self._block_size
        wanted = np.flatnonzero(places >= (counts - outputs)[owners])
        tiles = self._cut(counts, starts, table_starts)
        every = len(wanted) == len(positions)  # as when all are streams
        output_tiles = tiles if every else self._cut(outputs, starts + counts - outputs, table_starts)
        runs = np.array([counts.cumsum() - counts, counts, starts, table_starts, counts - drafts]).T.ravel()

        ids = np.fromiter(chain.from_iterable(tokens), np.int32, len(positions))
        batch = self._write([ids, positions, wanted, tiles, output_tiles, runs], slots, blocks)
        if drawn is not None:
            given = batch.tokens
            given.copy_(torch.where(given < 0, drawn.index_select(0, (~given).clamp_(min=0)), given))
        return batch

    def _write(
        self, fields: Sequence[NDArray[np.integer]], slots: NDArray[np.integer], blocks: NDArray[np.integer]
    ) -> Batch:
        host, rows, entries = self._host.numpy(), slots.shape[1], blocks.shape[1]
        for offset, field, stale in zip(self._offsets, fields, self._lengths, strict=True):
            host[offset : offset + len(field)] = field
            if stale > len(field):
                host[offset + len(field) : offset + stale] = 0
        self._host_slots[:, :rows], self._host_slots[:, rows : self._lengths[0]] = slots, _NO_SLOT
        self._host_blocks[:, :entries] = blocks
        self._lengths = [*map(len, fields)]
        if self._device is not self._host:
            for start in range(self._blocks_at, len(host), self.max_blocks):
                used = slice(start if start > self._blocks_at else 0, start + entries)
                self._send(self._device[used], self._host[used])
        return self._view(self._lengths, entries)

    def _view(self, lengths: list[int], entries: int) -> Batch:
        view = self._device.as_strided
        tokens, positions, wanted, tiles, output_tiles, runs = (
            view((length,), (1,), offset) if width == 1 else view((length // width, width), (width, 1), offset)
            for offset, length, width in zip(self._offsets, lengths, _WIDTHS, strict=True)
        )
        slots = view((self._groups, lengths[0]), (self._max_rows, 1), self._slots_at)
        blocks = view((self._groups, entries), (self.max_blocks, 1), self._blocks_at)
        return Batch(tokens, positions, slots, blocks, tiles, wanted, output_tiles, runs)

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

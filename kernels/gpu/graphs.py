"""Forward passes captured for a ladder of sizes. A batch replays the smallest that holds it, and the rest is blank."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..batch import Batch, BatchBuffers, Sizes
from .driver import Driver

FEW_TILES = 16  # a blank tile costs attention a moment, so a lone prompt has graphs without many


def buckets(most: int) -> list[int]:
    """Powers of two up to 16, where products are bound by reading weights, then steps that pad by under a half."""
    steps = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, *range(128, 256, 32), *range(256, most, 64)]
    return [rows for rows in steps if rows < most] + [most]


def ragged(rows: int, tiles: int, outputs: int) -> Sizes:
    """Attention takes more rows than tiles to mean that some tile is long, so there is a spare output."""
    tiles = min(tiles, rows - 1)
    return Sizes(rows, tiles, min(tiles, outputs) + 1, min(tiles, outputs))


def ladder(most_rows: int, outputs: int) -> list[Sizes]:
    """Cheapest first."""
    sizes = []
    for rows in buckets(most_rows):
        if rows < 2 * outputs:
            sizes.append(Sizes(rows, rows, min(rows, outputs), min(rows, outputs)))
        if rows > 2 * FEW_TILES:
            sizes.append(ragged(rows, FEW_TILES, outputs))
        if rows > 1:
            sizes.append(ragged(rows, rows, outputs))
    return sizes


def holds(graph: Sizes, batch: Sizes) -> bool:
    return (
        batch.rows <= graph.rows
        and batch.tiles <= graph.tiles
        and batch.outputs <= graph.outputs
        and batch.output_tiles <= graph.output_tiles
        and (batch.rows == batch.tiles or graph.rows > graph.tiles)
    )


class Graphs:
    def __init__(
        self, driver: Driver, forward: Callable[[Batch], Tensor], buffers: BatchBuffers, rows: int, outputs: int
    ) -> None:
        """`buffers` must still be blank."""
        self._forward, self._buffers = forward, buffers
        steps = ladder(min(rows, driver.card.graph_rows), outputs)
        # Compiling and measuring cannot happen during a capture.
        (vocabulary,) = {forward(buffers.padded(sizes)).shape[1] for sizes in steps}
        self._logits = torch.empty(max(sizes.outputs for sizes in steps), vocabulary, device=driver.device)
        # The largest goes first, so that the others fit in the memory that it leaves.
        self._replays = [(sizes, driver.capture(partial(self._pass, sizes))) for sizes in reversed(steps)][::-1]

    def replay(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Tensor | None:
        """The batch's logits, or None if no graph holds it."""
        if forward != self._forward or not self._buffers.built(batch):
            return None
        wanted = batch.sizes
        for sizes, replay in self._replays:
            if holds(sizes, wanted):
                replay()
                return self._logits[: wanted.outputs]
        return None

    def _pass(self, sizes: Sizes) -> None:
        """All graphs leave their logits in one buffer: one each would take gigabytes."""
        self._logits[: sizes.outputs] = self._forward(self._buffers.padded(sizes))

"""Linear layers and embeddings, over weights packed in panels of `COLUMNS` outputs."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import target
from .language import LANES, Floats, Ints, Operands, Pointer, Stored, Vector, address_of, inline, pointer_like
from .task import Task
from .tile import COLUMNS, ROWS, multiply_panel, pair_of
from .vectors import LOG2E, copy, exp2_for, load, load_first, maximum, prefetch, store

BLOCK_ROWS = 66
# A panel is multiplied a slice at a time while the next slice arrives. With few rows, memory sets the pace, and both
# must fit the first-level cache, or refilling it competes with them. With many, long slices cost fewer restarts.
SHORT_SLICE, LONG_SLICE = 64, 512  # in steps
FEW_ROWS = (3 if target.REGISTER_LANES == LANES else 2) * ROWS
HALF = COLUMNS // 2


def pack(weight: Tensor, gated: bool, pair: int) -> Tensor:
    """[panels, inputs / pair, COLUMNS, pair]. Half of a gated panel's columns are gates, and half their partners."""
    parts = weight.unflatten(0, (2 if gated else 1, -1))
    width = COLUMNS // len(parts)
    if missing := -parts.shape[1] % width:
        parts = functional.pad(parts, (0, 0, 0, missing))
    # Moving a pair as one word is twice as fast.
    words = parts.contiguous().view(torch.int32) if pair == 2 else parts
    panels = words.unflatten(1, (-1, width)).permute(1, 3, 0, 2).contiguous()
    return panels.view(len(panels), -1, COLUMNS, 1).view(weight.dtype)


class Linear(NamedTuple):
    x: Operands
    weight: Stored
    bias: Floats  # or null
    residual: Floats  # or null
    out: Floats  # null if gated
    gated_out: Operands
    inputs: int
    outputs: int
    stride: int  # of the result and the residual: `outputs`, rounded up to whole vectors


def linear(arguments: Pointer, task: Task) -> None:
    """A column is a panel. Sums pass from slice to slice through float32 memory, which keeps their order."""
    op = arguments[0]
    pair, rows = pair_of(op.weight), task.stop - task.first
    steps, passes = op.inputs // pair, (rows + ROWS - 1) // ROWS
    longest = SHORT_SLICE if rows <= FEW_ROWS else LONG_SLICE
    slices = (steps + longest - 1) // longest
    panel = op.weight + task.column * op.inputs * COLUMNS
    for piece in range(slices):
        start, stop = steps * piece // slices, steps * (piece + 1) // slices
        weights, ahead = panel + start * pair * COLUMNS, panel + stop * pair * COLUMNS
        if stop == steps:
            ahead = pointer_like(task.next_stream, panel)
        # Each pass fetches its share of the next slice, so that memory is busy for as long as the arithmetic is.
        share = (stop - start) * pair * COLUMNS // passes
        high = 0
        for index in range(passes):
            low, high = high, rows * (index + 1) // passes
            sums, x = task.scratch + low * COLUMNS, op.x + (task.first + low) * op.inputs + start * pair
            if stop == steps and address_of(op.residual):
                prefetch_residual(op, task.first + low, task.first + high, task.column)
            multiply_panel(
                sums, x, op.inputs, high - low, weights, stop - start, piece > 0, ahead + index * share, share
            )
            if stop == steps:
                for row in range(low, high):
                    finish(op, task.scratch + row * COLUMNS, task.first + row, task.column)


@inline
def prefetch_residual(op: Linear, first: int, stop: int, panel: int) -> None:
    for row in range(first, stop):
        for column in range(0, COLUMNS, LANES):
            prefetch(op.residual + row * op.stride + panel * COLUMNS + column)


@inline
def finish(op: Linear, sums: Pointer, row: int, panel: int) -> None:
    gated = address_of(op.out) == 0
    width = HALF if gated else COLUMNS
    for lane in range(0, min(width, op.outputs - panel * width), LANES):
        column, value = panel * width + lane, load(sums + lane)
        place = row * op.stride + column
        if address_of(op.bias):
            value = value + load_first(op.bias + column, op.outputs - column, 0.0)
        if gated:
            up = load(sums + HALF + lane)
            if address_of(op.bias):
                up = up + load(op.bias + op.outputs + column)
            store(op.gated_out + place, _silu(value, op.gated_out) * up)
        else:
            store(op.out + place, value + load(op.residual + place) if address_of(op.residual) else value)


@inline
def _silu(x: Vector, destination: Pointer) -> Vector:
    return x / (exp2_for(destination, maximum(-80.0, x) * -LOG2E) + 1.0)


class Embed(NamedTuple):
    tokens: Ints
    table: Stored
    out: Floats
    width: int


def embed(arguments: Pointer, task: Task) -> None:
    """Reads a column of a panel, so that a tied head and embedding need only one copy."""
    op = arguments[0]
    pair, gathered = pair_of(op.table), pointer_like(task.scratch, op.table)
    for row in range(task.first, task.stop):
        token = op.tokens[row]
        column = op.table + token // COLUMNS * COLUMNS * op.width + token % COLUMNS * pair
        for i in range(0, op.width, pair):
            copy(gathered + i, column + i * COLUMNS, pair)
        for i in range(0, op.width, LANES):
            store(op.out + row * op.width + i, load(gathered + i))

"""Linear layers over the integers that `encoding` makes, in panels whose columns are ordered as `linear.pack` does."""

from typing import NamedTuple

from . import linear
from .integer_tile import RECORD, STEPS, multiply_codes
from .language import LANES, Floats, Ints, Operands, Pointer, address_of, pointer_like
from .task import Task
from .tile import COLUMNS, ROWS
from .vectors import load, prefetch, store

SHORT_SLICE, LONG_SLICE = linear.SHORT_SLICE // STEPS, linear.LONG_SLICE // STEPS  # in groups


class QuantizedLinear(NamedTuple):
    """The fields from `bias` on are `Linear`'s."""

    x: Ints  # from `encode_rows`
    codes: Ints  # [panels, words, COLUMNS]
    scales: Floats  # [panels, COLUMNS]
    groups: int
    bits: int
    bias: Floats
    residual: Floats
    out: Floats
    gated_out: Operands
    outputs: int
    stride: int


def quantized_linear(arguments: Pointer, task: Task) -> None:
    """Walks a panel as `linear.linear` does."""
    op = arguments[0]
    rows, words, stride = task.stop - task.first, STEPS * op.bits // 8 * COLUMNS, op.groups * RECORD
    passes, longest = (rows + ROWS - 1) // ROWS, SHORT_SLICE if rows <= linear.FEW_ROWS else LONG_SLICE
    slices = (op.groups + longest - 1) // longest
    panel, scales = op.codes + task.column * op.groups * words, op.scales + task.column * COLUMNS
    for lane in range(0, COLUMNS, LANES):
        prefetch(scales + lane)
    for lane in range(0, rows * COLUMNS, LANES):
        store(task.scratch + lane, 0.0)
    for piece in range(slices):
        start, stop = op.groups * piece // slices, op.groups * (piece + 1) // slices
        last = stop == op.groups
        ahead = pointer_like(task.next_stream, panel) if last else panel + stop * words
        weights, share, high = panel + start * words, (stop - start) * words // passes, 0
        for index in range(passes):
            low, high = high, rows * (index + 1) // passes
            sums, x = task.scratch + low * COLUMNS, op.x + (task.first + low) * stride + start * RECORD
            if last and address_of(op.residual):
                linear.prefetch_residual(op, task.first + low, task.first + high, task.column)
            multiply_codes(sums, x, stride, high - low, weights, stop - start, op.bits, ahead + index * share, share)
            for row in range(low, high if last else low):
                sums = task.scratch + row * COLUMNS
                for lane in range(0, COLUMNS, LANES):
                    store(sums + lane, load(sums + lane) * load(scales + lane))
                linear.finish(op, sums, task.first + row, task.column)

"""A mixture of experts. A pair is a row and one of its experts; pairs are sorted by expert, so weights stream once.

The products are a linear layer's, over a matrix that stacks the experts. Its result is given the stride of one
expert, so expert e's columns land e rows further on: rows stay apart, as they are sorted by expert.
"""

import math
from typing import NamedTuple

from .language import LANES, Floats, Ints, Operands, Pointer, Words, inline, pointer_like
from .linear import BLOCK_ROWS
from .rows import sigmoid
from .system import call_kernel, pointer_at
from .task import Task
from .vectors import (
    LOG2E,
    any_lane,
    copy,
    exp2,
    first_lane,
    first_true,
    fma,
    lane_max,
    lane_sum,
    lanes,
    load,
    load_first,
    maximum,
    splat,
    store,
    where,
)

SHARES_PER_THREAD = 16  # tasks of a product, whose size is not known until the rows are routed


class Routing(NamedTuple):
    x: Operands
    scores: Floats
    choices: Ints  # [pairs]: a row's experts, in index order
    shares: Floats  # [pairs]
    places: Ints  # [pairs]: in the sorted order
    groups: Ints  # how many experts have pairs, then each one's index, first place and stop
    sorted_x: Operands
    results: Floats
    residual: Floats
    width: int
    scores_stride: int
    routed: int
    chosen: int
    per_row: int
    renormalise: int


def route(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    left, weights = task.scratch, task.scratch + op.routed + LANES
    for row in range(task.first, task.stop):
        scores, pair = op.scores + row * op.scores_stride, row * op.per_row
        for i in range(0, op.routed, LANES):
            finite = maximum(load_first(scores + i, op.routed - i, 0.0), -1e30)
            store(left + i, where(lanes() < op.routed - i, finite, -math.inf))
        peak, total = _largest(left, op.routed), splat(0.0)
        for i in range(0, op.routed, LANES):
            store(weights + i, exp2((load(left + i) - peak) * LOG2E))
            total = total + load(weights + i)
        taken = 0.0
        for _ in range(op.chosen):
            taken += weights[_strike_largest(left, op.routed)]
        for expert in range(op.routed):
            if left[expert] == -math.inf:
                op.choices[pair] = expert
                op.shares[pair] = weights[expert] / (taken if op.renormalise else lane_sum(total))
                pair += 1
        if op.per_row > op.chosen:
            op.choices[pair], op.shares[pair] = op.routed, first_lane(sigmoid(splat(scores[op.routed])))


@inline
def _largest(values: Pointer, count: int) -> float:
    top = load(values)
    for i in range(LANES, count, LANES):
        top = maximum(top, load(values + i))
    return lane_max(top)


@inline
def _strike_largest(values: Pointer, count: int) -> int:
    top, index = _largest(values, count), 0
    while not any_lane(load(values + index) == top):
        index += LANES
    index += first_true(load(values + index) == top)
    values[index] = -math.inf
    return index


def group(arguments: Pointer, task: Task) -> None:
    """A counting sort, in one task."""
    op = arguments[0]
    counts, pairs = pointer_like(task.scratch, op.choices), task.stop * op.per_row
    for expert in range(op.routed + 1):
        counts[expert] = 0
    for pair in range(pairs):
        counts[op.choices[pair]] += 1
    groups = first = 0
    for expert in range(op.routed + 1):
        if counts[expert]:
            own = op.groups + 1 + 3 * groups
            own[0], own[1], own[2] = expert, first, first + counts[expert]
            counts[expert], first, groups = first, first + counts[expert], groups + 1
    op.groups[0] = groups
    for pair in range(pairs):
        op.places[pair] = counts[op.choices[pair]]
        counts[op.choices[pair]] += 1


def spread(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    for pair in range(task.first * op.per_row, task.stop * op.per_row):
        copy(op.sorted_x + op.places[pair] * op.width, op.x + pair // op.per_row * op.width, op.width)


class Grouped(NamedTuple):
    kernel: int  # a linear layer's
    arguments: Words
    groups: Ints
    weights: int  # their address
    panel_bytes: int
    panels: int  # of one expert
    shares: int
    products_before: int  # each has moved an expert's rows on by its index


def multiply(arguments: Pointer, task: Task) -> None:
    """A column is an even share of the panels of the experts that have pairs."""
    op = arguments[0]
    units = op.groups[0] * op.panels
    for unit in range(units * task.column // op.shares, units * (task.column + 1) // op.shares):
        own, panel = op.groups + 1 + unit // op.panels * 3, _panel(op, unit)
        first, rows = own[1] + own[0] * op.products_before, own[2] - own[1]
        blocks = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
        for block in range(blocks):
            following = _panel(op, min(unit + 1, units - 1)) if block + 1 == blocks else panel
            low, high = first + rows * block // blocks, first + rows * (block + 1) // blocks
            stream = pointer_at(op.weights + following * op.panel_bytes)
            call_kernel(op.kernel, op.arguments, Task(low, high, rows, panel, low, following, stream, task.scratch))


@inline
def _panel(op: Grouped, unit: int) -> int:
    return op.groups[1 + unit // op.panels * 3] * op.panels + unit % op.panels


def combine(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    for pair in range(task.first * op.per_row, task.stop * op.per_row):
        result = op.results + (op.places[pair] + 2 * op.choices[pair]) * op.width
        residual = op.residual + pair // op.per_row * op.width
        for i in range(0, op.width, LANES):
            store(residual + i, fma(load(result + i), op.shares[pair], load(residual + i)))

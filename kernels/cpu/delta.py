"""The gated delta net: a causal convolution, then one sequential float32 scan for prompts and replies alike.

A row of either task is one of the batch's runs, and a column is a head. A state holds each value head's matrix as
[dim / LANES, dim, LANES], then the last inputs of each head that is convolved.
"""

import math
from typing import NamedTuple

from ..interface import DELTA_TAPS
from .language import LANES, Floats, Ints, Operands, Pointer, Vector, inline
from .rows import mean_square, sigmoid
from .task import Task
from .vectors import LOG2E, copy, exp2, first_lane, fma, load, log, maximum, prefetch, splat, store

HISTORY = DELTA_TAPS - 1


class Delta(NamedTuple):
    x: Floats
    mixed: Floats  # convolved queries, keys and values; the scan's outputs replace the values
    out: Operands
    taps: Floats
    rates: Floats
    biases: Floats
    norm: Floats
    pages: Floats
    runs: Ints
    blocks: Ints
    x_stride: int
    mixed_stride: int
    head_stride: int
    kv_heads: int
    page_floats: int
    state_blocks: int
    key_heads: int
    value_heads: int
    dim: int
    epsilon: float


def convolve(arguments: Pointer, task: Task) -> None:
    """Queries and keys leave with unit length."""
    op = arguments[0]
    run, dim, channels = op.runs + 5 * task.first, op.dim, (2 * op.key_heads + op.value_heads) * op.dim
    x, taps = op.x + run[0] * op.x_stride + task.column * dim, op.taps + task.column * dim
    history, place = task.scratch, (op.value_heads * dim + task.column * HISTORY) * dim
    _move_state(op, run, place, HISTORY * dim, history, False)
    for step in range(run[1]):
        out = op.mixed + (run[0] + step) * op.mixed_stride + task.column * dim
        for i in range(0, dim, LANES):
            prefetch(x + (step + 4) * op.x_stride + i)
            total = splat(0.0)
            for tap in range(DELTA_TAPS):
                inputs = _input(op, x, history, step + tap - HISTORY)
                total = fma(load(inputs + i), load(taps + tap * channels + i), total)
            store(out + i, total * sigmoid(total))
        if task.column < 2 * op.key_heads:
            scale = 1 / math.sqrt(mean_square(out, dim) * dim + 1e-6)
            for i in range(0, dim, LANES):
                store(out + i, load(out + i) * scale)
    if run[4]:
        latest = history + HISTORY * dim
        for age in range(HISTORY):
            copy(latest + age * dim, _input(op, x, history, run[4] + age - HISTORY), dim)
        _move_state(op, run, place, HISTORY * dim, latest, True)


@inline
def _input(op: Delta, x: Pointer, history: Pointer, step: int) -> Pointer:
    return x + step * op.x_stride if step >= 0 else history + (step + HISTORY) * op.dim


def scan(arguments: Pointer, task: Task) -> None:
    """A state's columns do not meet, so a strip that fits the first-level cache goes through all the rows at once."""
    op = arguments[0]
    run, dim, head = op.runs + 5 * task.first, op.dim, task.column
    gates = op.x + run[0] * op.x_stride + 2 * (op.key_heads + op.value_heads) * dim + head
    state, factors = task.scratch, task.scratch + dim * LANES
    for step in range(run[1]):
        own = gates + step * op.x_stride
        pace = _softplus(splat(own[op.value_heads] + op.biases[head]))
        factors[2 * step] = first_lane(exp2(pace * (op.rates[head] * LOG2E)))
        factors[2 * step + 1] = first_lane(sigmoid(splat(own[0])))

    queries = op.mixed + run[0] * op.mixed_stride + head // (op.value_heads // op.key_heads) * dim
    values = op.mixed + run[0] * op.mixed_stride + (2 * op.key_heads + head) * dim
    for column in range(0, dim, LANES):
        place = (head * dim + column) * dim
        _move_state(op, run, place, dim * LANES, state, False)
        for step in range(run[1]):
            row = step * op.mixed_stride
            _update(op, state, queries + row, values + row + column, factors[2 * step], factors[2 * step + 1])
            if step + 1 == run[4]:
                _move_state(op, run, place, dim * LANES, state, True)
    for step in range(run[1]):
        _gated_norm(op, values + step * op.mixed_stride, run[0] + step, head)


@inline
def _softplus(x: Vector) -> Vector:
    return maximum(x, 0.0) + log(exp2(maximum(x, x * -1.0) * -LOG2E) + 1.0)


@inline
def _update(op: Delta, state: Pointer, query: Pointer, value: Pointer, decay: float, strength: float) -> None:
    """Each sum has four parts, so that no addition waits for the one before."""
    key = query + op.key_heads * op.dim
    for i in range(0, op.dim, LANES):
        prefetch(query + 2 * op.mixed_stride + i)
        prefetch(key + 2 * op.mixed_stride + i)
    prefetch(value + 2 * op.mixed_stride)
    a = b = c = d = splat(0.0)
    for i in range(0, op.dim, 4):
        rows = state + i * LANES
        a, b = fma(load(rows), key[i], a), fma(load(rows + LANES), key[i + 1], b)
        c, d = fma(load(rows + 2 * LANES), key[i + 2], c), fma(load(rows + 3 * LANES), key[i + 3], d)
    change = (load(value) - (a + b + (c + d)) * decay) * strength
    a = b = c = d = splat(0.0)
    for i in range(0, op.dim, 4):
        rows = state + i * LANES
        a = fma(_renew(rows, decay, key[i], change), query[i], a)
        b = fma(_renew(rows + LANES, decay, key[i + 1], change), query[i + 1], b)
        c = fma(_renew(rows + 2 * LANES, decay, key[i + 2], change), query[i + 2], c)
        d = fma(_renew(rows + 3 * LANES, decay, key[i + 3], change), query[i + 3], d)
    store(value, (a + b + (c + d)) * (1 / math.sqrt(op.dim)))


@inline
def _renew(row: Pointer, decay: float, key: float, change: Vector) -> Vector:
    renewed = fma(load(row), decay, change * key)
    store(row, renewed)
    return renewed


@inline
def _gated_norm(op: Delta, values: Pointer, row: int, head: int) -> None:
    gates = op.x + row * op.x_stride + (2 * op.key_heads + op.value_heads + head) * op.dim
    out, scale = (
        op.out + (row * op.value_heads + head) * op.dim,
        1 / math.sqrt(mean_square(values, op.dim) + op.epsilon),
    )
    for i in range(0, op.dim, LANES):
        prefetch(gates + 4 * op.x_stride + i)
        store(out + i, load(values + i) * scale * load(op.norm + i) * (load(gates + i) * sigmoid(load(gates + i))))


@inline
def _move_state(op: Delta, run: Pointer, start: int, count: int, buffer: Pointer, save: bool) -> None:
    """A state fills each head's pages of a block before the next block's."""
    if not save and run[2] == 0:
        for i in range(0, count, LANES):
            store(buffer + i, 0.0)
        return
    table, done = op.blocks + run[3] + (op.state_blocks if save else 0), 0
    while done < count:
        page, offset = (start + done) // op.page_floats, (start + done) % op.page_floats
        stored = op.pages + page % op.kv_heads * op.head_stride + table[page // op.kv_heads] * op.page_floats + offset
        size = min(count - done, op.page_floats - offset)
        if save:
            copy(stored, buffer + done, size)
        else:
            copy(buffer + done, stored, size)
        done += size

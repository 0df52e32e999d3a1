"""Rotary embedding with the cache write, and paged attention. A column of either is a KV head.

A block holds a page of keys, [dim / pair, BLOCK, pair], then one of values, [dim / LANES, BLOCK / pair, LANES, pair]:
each is the right operand of a register tile as it lies.
"""

import math
from typing import NamedTuple

from .language import LANES, Floats, Ints, Operands, Pointer, Stored, inline, pointer_like, table_of
from .task import Task
from .tile import BLOCK, ROWS, SPAN, VECTORS, multiply_keys, multiply_values, pair_of
from .vectors import (
    LOG2E,
    any_lane,
    copy,
    exp2,
    exp2_for,
    fma,
    lane_max,
    lane_sum,
    lanes,
    load,
    load_first,
    maximum,
    prefetch,
    splat,
    store,
    where,
)

SPAN_PAGES = SPAN // BLOCK  # softmax advances over fixed spans of positions, whichever rows share a task
HEADROOM = 8.0  # weights may reach 2**this before a row's peak is raised, which makes rescaling rare


class Rotate(NamedTuple):
    qkv: Floats
    rotary: Floats
    positions: Ints
    slots: Ints
    pages: Stored
    queries: Operands
    head_stride: int
    kv_heads: int
    group: int  # query heads for each KV head
    dim: int


def rotate(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    dim, pair, heads = op.dim, pair_of(op.pages), op.kv_heads * op.group
    pages = op.pages + task.column * op.head_stride
    turned, rounded = task.scratch, pointer_like(task.scratch + dim + LANES, pages)
    for row in range(task.first, task.stop):
        if row == task.first or op.slots[row] != op.slots[row - 1] + 1 or op.slots[row] % BLOCK == 0:
            for i in range(0, BLOCK * dim, LANES * pair):
                prefetch(pages + op.slots[row] // BLOCK * 2 * BLOCK * dim + i)
    for row in range(task.first, task.stop):
        qkv, angles = op.qkv + row * (heads + 2 * op.kv_heads) * dim, op.rotary + op.positions[row] * dim
        for head in range(task.column * op.group, (task.column + 1) * op.group):
            _turn(turned, qkv + head * dim, angles, dim // 2)
            _convert(op.queries + (row * heads + head) * dim, turned, dim)

        keys, slot = pages + op.slots[row] // BLOCK * 2 * BLOCK * dim, op.slots[row] % BLOCK
        _turn(turned, qkv + (heads + task.column) * dim, angles, dim // 2)
        _convert(rounded, turned, dim)
        for i in range(0, dim, pair):
            copy(keys + i * BLOCK + slot * pair, rounded + i, pair)

        values = keys + BLOCK * dim + slot // pair * pair * LANES + slot % pair
        _convert(rounded, qkv + (heads + op.kv_heads + task.column) * dim, dim)
        for i in range(0, dim, LANES):
            for lane in range(LANES):
                values[i * BLOCK + lane * pair] = rounded[i + lane]


@inline
def _turn(out: Pointer, head: Pointer, angles: Pointer, half: int) -> None:
    # A half may end inside a vector. The second loop overwrites what the first wrote past its end.
    for side in range(2):
        for i in range(0, half, LANES):
            first, second = load_first(head + i, half - i, 0.0), load_first(head + half + i, half - i, 0.0)
            cos, sin = load_first(angles + i, half - i, 0.0), load_first(angles + half + i, half - i, 0.0)
            store(out + side * half + i, second * cos + first * sin if side else first * cos - second * sin)


@inline
def _convert(destination: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(destination + i, load(source + i))


class Attend(NamedTuple):
    queries: Operands
    pages: Stored
    tiles: Ints
    blocks: Ints
    out: Operands
    head_stride: int
    kv_heads: int
    group: int
    dim: int
    scale: float


class Workspace(NamedTuple):
    """A task's scratch memory. Its rows are the tile's tokens times the group's heads."""

    keys: Pointer  # [2 * SPAN_PAGES] addresses: this span's pages, then those to prefetch
    values: Pointer
    scores: Pointer  # [ROWS, SPAN]
    weights: Pointer  # [ROWS, SPAN]
    last_values: Pointer  # a page
    queries: Pointer  # [dim / LANES, rows, LANES]
    sums: Pointer  # [rows, dim]: weighted values
    totals: Pointer  # [rows, LANES]: weights
    peaks: Pointer  # [rows]: a weight is 2**(score - peak)
    lengths: Pointer  # [rows]: how many positions each sees


@inline
def _workspace(op: Attend, scratch: Pointer, rows: int) -> Workspace:
    keys, scores = table_of(scratch, op.pages), scratch + 8 * SPAN_PAGES
    last_values = scores + 2 * ROWS * SPAN
    queries = last_values + BLOCK * op.dim
    totals = queries + 2 * rows * op.dim
    return Workspace(
        keys,
        keys + 2 * SPAN_PAGES,
        scores,
        pointer_like(scores + ROWS * SPAN, op.queries),
        pointer_like(last_values, op.pages),
        pointer_like(queries, op.queries),
        queries + rows * op.dim,
        totals,
        totals + rows * LANES,
        pointer_like(totals + rows * (LANES + 1), op.tiles),
    )


def attend(arguments: Pointer, task: Task) -> None:
    """A row of the task is one of the batch's tiles."""
    op = arguments[0]
    tile, dim = op.tiles + 4 * task.first, op.dim
    tokens, position, width = tile[1], tile[2], op.kv_heads * op.group * dim
    rows, corner = tokens * op.group, tile[0] * width + task.column * op.group * dim
    space, passes = _workspace(op, task.scratch, rows), (rows + ROWS - 1) // ROWS
    for token in range(tokens):
        for head in range(op.group):
            row = token * op.group + head
            for i in range(0, dim, LANES):
                copy(
                    space.queries + i * rows + row * LANES, op.queries + corner + token * width + head * dim + i, LANES
                )
                store(space.sums + row * dim + i, 0.0)
            store(space.totals + row * LANES, 0.0)
            space.peaks[row], space.lengths[row] = -math.inf, position + token + 1

    for start in range(0, position + tokens, SPAN):
        _find_pages(op, task, space, start // BLOCK)
        high = 0
        for index in range(passes):
            low, high = high, rows * (index + 1) // passes
            _attend_span(op, space, rows, low, high, start, index == 0)

    for token in range(tokens):
        for head in range(op.group):
            row = token * op.group + head
            share = 1 / lane_sum(load(space.totals + row * LANES))
            for i in range(0, dim, LANES):
                store(op.out + corner + token * width + head * dim + i, load(space.sums + row * dim + i) * share)


@inline
def _find_pages(op: Attend, task: Task, space: Workspace, first: int) -> None:
    """Past the sequence's end come the next task's pages: worth prefetching, and masked where they are multiplied."""
    tile, next_tile, size = op.tiles + 4 * task.first, op.tiles + 4 * task.next_first, BLOCK * op.dim
    length = tile[2] + tile[1]
    count, next_last = (length + BLOCK - 1) // BLOCK - first, (next_tile[2] + next_tile[1] - 1) // BLOCK
    for i in range(2 * SPAN_PAGES):
        block = op.blocks[tile[3] + first + i if i < count else next_tile[3] + min(i - count, next_last)]
        page = op.pages + (task.column if i < count else task.next_column) * op.head_stride + block * 2 * size
        space.keys[i], space.values[i] = page, page + size
    if count <= SPAN_PAGES and length % BLOCK:
        _clear_unwritten(space.last_values, space.values[count - 1], length % BLOCK, op.dim)
        space.values[count - 1] = space.last_values


@inline
def _clear_unwritten(out: Pointer, values: Pointer, written: int, dim: int) -> None:
    """Copies a page with zeros in its unwritten slots, because even a weight of zero would let a NaN through."""
    pair = pair_of(values)
    for i in range(0, BLOCK * dim, LANES):
        slots = (lanes() & (pair - 1)) + i // (LANES * pair) * pair % BLOCK
        store(out + i, where(slots < written, load(values + i), 0.0))


@inline
def _attend_span(op: Attend, space: Workspace, rows: int, low: int, high: int, start: int, fetch: bool) -> None:
    pages, dim = min(SPAN_PAGES, (space.lengths[high - 1] - start + BLOCK - 1) // BLOCK), op.dim
    if pages <= 0:
        return
    # Each product prefetches for the next. Later passes over a span aim that at pages which they have anyway.
    for page in range(0, pages, VECTORS):
        keys, queries = space.keys + page, space.queries + low * LANES
        ahead = space.values + page if fetch else keys
        multiply_keys(space.scores + page * BLOCK, queries, rows * LANES, dim, high - low, keys, ahead)
    for row in range(low, high):
        _mask_and_raise_peak(op, space, row, space.scores + (row - low) * SPAN, space.lengths[row] - start)
    for row in range(low, high):
        _weigh(op, space, row, space.scores + (row - low) * SPAN, space.weights + (row - low) * SPAN)
    sums, ahead = space.sums + low * dim, space.keys + SPAN_PAGES if fetch else space.values
    multiply_values(sums, space.weights, dim, high - low, space.values, pages, ahead)


@inline
def _mask_and_raise_peak(op: Attend, space: Workspace, row: int, scores: Pointer, visible: int) -> None:
    """A position that the row cannot see will weigh exactly zero, and so change no sum."""
    if visible < SPAN:
        for i in range(0, SPAN, LANES):
            store(scores + i, where(lanes() < visible - i, load(scores + i), -math.inf))
    top = load(scores)
    for i in range(LANES, SPAN, LANES):
        top = maximum(top, load(scores + i))
    top, peak = top * (op.scale * LOG2E), splat(space.peaks[row])
    if any_lane(top > peak + HEADROOM):
        space.peaks[row] = lane_max(top)
        shrink = exp2(peak - space.peaks[row])
        store(space.totals + row * LANES, load(space.totals + row * LANES) * shrink)
        for i in range(row * op.dim, (row + 1) * op.dim, LANES):
            store(space.sums + i, load(space.sums + i) * shrink)


@inline
def _weigh(op: Attend, space: Workspace, row: int, scores: Pointer, weights: Pointer) -> None:
    total, offset = load(space.totals + row * LANES), splat(-space.peaks[row])
    for i in range(0, SPAN, LANES):
        weight = exp2_for(weights, fma(load(scores + i), op.scale * LOG2E, offset))
        store(weights + i, weight)
        total = total + weight
    store(space.totals + row * LANES, total)

"""Paged attention by online softmax. A column is a KV head, and a row of the step is one of the batch's tiles."""

import math
from typing import NamedTuple

from .language import LANES, Ints, Operands, Pointer, Stored, inline, pointer_like, table_of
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
    maximum,
    splat,
    store,
    where,
)

ROW, TOKENS, POSITION, TABLE = range(4)  # the fields of a tile
SPAN_PAGES = SPAN // BLOCK  # softmax advances over fixed spans of positions, whichever rows share a task
HEADROOM = 8.0  # weights may reach 2**this before a row's peak is raised, which makes rescaling rare
NO_PEAK = -1e30  # finite, so that a span which a row sees nothing of weighs zero, not NaN
SIBLINGS, SIBLING_ROWS = 4, 2 * ROWS  # how many small tiles read a shared prefix together, and what is small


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
    window: int  # or 0


class Workspace(NamedTuple):
    """A task's scratch memory. Its rows are its tiles' tokens times the group's heads."""

    rows: int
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
        rows,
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


class Pages(NamedTuple):
    """The pages of a tile's sequence, from one on."""

    head: Pointer
    blocks: Pointer
    length: int  # in positions
    skipped: int  # the positions before the tile's window


@inline
def _pages(op: Attend, tile: int, head: int, start: int) -> Pages:
    fields = op.tiles + 4 * tile
    blocks, length = op.blocks + fields[TABLE] + start // BLOCK, fields[POSITION] + fields[TOKENS] - start
    return Pages(op.pages + head * op.head_stride, blocks, length, _before_window(op, fields[POSITION] + 1))


@inline
def _before_window(op: Attend, length: int) -> int:
    return max(0, length - op.window) if op.window else 0


def attend(arguments: Pointer, task: Task) -> None:
    """Siblings, neighbouring tiles that share a prefix, are all done by the task of the first."""
    op = arguments[0]
    first, stop, head = task.first, task.stop, task.column
    if _joins_previous(op, first):
        return
    shared, rows = _shared_length(op, first, first), op.tiles[4 * first + TOKENS] * op.group
    while stop < task.rows and _joins_previous(op, stop):
        shared, rows = min(shared, _shared_length(op, first, stop)), rows + op.tiles[4 * stop + TOKENS] * op.group
        stop += 1
    space = _workspace(op, task.scratch, rows)
    _begin(op, space, first, stop, head)

    # The first turn takes every row over the shared spans. Each later one takes a tile's rows over the rest.
    start, low, high = 0, 0, rows
    for turn in range(first - 1, stop):
        pages, following = _pages(op, max(turn, first), head, start), _pages(op, task.next_first, task.next_column, 0)
        if turn + 1 < stop:
            following = _pages(op, turn + 1, head, shared)
        if turn >= first:
            high = low + op.tiles[4 * turn + TOKENS] * op.group
        passes = (high - low + ROWS - 1) // ROWS
        for offset in range(pages.skipped // SPAN * SPAN, pages.length if turn >= first else shared, SPAN):
            _find_pages(op, space, pages, following, offset // BLOCK)
            upper = low
            for index in range(passes):
                lower, upper = upper, low + (high - low) * (index + 1) // passes
                _attend_span(op, space, lower, upper, start + offset, index == 0)
        start, low = shared, high if turn >= first else 0
    _finish(op, space, first, stop, head)


@inline
def _joins_previous(op: Attend, tile: int) -> bool:
    if tile % SIBLINGS == 0:
        return False
    this, previous = op.tiles + 4 * tile, op.tiles + 4 * (tile - 1)
    small = max(this[TOKENS], previous[TOKENS]) * op.group <= SIBLING_ROWS
    return small and op.blocks[this[TABLE]] == op.blocks[previous[TABLE]]


@inline
def _shared_length(op: Attend, one: int, other: int) -> int:
    """The positions, in whole spans, that precede both tiles and lie in the same blocks."""
    left, right, page = op.tiles + 4 * one, op.tiles + 4 * other, 0
    limit = 0 if op.window else min(left[POSITION], right[POSITION]) // BLOCK
    while page < limit and op.blocks[left[TABLE] + page] == op.blocks[right[TABLE] + page]:
        page += 1
    return page // SPAN_PAGES * SPAN


@inline
def _corner(op: Attend, tile: Pointer, token: int, head: int) -> int:
    """Where a token's first query for a KV head is, and its result."""
    return ((tile[ROW] + token) * op.kv_heads + head) * op.group * op.dim


@inline
def _begin(op: Attend, space: Workspace, first: int, stop: int, head: int) -> None:
    row = 0
    for index in range(first, stop):
        tile = op.tiles + 4 * index
        for token in range(tile[TOKENS]):
            for member in range(op.group):
                query = op.queries + _corner(op, tile, token, head) + member * op.dim
                for i in range(0, op.dim, LANES):
                    copy(space.queries + i * space.rows + row * LANES, query + i, LANES)
                    store(space.sums + row * op.dim + i, 0.0)
                store(space.totals + row * LANES, 0.0)
                space.peaks[row], space.lengths[row] = NO_PEAK, tile[POSITION] + token + 1
                row += 1


@inline
def _finish(op: Attend, space: Workspace, first: int, stop: int, head: int) -> None:
    row = 0
    for index in range(first, stop):
        tile = op.tiles + 4 * index
        for token in range(tile[TOKENS]):
            for member in range(op.group):
                out = op.out + _corner(op, tile, token, head) + member * op.dim
                share = 1 / lane_sum(load(space.totals + row * LANES))
                for i in range(0, op.dim, LANES):
                    store(out + i, load(space.sums + row * op.dim + i) * share)
                row += 1


@inline
def _find_pages(op: Attend, space: Workspace, pages: Pages, following: Pages, first: int) -> None:
    """After the last page come the `following` ones: worth prefetching, and masked where they are multiplied."""
    count, size = (pages.length + BLOCK - 1) // BLOCK - first, BLOCK * op.dim
    for i in range(2 * SPAN_PAGES):
        if i < count:
            page = pages.head + pages.blocks[first + i] * 2 * size
        else:
            page = following.head + following.blocks[min(i - count, (following.length - 1) // BLOCK)] * 2 * size
        space.keys[i], space.values[i] = page, page + size
    if count <= SPAN_PAGES and pages.length % BLOCK:
        _clear_unwritten(space.last_values, space.values[count - 1], pages.length % BLOCK, op.dim)
        space.values[count - 1] = space.last_values
    # Pages before the window may hold NaN too. Any written page can stand in for them.
    for i in range(pages.skipped // BLOCK - first):
        space.values[i] = space.values[pages.skipped // BLOCK - first]


@inline
def _clear_unwritten(out: Pointer, values: Pointer, written: int, dim: int) -> None:
    """Copies a page with zeros in its unwritten slots, because even a weight of zero would let a NaN through."""
    pair = pair_of(values)
    for i in range(0, BLOCK * dim, LANES):
        slots = (lanes() & (pair - 1)) + i // (LANES * pair) * pair % BLOCK
        store(out + i, where(slots < written, load(values + i), 0.0))


@inline
def _attend_span(op: Attend, space: Workspace, low: int, high: int, start: int, fetch: bool) -> None:
    """Rows ascend in length, except over shared spans, which every row sees whole."""
    pages, dim = min(SPAN_PAGES, (space.lengths[high - 1] - start + BLOCK - 1) // BLOCK), op.dim
    if pages <= 0:
        return
    # Each product prefetches for the next. Later passes over a span aim that at pages which they have anyway.
    for page in range(0, pages, VECTORS):
        keys, queries = space.keys + page, space.queries + low * LANES
        ahead = space.values + page if fetch else keys
        multiply_keys(space.scores + page * BLOCK, queries, space.rows * LANES, dim, high - low, keys, ahead)
    for row in range(low, high):
        _mask_and_raise_peak(op, space, row, space.scores + (row - low) * SPAN, space.lengths[row] - start)
    for row in range(low, high):
        _weigh(op, space, row, space.scores + (row - low) * SPAN, space.weights + (row - low) * SPAN)
    sums, ahead = space.sums + low * dim, space.keys + SPAN_PAGES if fetch else space.values
    multiply_values(sums, space.weights, dim, high - low, space.values, pages, ahead)


@inline
def _mask_and_raise_peak(op: Attend, space: Workspace, row: int, scores: Pointer, visible: int) -> None:
    """A position that the row cannot see will weigh exactly zero, and so change no sum."""
    hidden = _before_window(op, visible)
    if hidden or visible < SPAN:
        for i in range(0, SPAN, LANES):
            seen = (lanes() >= hidden - i) & (lanes() < visible - i)
            store(scores + i, where(seen, load(scores + i), -math.inf))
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

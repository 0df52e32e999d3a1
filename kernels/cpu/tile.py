"""The register tile behind every matrix product: up to `ROWS` rows times `COLUMNS` columns, summed in registers.

A sum takes its terms one step at a time, in order, in a lane of its own. So the tile's shape never changes a bit.
A step is one term, or a pair of them where the processor multiplies bf16 pairs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numba import types
from numba.core import cgutils

from . import target
from .language import (
    BF16,
    F32,
    I8,
    I32,
    I64,
    LANES,
    Address,
    Builder,
    Value,
    broadcast,
    call,
    pick,
    primitive,
    vector_of,
)
from .vectors import BFLOAT, LINE, as_floats, fma, lanes, load, prefetch, store

ROWS, VECTORS = 6, 4
COLUMNS = VECTORS * LANES
BLOCK = LANES  # tokens in a page, so that a page of keys is one vector wide
SQUARE = BLOCK * LANES  # a page is a run of squares, each [LANES / pair, LANES, pair]: terms by columns
SPAN = 8 * BLOCK  # positions in a row of attention scores

# A walk emits the loops over a tile's steps. Given the first vector and how many, it yields from the innermost loop
# the address of the first row's term, and of each vector of the right operand.
Steps = Iterator[tuple[Address, list[Address]]]
Walk = Callable[[Value, int], Steps]


def terms_per_step(element: Any) -> int:
    return 2 if element == BF16 and target.NATIVE_BF16 else 1


@primitive(types.int64)
def pair_of(_: Builder, stored: Address) -> Value:
    return I64(terms_per_step(stored.element))


def vectors_per_pass(rows: int) -> int:
    """As many as leave registers for one operand whole and a piece of the other."""
    for vectors in VECTORS, VECTORS // 2:
        width = vectors * LANES // target.REGISTER_LANES
        if rows * width + min(rows, width) + 1 <= target.REGISTERS:
            return vectors
    return 1


def emit_passes(b: Builder, rows: Value, emit_pass: Callable[[int, Value, int], None], vectors: int = VECTORS) -> None:
    """Code for each number of rows, from `emit_pass(rows, first vector, how many)`."""
    done = b.append_basic_block()
    switch = b.switch(rows, done)
    for count in range(1, ROWS + 1):
        case = b.append_basic_block()
        switch.add_case(I64(count), case)
        b.position_at_end(case)
        width = min(vectors, vectors_per_pass(count))
        with cgutils.for_range(b, I64(vectors // width)) as passes:
            emit_pass(count, b.mul(passes.index, I64(width)), width)
        b.branch(done)
    b.position_at_end(done)


@dataclass(frozen=True)
class Product:
    """sums[rows, vectors * LANES] = left[rows, :] @ right, on top of what `sums` holds if `resume`."""

    b: Builder
    sums: Address
    sums_stride: Value
    left_stride: Value
    stored: Any  # the right operand's element
    walk: Walk
    resume: Value

    def emit(self, rows: Value, vectors: int = VECTORS) -> None:
        emit_passes(self.b, rows, self._emit_pass, vectors)

    def _emit_pass(self, rows: int, first: Value, width: int) -> None:
        b, pair = self.b, terms_per_step(self.stored)
        corner = self.sums + b.mul(first, I64(LANES))
        homes = [corner + b.mul(self.sums_stride, I64(r)) + v * LANES for r in range(rows) for v in range(width)]
        totals = [cgutils.alloca_once_value(b, vector_of(F32)(None)) for _ in homes]
        # Two narrow registers get their bf16 columns cheapest as the low and the high halves of the same words.
        halved = self.stored == BF16 and target.REGISTER_LANES < LANES
        columns = [*range(0, LANES, 2), *range(1, LANES, 2)] if halved else [*range(LANES)]
        widen = _load_halved if halved else load
        with b.if_then(self.resume):
            for total, home in zip(totals, homes, strict=True):
                b.store(pick(b, load(b, home), columns), total)
        for left, addresses in self.walk(first, width):
            rights = [address.read(vector_of(I32)) if pair == 2 else widen(b, address) for address in addresses]
            for r in range(rows):
                term = broadcast(b, (left + b.mul(self.left_stride, I64(r))).read(I32 if pair == 2 else F32))
                for total, right in zip(totals[r * width :], rights, strict=False):
                    b.store((_dot_pairs if pair == 2 else fma)(b, term, right, b.load(total)), total)
        for total, home in zip(totals, homes, strict=True):
            store(b, home, pick(b, b.load(total), map(columns.index, range(LANES))))


def _load_halved(b: Builder, source: Address) -> Value:
    kind = vector_of(I32, LANES // 2)
    words = source.read(kind)
    return as_floats(b, b.shuffle_vector(b.shl(words, kind(16)), b.and_(words, kind(-1 << 16)), lanes(b)))


def _dot_pairs(b: Builder, left: Value, right: Value, total: Value) -> Value:
    halves = (b.bitcast(pairs, vector_of(BFLOAT, 2 * LANES)) for pairs in (left, right))
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *halves)


@primitive(types.void)
def multiply_panel(
    b: Builder,
    sums: Address,
    left: Address,
    stride: Value,
    rows: Value,
    panel: Address,
    steps: Value,
    resume: Value,
    ahead: Address,
    share: Value,
) -> None:
    """Multiplies by a [steps, COLUMNS, pair] panel, and prefetches `share` elements from `ahead` evenly meanwhile."""
    pair, size = terms_per_step(panel.element), panel.element.bitwidth // 8

    def walk(first: Value, width: int) -> Steps:
        lines = -(-width * LANES * pair * size // LINE)
        pace = b.udiv(b.mul(share, I64(size * width << 8)), b.mul(steps, I64(VECTORS)))  # in 256ths of a byte a step
        start = Address(b, (ahead + b.udiv(b.mul(share, first), I64(VECTORS))).to(I8), types.uint8)
        with cgutils.for_range(b, steps) as loop:
            for line in range(lines):
                prefetch(b, start + b.lshr(b.mul(loop.index, pace), I64(8)) + line * LINE)
            row = panel + b.mul(b.add(b.mul(loop.index, I64(VECTORS)), first), I64(LANES * pair))
            yield left + b.mul(loop.index, I64(pair)), [row + v * LANES * pair for v in range(width)]

    Product(b, sums, I64(COLUMNS), stride, panel.element, walk, resume).emit(rows)


@primitive(types.void)
def multiply_keys(
    b: Builder, scores: Address, queries: Address, stride: Value, dim: Value, rows: Value, keys: Address, ahead: Address
) -> None:
    """Multiplies by `VECTORS` pages of keys, and prefetches as many pages from the table `ahead`.

    `queries` is [dim / LANES, rows, LANES], with `stride` elements to each of the first.
    """

    def walk(first: Value, width: int) -> Steps:
        pages, later = ([(table + first + v).follow() for v in range(width)] for table in (keys, ahead))
        with cgutils.for_range(b, b.udiv(dim, I64(LANES))) as loop:
            left, square = queries + b.mul(loop.index, stride), b.mul(loop.index, I64(SQUARE))
            yield from _walk_squares(left, [page + square for page in pages], [page + square for page in later])

    Product(b, scores, I64(SPAN), I64(LANES), keys.element.dtype, walk, cgutils.false_bit).emit(rows)


@primitive(types.void)
def multiply_values(
    b: Builder, sums: Address, weights: Address, dim: Value, rows: Value, values: Address, pages: Value, ahead: Address
) -> None:
    """Adds the product with `pages` pages of values, and prefetches as many from the table `ahead`."""

    def emit_columns(start: Value, stop: Value, vectors: int) -> None:
        with cgutils.for_range_slice(b, start, stop, I64(vectors * LANES)) as (column, _):

            def walk(first: Value, width: int) -> Steps:
                corner = b.add(b.mul(column, I64(BLOCK)), b.mul(first, I64(SQUARE)))
                with cgutils.for_range(b, pages) as loop:
                    page, later = ((table + loop.index).follow() + corner for table in (values, ahead))
                    squares, fetch = ([start + v * SQUARE for v in range(width)] for start in (page, later))
                    yield from _walk_squares(weights + b.mul(loop.index, I64(BLOCK)), squares, fetch)

            Product(b, sums + column, dim, I64(SPAN), values.element.dtype, walk, cgutils.true_bit).emit(rows, vectors)

    whole = b.and_(dim, I64(-COLUMNS))
    emit_columns(I64(0), whole, VECTORS)
    emit_columns(whole, dim, 1)


def _walk_squares(left: Address, squares: list[Address], ahead: list[Address]) -> Steps:
    b, pair = left.b, terms_per_step(left.element)
    with cgutils.for_range(b, I64(LANES // pair)) as loop:
        term = b.mul(loop.index, I64(pair))
        offset = b.mul(term, I64(LANES))
        for square in ahead:
            prefetch(b, square + offset)
        yield left + term, [square + offset for square in squares]

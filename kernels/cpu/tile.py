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
from .language import BF16, F32, I8, I32, I64, LANES, Address, Builder, Value, broadcast, call, primitive, vector_of
from .vectors import BFLOAT, LINE, fma, load, prefetch, store

ROWS, VECTORS = 6, 4
COLUMNS = VECTORS * LANES
BLOCK = LANES  # tokens in a page, so that a page of keys is one vector wide

# Emits the loops over a tile's steps. Given the first vector and how many, it yields from the innermost loop the
# step's number and the address of each vector of the right operand.
Walk = Callable[[Value, int], Iterator[tuple[Value, list[Address]]]]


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


@dataclass(frozen=True)
class Product:
    """sums[rows, vectors * LANES] = left[rows, :] @ right, on top of what `sums` holds if `resume`."""

    b: Builder
    sums: Address
    sums_stride: Value
    left: Address
    left_stride: Value
    walk: Walk
    resume: Value

    def emit(self, rows: Value, vectors: int = VECTORS) -> None:
        b = self.b
        done = b.append_basic_block()
        switch = b.switch(rows, done)
        for count in range(1, ROWS + 1):
            case = b.append_basic_block()
            switch.add_case(I64(count), case)
            b.position_at_end(case)
            width = min(vectors, vectors_per_pass(count))
            with cgutils.for_range(b, I64(vectors // width)) as passes:
                self._emit_pass(count, b.mul(passes.index, I64(width)), width)
            b.branch(done)
        b.position_at_end(done)

    def _emit_pass(self, rows: int, first: Value, width: int) -> None:
        b, pair = self.b, terms_per_step(self.left.element)
        corner = self.sums + b.mul(first, I64(LANES))
        homes = [corner + b.mul(self.sums_stride, I64(r)) + v * LANES for r in range(rows) for v in range(width)]
        totals = [cgutils.alloca_once_value(b, vector_of(F32)(None)) for _ in homes]
        lefts = [self.left + b.mul(self.left_stride, I64(r)) for r in range(rows)]
        with b.if_then(self.resume):
            for total, home in zip(totals, homes, strict=True):
                b.store(load(b, home), total)
        for step, addresses in self.walk(first, width):
            rights = [address.read(vector_of(I32)) if pair == 2 else load(b, address) for address in addresses]
            for r, left in enumerate(lefts):
                term = broadcast(b, (left + b.mul(step, I64(pair))).read(I32 if pair == 2 else F32))
                for total, right in zip(totals[r * width :], rights, strict=False):
                    b.store((_dot_pairs if pair == 2 else fma)(b, term, right, b.load(total)), total)
        for total, home in zip(totals, homes, strict=True):
            store(b, home, b.load(total))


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

    def walk(first: Value, width: int) -> Iterator[tuple[Value, list[Address]]]:
        lines = -(-width * LANES * pair * size // LINE)
        pace = b.udiv(b.mul(share, I64(size * width << 8)), b.mul(steps, I64(VECTORS)))  # in 256ths of a byte a step
        start = Address(b, (ahead + b.udiv(b.mul(share, first), I64(VECTORS))).to(I8), types.uint8)
        with cgutils.for_range(b, steps) as loop:
            for line in range(lines):
                prefetch(b, start + b.lshr(b.mul(loop.index, pace), I64(8)) + line * LINE)
            row = panel + b.mul(b.add(b.mul(loop.index, I64(VECTORS)), first), I64(LANES * pair))
            yield loop.index, [row + v * LANES * pair for v in range(width)]

    Product(b, sums, I64(COLUMNS), left, stride, walk, resume).emit(rows)


@primitive(types.void)
def multiply_keys(
    b: Builder, scores: Address, stride: Value, queries: Address, dim: Value, rows: Value, keys: Address, ahead: Address
) -> None:
    """Multiplies by `VECTORS` pages of [dim / pair, BLOCK, pair], and prefetches as many from the table `ahead`."""
    pair = terms_per_step(queries.element)

    def walk(first: Value, width: int) -> Iterator[tuple[Value, list[Address]]]:
        pages, later = ([(table + first + v).follow() for v in range(width)] for table in (keys, ahead))
        with cgutils.for_range(b, b.udiv(dim, I64(pair))) as loop:
            offset = b.mul(loop.index, I64(BLOCK * pair))
            for page in later:
                prefetch(b, page + offset)
            yield loop.index, [page + offset for page in pages]

    Product(b, scores, stride, queries, dim, walk, cgutils.false_bit).emit(rows)


@primitive(types.void)
def multiply_values(
    b: Builder,
    sums: Address,
    dim: Value,
    weights: Address,
    stride: Value,
    rows: Value,
    values: Address,
    pages: Value,
    ahead: Address,
) -> None:
    """Adds the product with `pages` pages of [BLOCK / pair, dim, pair], and prefetches as many from `ahead`."""
    pair = terms_per_step(weights.element)

    def emit_columns(start: Value, stop: Value, vectors: int) -> None:
        with cgutils.for_range_slice(b, start, stop, I64(vectors * LANES)) as (column, _):

            def walk(first: Value, width: int) -> Iterator[tuple[Value, list[Address]]]:
                corner = b.add(column, b.mul(first, I64(LANES)))
                with cgutils.for_range(b, pages) as outer:
                    page, later = (values + outer.index).follow(), (ahead + outer.index).follow()
                    with cgutils.for_range(b, I64(BLOCK // pair)) as inner:
                        offset = b.mul(b.add(b.mul(inner.index, dim), corner), I64(pair))
                        for v in range(width):
                            prefetch(b, later + offset + v * LANES * pair)
                        step = b.add(b.mul(outer.index, I64(BLOCK // pair)), inner.index)
                        yield step, [page + offset + v * LANES * pair for v in range(width)]

            Product(b, sums + column, dim, weights, stride, walk, cgutils.true_bit).emit(rows, vectors)

    whole = b.and_(dim, I64(-COLUMNS))
    emit_columns(I64(0), whole, VECTORS)
    emit_columns(whole, dim, 1)

"""The register tile for quantised products: exact integer sums within a group of inputs, float32 from group to group.

A step is four terms, a byte each in a 32-bit lane. Weights of fewer than 8 bits lie end to end: byte k of successive
words is one stream of bits, holding term k of successive steps.
"""

import math
from dataclasses import dataclass

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..interface import WEIGHT_BITS, Scheme
from . import target
from .language import (
    F32,
    I8,
    I16,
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
from .tile import COLUMNS, VECTORS, emit_passes
from .vectors import LINE, fma, lanes, load, prefetch, store, to_floats

SCHEMES: tuple[Scheme, ...] = ("int8", "int6")
GROUP = 64  # inputs that share an activation scale
STEPS = GROUP // 4
# A group of activations, in words: the codes, their scale, and what cancels the bias of the unsigned weights.
SCALE, OFFSET, RECORD = (STEPS * (1 if target.VNNI else 2) + field for field in range(3))
# Weights of more bits than this would saturate the processor's products of bytes. Their activations are kept in 16
# bits, and a step takes two words: its even terms, then its odd ones.
BYTE_BITS = 8 if target.VNNI else 7 if target.has("avx2") else 0
HALVES = vector_of(I16, 2 * LANES)


@dataclass(frozen=True)
class IntegerProduct:
    """sums[rows, COLUMNS] += left[rows, groups] @ panel, prefetching `share` words from `ahead` evenly meanwhile."""

    b: Builder
    bits: int
    sums: Address
    left: Address
    stride: Value
    panel: Address
    groups: Value
    ahead: Address
    share: Value

    def emit_pass(self, rows: int, first: Value, width: int) -> None:
        b, corner = self.b, self.b.mul(first, I64(LANES))
        steps, words = 8 // math.gcd(self.bits, 8), self.bits // math.gcd(self.bits, 8)  # until the bits line up again
        parts, dot = (1, _dot_bytes) if self.bits <= BYTE_BITS else (2, _dot_halves)
        totals = [[cgutils.alloca_once(b, vector_of(I32)) for _ in range(width)] for _ in range(rows)]
        runs = b.mul(self.groups, I64(STEPS // steps))
        pace = b.udiv(b.mul(self.share, I64(4 * width << 8)), b.mul(runs, I64(VECTORS)))  # in 256ths of a byte a run
        ahead = Address(b, (self.ahead + b.udiv(b.mul(self.share, first), I64(VECTORS))).to(I8), types.uint8)
        with cgutils.for_range(b, self.groups) as group:
            records = [self.left + b.mul(self.stride, I64(r)) + b.mul(group.index, I64(RECORD)) for r in range(rows)]
            for record, row in zip(records, totals, strict=True):
                for total in row:
                    b.store(broadcast(b, (record + OFFSET).read(I32)), total)
            for part in range(parts):  # a loop each, or LLVM would interleave them and run out of registers
                with cgutils.for_range(b, I64(STEPS // steps)) as loop:
                    run = b.add(b.mul(group.index, I64(STEPS // steps)), loop.index)
                    for line in range(0 if part else words * width):
                        prefetch(b, ahead + b.lshr(b.mul(run, pace), I64(8)) + line * LINE)
                    weights = self.panel + b.mul(run, I64(words * COLUMNS)) + corner
                    for step in range(steps):
                        rights = [self._unpack(weights + v * LANES, step) for v in range(width)]
                        if parts == 2:
                            rights = [_widen(b, right, part) for right in rights]
                        word = b.add(b.mul(loop.index, I64(steps * parts)), I64(step * parts + part))
                        for record, row in zip(records, totals, strict=True):
                            terms = broadcast(b, (record + word).read(I32))
                            for total, right in zip(row, rights, strict=True):
                                b.store(dot(b, right, terms, b.load(total)), total)
            for r, (record, row) in enumerate(zip(records, totals, strict=True)):
                scale = (record + SCALE).read(F32)
                for v, total in enumerate(row):
                    home = self.sums + corner + (r * COLUMNS + v * LANES)
                    store(b, home, fma(b, to_floats(b, b.load(total)), scale, load(b, home)))
            # Or LLVM would keep the sums in registers for the next group, where there is no room for them.
            b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def _unpack(self, words: Address, step: int) -> Value:
        b, (word, shift) = self.b, divmod(step * self.bits, 8)
        here, whole = min(self.bits, 8 - shift), (1 << self.bits) - 1

        def keep(value: Value, mask: int) -> Value:
            return b.and_(value, broadcast(b, I32(mask * 0x01010101)))

        low = keep(b.lshr((words + word * COLUMNS).read(vector_of(I32)), broadcast(b, I32(shift))), (1 << here) - 1)
        if here == self.bits:
            return low
        high = b.shl((words + (word + 1) * COLUMNS).read(vector_of(I32)), broadcast(b, I32(here)))
        return b.or_(low, keep(high, whole >> here << here))


def _widen(b: Builder, codes: Value, odd: int) -> Value:
    halves = b.bitcast(codes, HALVES)
    return b.lshr(halves, HALVES(8)) if odd else b.and_(halves, HALVES(0xFF))


def _dot_bytes(b: Builder, unsigned: Value, signed: Value, total: Value) -> Value:
    """Adds to each lane the products of its four pairs of bytes."""
    if target.VNNI:
        return call(b, "llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)
    sums, size = [], 2 * LANES  # AVX2 takes half a vector at a time
    for start in 0, size:
        sides = (pick(b, b.bitcast(s, vector_of(I8, 2 * size)), range(start, start + size)) for s in (unsigned, signed))
        pairs = call(b, "llvm.x86.avx2.pmadd.ub.sw", vector_of(I16), *sides)
        sums.append(call(b, "llvm.x86.avx2.pmadd.wd", vector_of(I32, LANES // 2), pairs, vector_of(I16)(1)))
    return b.add(total, b.shuffle_vector(*sums, lanes(b)))


def _dot_halves(b: Builder, left: Value, right: Value, total: Value) -> Value:
    """Spelled so that LLVM finds the 16-bit multiply-add that every x86 has."""
    products = b.mul(*(b.sext(b.bitcast(side, HALVES), vector_of(I32, 2 * LANES)) for side in (left, right)))
    return b.add(total, b.add(*(pick(b, products, range(odd, 2 * LANES, 2)) for odd in (0, 1))))


@primitive(types.void)
def store_terms(b: Builder, record: Address, index: Value, codes: Value, bits: Value) -> None:
    """Makes the low bits of `codes` a group's vector number `index`, for weights of so many `bits`."""
    with b.if_else(b.icmp_signed("<=", bits, I64(BYTE_BITS))) as (narrow, wide):
        with narrow:
            (record + b.mul(index, I64(LANES // 4))).write(b.trunc(codes, vector_of(I8)))
        with wide:
            paired = pick(b, codes, (step + term for step in range(0, LANES, 4) for term in (0, 2, 1, 3)))
            (record + b.mul(index, I64(LANES // 2))).write(b.trunc(paired, vector_of(I16)))


@primitive(types.void)
def multiply_codes(
    b: Builder,
    sums: Address,
    left: Address,
    stride: Value,
    rows: Value,
    panel: Address,
    groups: Value,
    bits: Value,
    ahead: Address,
    share: Value,
) -> None:
    for known in (WEIGHT_BITS[scheme] for scheme in SCHEMES):
        with b.if_then(b.icmp_signed("==", bits, I64(known))):
            emit_passes(b, rows, IntegerProduct(b, known, sums, left, stride, panel, groups, ahead, share).emit_pass)

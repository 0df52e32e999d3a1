"""What kernels do with vectors, beyond Python's operators. Wherever a vector is expected, a scalar is broadcast."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from . import target
from .language import (
    BF16,
    BITS,
    F32,
    FLOATS,
    FP16,
    I1,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Address,
    Builder,
    Value,
    Vector,
    broadcast,
    call,
    inline,
    pick,
    primitive,
    vector_of,
)

LN2, LOG2E = math.log(2), 1 / math.log(2)
LINE = 64  # bytes


class BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = BFloatType()


@primitive(FLOATS)
def load(b: Builder, source: Address) -> Value:
    if source.element == BF16:
        return as_floats(b, b.shl(b.zext(source.read(vector_of(I16)), vector_of(I32)), broadcast(b, I32(16))))
    if source.element == FP16:
        return b.fpext(source.read(vector_of(ir.HalfType())), vector_of(F32))
    return source.read(vector_of(F32))


@primitive(FLOATS)
def load_first(b: Builder, source: Address, count: Value, filler: Value) -> Value:
    """Reads no more than `count` floats; the other lanes hold `filler`."""
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            plain, plain_block = load(b, source), b.block
        with part:
            wanted = b.icmp_signed("<", lanes(b), broadcast(b, count))
            arguments = source.to(vector_of(F32)), I32(4), wanted, broadcast(b, filler)
            masked, masked_block = call(b, "llvm.masked.load.v16f32.p0", vector_of(F32), *arguments), b.block
    result = b.phi(vector_of(F32))
    result.add_incoming(plain, plain_block)
    result.add_incoming(masked, masked_block)
    return result


@primitive(types.void)
def store(b: Builder, destination: Address, value: Value) -> None:
    """Rounds to the nearest value of the destination's type, and to the even one on a tie."""
    value = broadcast(b, value)
    if destination.element == BF16 and target.NATIVE_BF16:
        value = call(b, "llvm.x86.avx512bf16.cvtneps2bf16.512", vector_of(BFLOAT), value)
    elif destination.element == BF16:
        bits, sixteen = as_bits(b, value), broadcast(b, I32(16))
        half = b.add(b.and_(b.lshr(bits, sixteen), broadcast(b, I32(1))), broadcast(b, I32(0x7FFF)))
        value = b.trunc(b.lshr(b.add(bits, half), sixteen), vector_of(I16))
    elif destination.element == FP16:
        value = b.fptrunc(value, vector_of(ir.HalfType()))
    destination.write(value)


@primitive(types.void)
def copy(b: Builder, destination: Address, source: Address, count: Value) -> None:
    size = b.mul(count, I64(source.element.bitwidth // 8))
    call(b, "llvm.memcpy.p0.p0.i64", ir.VoidType(), destination.to(I8), source.to(I8), size, I1(0))


@primitive(types.void)
def prefetch(b: Builder, source: Address) -> None:
    """Starts to bring a line into the cache. Any address is safe."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), source.to(I8), I32(0), I32(3), I32(1))


@primitive(FLOATS)
def splat(b: Builder, value: Value) -> Value:
    return broadcast(b, value)


@primitive(BITS)
def lanes(_: Builder) -> Value:
    return vector_of(I32)(list(range(LANES)))


@primitive(types.float32)
def first_lane(b: Builder, vector: Value) -> Value:
    return b.extract_element(vector, I32(0))


@primitive(BITS)
def as_bits(b: Builder, vector: Value) -> Value:
    return b.bitcast(vector, vector_of(I32))


@primitive(FLOATS)
def as_floats(b: Builder, bits: Value) -> Value:
    return b.bitcast(broadcast(b, bits), vector_of(F32))


@primitive(FLOATS)
def to_floats(b: Builder, integers: Value) -> Value:
    return b.sitofp(integers, vector_of(F32))


@primitive(FLOATS)
def fma(b: Builder, left: Value, right: Value, addend: Value) -> Value:
    left, right, addend = (broadcast(b, value) for value in (left, right, addend))
    if target.FUSED_MULTIPLY_ADD:
        return call(b, "llvm.fma.v16f32", left.type, left, right, addend)
    return b.fadd(b.fmul(left, right), addend)


@primitive(FLOATS)
def where(b: Builder, mask: Value, chosen: Value, otherwise: Value) -> Value:
    return b.select(mask, broadcast(b, chosen), broadcast(b, otherwise))


@primitive(FLOATS)
def maximum(b: Builder, left: Value, right: Value) -> Value:
    """`right` where either is NaN."""
    left, right = broadcast(b, left), broadcast(b, right)
    return b.select(b.fcmp_ordered(">", left, right), left, right)


@primitive(types.boolean)
def any_lane(b: Builder, mask: Value) -> Value:
    return call(b, "llvm.vector.reduce.or.v16i1", I1, mask)


@primitive(types.int64)
def first_true(b: Builder, mask: Value) -> Value:
    return b.zext(b.cttz(b.bitcast(mask, I16), I1(0)), I64)


def _fold(b: Builder, vector: Value, combine: Any) -> Value:
    for distance in 8, 4, 2, 1:
        vector = combine(vector, pick(b, vector, (lane ^ distance for lane in range(LANES))))
    return first_lane(b, vector)


@primitive(types.float32)
def lane_sum(b: Builder, vector: Value) -> Value:
    return _fold(b, vector, b.fadd)


@primitive(types.float32)
def lane_max(b: Builder, vector: Value) -> Value:
    return _fold(b, vector, lambda left, right: maximum(b, left, right))


def _polynomial(b: Builder, x: Value, coefficients: list[float]) -> Value:
    result = F32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(b, result, x, F32(coefficient))
    return result


@primitive(FLOATS)
def exp2(b: Builder, x: Value) -> Value:
    """2**x for x up to 127; exactly 0 from -127 down."""
    # Adding this leaves the nearest integer in the low bits, with the exponent's bias already on it.
    shifter = broadcast(b, F32(1.5 * 2**23 + 127))
    x = maximum(b, F32(-127), x)
    shifted = b.fadd(x, shifter)
    power = _polynomial(b, b.fsub(x, b.fsub(shifted, shifter)), [LN2**n / math.factorial(n) for n in range(8)])
    return b.fmul(power, as_floats(b, b.shl(as_bits(b, shifted), broadcast(b, I32(23)))))


@primitive(FLOATS)
def exp2_for(b: Builder, operand: Address, x: Value) -> Value:
    """`exp2`, only as exact as `operand` can show: a cubic is within 1e-4, where bf16 rounds by up to 4e-3."""
    if operand.element != BF16:
        return exp2(b, x)
    # Operands are bf16 only on AVX-512, which can split off a fraction and scale by a power of two.
    round_down, every_lane = I32(9), (x, I16(-1), I32(4))
    fraction = call(b, "llvm.x86.avx512.mask.reduce.ps.512", x.type, x, round_down, *every_lane)
    power = _polynomial(b, fraction, [1, 0.695117, 0.227642, 0.077069])
    return call(b, "llvm.x86.avx512.mask.scalef.ps.512", x.type, power, x, *every_lane)


@inline
def log(x: Vector) -> Vector:
    """The natural logarithm of a positive, normal number."""
    # x = mantissa * 2**exponent, with the mantissa between sqrt(1/2) and sqrt(2).
    biased = (as_bits(x) + (0x3F800000 - 0x3F3504F3)) >> 23
    mantissa = as_floats(as_bits(x) - ((biased - 127) << 23))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = fma(fma(fma(fma(2 / 9, square, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(to_floats(biased - 127), LN2, series * ratio)

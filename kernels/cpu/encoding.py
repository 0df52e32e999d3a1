"""Turns weights into integers with a scale for each row, and activations into int8 with one for each group of inputs.

Each group is first turned by a Hadamard matrix, in weights and activations alike. That leaves their product as it is,
and spreads an outlier over its group, where it would otherwise take the precision of all its neighbours. Every
operation is exactly rounded and in a fixed order, so all processors make the same codes.
"""

from typing import NamedTuple

from numba import types

from .integer_tile import GROUP, OFFSET, RECORD, SCALE, STEPS, store_terms
from .language import (
    F32,
    FLOATS,
    I8,
    LANES,
    Address,
    Builder,
    Floats,
    Ints,
    Operands,
    Pointer,
    Value,
    Vector,
    inline,
    pick,
    pointer_like,
    primitive,
    vector_of,
)
from .task import Task
from .vectors import as_bits, as_floats, fma, lane_max, lane_sum, load, maximum, splat, store

SHIFTER = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the low bits
TINY = 1e-30  # stands for the size of a row or group of zeros
EACH_BYTE = 0x01010101


@inline
def _groups(inputs: int) -> int:
    return (inputs + GROUP - 1) // GROUP


class EncodeWeights(NamedTuple):
    weight: Floats
    codes: Ints  # [rows, words], zeroed
    scales: Floats
    inputs: int
    bits: int


def encode_weights(arguments: Pointer, task: Task) -> None:
    """A code stands for (code - top / 2) steps."""
    op = arguments[0]
    groups, top, turned = _groups(op.inputs), (1 << op.bits) - 1, task.scratch
    steps = pointer_like(turned + groups * GROUP, op.codes)
    for row in range(task.first, task.stop):
        largest = splat(TINY)
        for start in range(0, op.inputs, GROUP):
            a, b, c, d = _turn_group(op.weight + row * op.inputs + start, op.inputs - start)
            largest = maximum(largest, _largest(a, b, c, d))
            for index, vector in enumerate((a, b, c, d)):
                store(turned + start + index * LANES, vector)
        step = lane_max(largest) * (2 / top)
        op.scales[row] = step / GROUP  # each of the two turns makes vectors longer by the square root of that
        for i in range(0, groups * GROUP, LANES):
            _store_low_bytes(steps + i // 4, as_bits(load(turned + i) * (1 / step) + top / 2 + SHIFTER))
        _join_bits(op.codes + row * groups * STEPS * op.bits // 8, steps, groups * STEPS, op.bits)


@inline
def _join_bits(words: Pointer, steps: Pointer, count: int, bits: int) -> None:
    for index in range(count):
        word, shift = index * bits >> 3, index * bits & 7
        fitting = steps[index] & (0xFF >> shift) * EACH_BYTE
        words[word] |= fitting << shift
        if shift + bits > 8:
            words[word + 1] = (steps[index] ^ fitting) >> 8 - shift


class EncodeRows(NamedTuple):
    x: Operands
    out: Ints  # [rows, groups, RECORD]
    inputs: int
    bits: int  # of the weights


def encode_rows(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    record = op.out + task.first * _groups(op.inputs) * RECORD
    for row in range(task.first, task.stop):
        for start in range(0, op.inputs, GROUP):
            a, b, c, d = _turn_group(op.x + row * op.inputs + start, op.inputs - start)
            scale = max(lane_max(_largest(a, b, c, d)), TINY) * (1 / 127)
            factor = splat(1 / scale)
            codes = splat(0.0)
            for index, vector in enumerate((a, b, c, d)):
                shifted = vector * factor + SHIFTER
                store_terms(record, index, as_bits(shifted), op.bits)
                codes = codes + (shifted - SHIFTER)
            pointer_like(record, task.scratch)[SCALE] = scale
            record[OFFSET] = -int(lane_sum(codes)) * ((1 << op.bits) - 1) >> 1
            record = record + RECORD


@inline
def _turn_group(x: Pointer, width: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Values past `width` count as zeros."""
    a, b, c, d = _turn(x, 0, width), _turn(x, 1, width), _turn(x, 2, width), _turn(x, 3, width)
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@inline
def _turn(x: Pointer, vector: int, width: int) -> Vector:
    return _hadamard(load(x + vector * LANES)) if vector * LANES < width else splat(0.0)


@primitive(FLOATS)
def _hadamard(b: Builder, vector: Value) -> Value:
    for distance in 1, 2, 4, 8:
        partners = pick(b, vector, (lane ^ distance for lane in range(LANES)))
        vector = fma(b, vector, vector_of(F32)([-1.0 if lane & distance else 1.0 for lane in range(LANES)]), partners)
    return vector


@inline
def _largest(a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    return maximum(maximum(_size(a), _size(b)), maximum(_size(c), _size(d)))


@inline
def _size(x: Vector) -> Vector:
    return as_floats(as_bits(x) & 0x7FFFFFFF)


@primitive(types.void)
def _store_low_bytes(b: Builder, destination: Address, words: Value) -> None:
    destination.write(b.trunc(words, vector_of(I8)))

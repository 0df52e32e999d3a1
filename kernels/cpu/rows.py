"""Operations on one row at a time."""

import math
from typing import NamedTuple

from ..interface import GELU_TERMS
from .language import LANES, Floats, Ints, Operands, Pointer, Vector, address_of, inline
from .task import Task
from .vectors import LOG2E, copy, exp2, fma, lane_sum, load, maximum, splat, store


class Norm(NamedTuple):
    hidden: Floats
    weight: Floats
    out: Operands
    residual: Floats  # if not null, the result is added to this instead
    width: int
    epsilon: float


def norm(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    for row in range(task.first, task.stop):
        hidden, start = op.hidden + row * op.width, row * op.width
        if address_of(op.residual):
            normalise(task.scratch, hidden, op.weight, op.width, op.epsilon)
            for i in range(0, op.width, LANES):
                store(op.residual + start + i, load(op.residual + start + i) + load(task.scratch + i))
        else:
            normalise(op.out + start, hidden, op.weight, op.width, op.epsilon)


@inline
def normalise(out: Pointer, x: Pointer, weight: Pointer, width: int, epsilon: float) -> None:
    scale = 1 / math.sqrt(mean_square(x, width) + epsilon)
    for i in range(0, width, LANES):
        store(out + i, load(x + i) * scale * load(weight + i))


@inline
def mean_square(x: Pointer, count: int) -> float:
    squares = splat(0.0)
    for i in range(0, count, LANES):
        squares = fma(load(x + i), load(x + i), squares)
    return lane_sum(squares) / count


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (exp2(maximum(-80.0, x) * -LOG2E) + 1.0)


class Gate(NamedTuple):
    floats: Floats  # what is gated: this, or if it is null,
    operands: Operands
    gates: Floats
    out: Operands
    width: int
    gelu: int


def gate(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    for i in range(task.first * op.width, task.stop * op.width, LANES):
        x, g = load(op.floats + i) if address_of(op.floats) else load(op.operands + i), load(op.gates + i)
        store(op.out + i, x * (g * sigmoid(g * fma(g * g, GELU_TERMS[1], GELU_TERMS[0])) if op.gelu else sigmoid(g)))


class Select(NamedTuple):
    x: Ints  # of any type, moved as 32-bit words
    rows: Ints
    out: Ints
    words: int


def select(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    for row in range(task.first, task.stop):
        copy(op.out + row * op.words, op.x + op.rows[row] * op.words, op.words)

"""Operations on one row at a time."""

import math
from typing import NamedTuple

from .language import LANES, Floats, Ints, Operands, Pointer, inline
from .task import Task
from .vectors import copy, fma, lane_sum, load, splat, store


class Norm(NamedTuple):
    hidden: Floats
    weight: Floats
    out: Operands
    width: int
    epsilon: float


def norm(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    for row in range(task.first, task.stop):
        normalise(op.out + row * op.width, op.hidden + row * op.width, op.weight, op.width, op.epsilon)


@inline
def normalise(out: Pointer, x: Pointer, weight: Pointer, width: int, epsilon: float) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        squares = fma(load(x + i), load(x + i), squares)
    scale = 1 / math.sqrt(lane_sum(squares) / width + epsilon)
    for i in range(0, width, LANES):
        store(out + i, load(x + i) * scale * load(weight + i))


class Select(NamedTuple):
    x: Ints  # of any type, moved as 32-bit words
    rows: Ints
    out: Ints
    words: int


def select(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    for row in range(task.first, task.stop):
        copy(op.out + row * op.words, op.x + op.rows[row] * op.words, op.words)

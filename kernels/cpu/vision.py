"""What images need beyond a language model's operations."""

import math
from typing import NamedTuple

from .language import LANES, Floats, Ints, Operands, Pointer
from .task import Task
from .vectors import copy, fma, lane_sum, load, splat, store


class LayerNorm(NamedTuple):
    hidden: Floats
    weight: Floats
    bias: Floats
    out: Operands
    width: int
    epsilon: float


def layer_norm(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    for row in range(task.first, task.stop):
        hidden, total, squares = op.hidden + row * op.width, splat(0.0), splat(0.0)
        for i in range(0, op.width, LANES):
            total = total + load(hidden + i)
        mean = lane_sum(total) / op.width
        for i in range(0, op.width, LANES):
            squares = fma(load(hidden + i) - mean, load(hidden + i) - mean, squares)
        scale = 1 / math.sqrt(lane_sum(squares) / op.width + op.epsilon)
        for i in range(0, op.width, LANES):
            store(
                op.out + row * op.width + i,
                fma((load(hidden + i) - mean) * scale, load(op.weight + i), load(op.bias + i)),
            )


class Overlay(NamedTuple):
    hidden: Floats
    embeddings: Floats
    chosen: Ints
    width: int


def overlay(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    for row in range(task.first, task.stop):
        if op.chosen[row]:
            copy(op.hidden + row * op.width, op.embeddings + row * op.width, op.width)

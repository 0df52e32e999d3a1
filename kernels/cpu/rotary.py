"""Rotary embedding with the cache write. A column is a KV head.

A block holds a page of keys, [dim / pair, BLOCK, pair], then one of values, [dim / LANES, BLOCK / pair, LANES, pair]:
each is the right operand of a register tile as it lies.
"""

from typing import NamedTuple

from .language import LANES, Floats, Ints, Operands, Pointer, Stored, address_of, inline, pointer_like
from .rows import normalise
from .task import Task
from .tile import BLOCK, pair_of
from .vectors import copy, load, load_first, prefetch, store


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
    turning: int  # how many of a head's dimensions rotate
    query_norm: Floats  # or null
    key_norm: Floats
    epsilon: float


def rotate(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    dim, pair, heads = op.dim, pair_of(op.pages), op.kv_heads * op.group
    pages = op.pages + task.column * op.head_stride
    turned, rounded = task.scratch, pointer_like(task.scratch + 2 * dim + LANES, pages)
    for row in range(task.first, task.stop):
        if row == task.first or op.slots[row] != op.slots[row - 1] + 1 or op.slots[row] % BLOCK == 0:
            for i in range(0, BLOCK * dim, LANES * pair):
                prefetch(pages + op.slots[row] // BLOCK * 2 * BLOCK * dim + i)
    for row in range(task.first, task.stop):
        qkv, angles = op.qkv + row * (heads + 2 * op.kv_heads) * dim, op.rotary + op.positions[row] * op.turning
        for head in range(task.column * op.group, (task.column + 1) * op.group):
            _turn(op, turned, qkv + head * dim, op.query_norm, angles)
            _convert(op.queries + (row * heads + head) * dim, turned, dim)

        keys, slot = pages + op.slots[row] // BLOCK * 2 * BLOCK * dim, op.slots[row] % BLOCK
        _turn(op, turned, qkv + (heads + task.column) * dim, op.key_norm, angles)
        _convert(rounded, turned, dim)
        for i in range(0, dim, pair):
            copy(keys + i * BLOCK + slot * pair, rounded + i, pair)

        values = keys + BLOCK * dim + slot // pair * pair * LANES + slot % pair
        _convert(rounded, qkv + (heads + op.kv_heads + task.column) * dim, dim)
        for i in range(0, dim, LANES):
            for lane in range(LANES):
                values[i * BLOCK + lane * pair] = rounded[i + lane]


@inline
def _turn(op: Rotate, out: Pointer, head: Pointer, norm: Pointer, angles: Pointer) -> None:
    """`out` has room for two heads and a vector."""
    half = op.turning // 2
    if address_of(norm):
        normalise(out + op.dim + LANES, head, norm, op.dim, op.epsilon)
        head = out + op.dim + LANES
    # A half may end inside a vector. What is written past its end is overwritten by what follows.
    for side in range(2):
        for i in range(0, half, LANES):
            first, second = load_first(head + i, half - i, 0.0), load_first(head + half + i, half - i, 0.0)
            cos, sin = load_first(angles + i, half - i, 0.0), load_first(angles + half + i, half - i, 0.0)
            store(out + side * half + i, second * cos + first * sin if side else first * cos - second * sin)
    for i in range(op.turning, op.dim, LANES):
        store(out + i, load_first(head + i, op.dim - i, 0.0))


@inline
def _convert(destination: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(destination + i, load(source + i))

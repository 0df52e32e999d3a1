"""Sampling and log-probabilities, in a few vector passes over a row and without sorting it."""

import math
from typing import NamedTuple

from .language import LANES, Floats, Ints, Pointer, Vector, Words, address_of, inline
from .task import Task
from .vectors import (
    LN2,
    LOG2E,
    any_lane,
    as_bits,
    as_floats,
    exp2,
    first_lane,
    first_true,
    fma,
    lane_max,
    lane_sum,
    lanes,
    load,
    load_first,
    log,
    maximum,
    splat,
    store,
    to_floats,
    where,
)

SIGN, INFINITY = 0x80000000, 0x7F800000
RUN = 32 * LANES  # terms summed in float32 before they join a float64 total


class Sample(NamedTuple):
    logits: Floats
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    keys: Words
    allowed: Ints  # or null
    out: Words
    vocabulary: int
    stride: int


def sample(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    row, size, x = task.first, op.vocabulary, task.scratch
    allowed = op.allowed + row * ((size + 31) // 32) if address_of(op.allowed) else op.allowed
    peak = _copy_row(x, op.logits + row * op.stride, size, allowed)
    likeliest = 0
    while not any_lane(load(x + likeliest) == peak):
        likeliest += LANES
    likeliest += first_true(load(x + likeliest) == peak)
    op.out[row] = likeliest
    if op.temperature[row] > 0 and math.isfinite(peak):
        for i in range(0, size, LANES):
            store(x + i, (load(x + i) - peak) / op.temperature[row])
        op.out[row] = _draw(op, row, x, likeliest)


@inline
def _copy_row(x: Pointer, logits: Pointer, size: int, allowed: Pointer) -> float:
    """Copies whole vectors, with -inf for NaN, for forbidden tokens and past the end. Returns the largest value."""
    top = splat(-math.inf)
    for i in range(0, size, LANES):
        value = maximum(load_first(logits + i, size - i, -math.inf), -math.inf)
        if address_of(allowed):
            value = where(((allowed[i // 32] >> i % 32) >> lanes() & 1) == 1, value, -math.inf)
        store(x + i, value)
        top = maximum(top, value)
    return lane_max(top)


@inline
def _draw(op: Sample, row: int, x: Pointer, likeliest: int) -> int:
    """Finds the winner first and asks afterwards whether top-p keeps it, which spares looking for the cut.

    If the winner is out, so is every token no likelier, and the rest race again with the same noise. Each round
    halves the remaining probability on average.
    """
    size, top_p = op.vocabulary, op.top_p[row]
    floor = _top_k_floor(x, size, op.top_k[row]) if 0 < op.top_k[row] < size else splat(-math.inf)
    budget = top_p * _mass(x, size, 0.0, floor) if top_p < 1 else math.inf
    if op.min_p[row] > 0:
        floor = maximum(floor, log(splat(op.min_p[row])))
    while True:
        winner = _race(x, size, floor, op.keys[row], likeliest)
        if top_p >= 1 or not x[winner] < 0:
            return winner
        floor = as_floats(as_bits(splat(x[winner])) - 1)  # the next float up from a negative one
        if _mass(x, size, 0.0, floor) < budget:
            return winner


@inline
def _top_k_floor(x: Pointer, size: int, k: int) -> Vector:
    """A value that only the `k` largest and their ties reach. No x is positive, so their bits sort by magnitude."""
    low, high = 0, INFINITY
    while low < high:
        middle = (low + high) // 2
        floor, counts = as_floats(SIGN + middle), splat(0.0)
        for i in range(0, size, LANES):
            counts = counts + where(load(x + i) >= floor, 1.0, 0.0)
        if lane_sum(counts) == k:
            return floor
        low, high = (low, middle) if lane_sum(counts) > k else (middle + 1, high)
    return as_floats(SIGN + low)


@inline
def _mass(x: Pointer, size: int, peak: float, floor: Vector) -> float:
    """The sum of exp(x - peak) over the x that reach `floor`."""
    total = 0.0
    for start in range(0, size, RUN):
        run = splat(0.0)
        for i in range(start, min(size, start + RUN), LANES):
            value = load(x + i)
            run = run + where(value >= floor, exp2((value - peak) * LOG2E), 0.0)
        total += lane_sum(run)
    return total


@inline
def _race(x: Pointer, size: int, floor: Vector, key: int, likeliest: int) -> int:
    """The token with the largest x plus noise among those that reach `floor`."""
    winner, best = likeliest, first_lane(_gumbel(_uniform(key, likeliest)))
    for i in range(0, size, LANES):
        value, uniform = where(load(x + i) >= floor, load(x + i), -math.inf), _uniform(key, i)
        if any_lane(value + _gumbel_bound(uniform) >= best):
            noisy = value + _gumbel(uniform)
            top = lane_max(noisy)
            token = i + first_true(noisy == top)
            if top > best or (top == best and token < winner):
                winner, best = token, top
    return winner


@inline
def _uniform(key: int, first: int) -> Vector:
    """The random numbers behind `reference.gumbel_noise`, for a vector of tokens."""
    bits = _scramble(_scramble((lanes() + first) ^ key) + (key >> 32))
    return fma(to_floats(bits >> 9), 2.0**-23, 2.0**-24)


@inline
def _gumbel(uniform: Vector) -> Vector:
    return 0.0 - log(0.0 - log(uniform))


@inline
def _gumbel_bound(uniform: Vector) -> Vector:
    """Cheap, and never below `_gumbel`: that is at most -log(1 - u), and a float's bits understate its logarithm."""
    return fma(to_floats(as_bits(1.0 - uniform)), -LN2 * 2.0**-23, 127 * LN2 + 0.001)


@inline
def _scramble(x: Vector) -> Vector:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


class Score(NamedTuple):
    logits: Floats
    tokens: Words
    chosen: Floats
    top_ids: Words
    top_values: Floats
    nothing_forbidden: Ints  # null
    vocabulary: int
    stride: int
    top: int


def score(arguments: Pointer, task: Task) -> None:
    op = arguments[0]
    row, size, x = task.first, op.vocabulary, task.scratch
    logits, ids = op.logits + row * op.stride, op.top_ids + row * op.top
    peak = _copy_row(x, logits, size, op.nothing_forbidden)
    normaliser = first_lane(log(splat(_mass(x, size, peak, splat(-math.inf)))))
    op.chosen[row] = logits[op.tokens[row]] - peak - normaliser
    if op.top:
        _rank(ids, op.top, x, size)
    for i in range(op.top):
        op.top_values[row * op.top + i] = logits[ids[i]] - peak - normaliser


@inline
def _rank(ids: Pointer, top: int, x: Pointer, size: int) -> None:
    """An insertion sort of the `top` largest, which skips the vectors that hold no candidate."""
    for start in range(0, size, LANES):
        if start >= top and not any_lane(load(x + start) > x[ids[top - 1]]):
            continue
        for token in range(start, min(size, start + LANES)):
            place = min(token, top)
            while place > 0 and x[token] > x[ids[place - 1]]:
                if place < top:
                    ids[place] = ids[place - 1]
                place -= 1
            if place < top:
                ids[place] = token

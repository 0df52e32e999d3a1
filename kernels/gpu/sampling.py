"""Sampling and scoring, with no sort and nothing read back by the host.

A *row* is (its logits, its mask of allowed tokens or None). Programs walk it in chunks of LANES tokens, keep a running
result in each lane, and reduce across lanes once at the end of a pass. One program would take long over a whole row, so
sampling starts with heats: a program for each chunk names its likeliest token and its noisy winner.
"""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false, reportReturnType=false, reportGeneralTypeIssues=false

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Draws, Scores
from .overlap import early, take_turn

LANES = tl.constexpr(4096)
WARPS = 16
STAGES = tl.constexpr(4)  # of a pass that does little but read; with a mask they would not fit in registers
INFINITY = tl.constexpr(float("inf"))
LAST_ID = tl.constexpr(2**31 - 1)
NO_RANK = tl.constexpr(-(2**63) + 1)  # below every token's


def sample(logits: Tensor, draws: Draws) -> Tensor:
    rows, vocabulary = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    draws = Draws(*(None if setting is None else setting.contiguous() for setting in draws))
    heats, stride = triton.next_power_of_2(triton.cdiv(vocabulary, LANES.value)), logits.stride(0)
    finalists = logits.new_empty(rows, heats, 2, dtype=torch.int32)
    heat_kernel[rows, heats](
        logits, stride, draws.temperature, draws.keys, draws.allowed, finalists, vocabulary, **early(), num_warps=WARPS
    )
    sample_kernel[(rows,)](logits, stride, *draws, finalists, tokens, vocabulary, heats, **early(), num_warps=WARPS)
    return tokens


def score(logits: Tensor, tokens: Tensor, top: int) -> Scores:
    rows, vocabulary = logits.shape
    top = min(top, vocabulary)
    scores = Scores(logits.new_empty(rows), logits.new_empty(rows, top, dtype=torch.int64), logits.new_empty(rows, top))
    depth = triton.next_power_of_2(triton.cdiv(vocabulary, LANES.value))
    score_kernel[(rows,)](
        logits, logits.stride(0), tokens.contiguous(), *scores, top, vocabulary, depth, num_warps=WARPS
    )
    return scores


@triton.jit(do_not_specialize=["logits", "stride", "temperatures", "keys", "allowed"])
def heat_kernel(
    logits: tl.tensor, stride: int, temperatures: tl.tensor, keys: tl.tensor, allowed: tl.tensor, finalists: tl.tensor,
    VOCABULARY: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(EARLY)
    index, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    row = logits + index * stride, None if allowed is None else allowed + index * ((VOCABULARY + 31) // 32)
    values, temperature = read(row, ids, VOCABULARY), tl.load(temperatures + index)
    leader, peak = best(row, rank(values, ids), VOCABULARY)
    winner = leader
    if (temperature > 0) & (tl.abs(peak) < INFINITY):
        winner = id_of(tl.max(noisy_ranks(values, ids, tl.load(keys + index), peak, temperature), 0))
    pair = finalists + 2 * (index * tl.num_programs(1) + tl.program_id(1))
    tl.store(pair, leader)
    tl.store(pair + 1, winner)


@triton.jit(do_not_specialize=["logits", "stride", "temperatures", "top_ks", "top_ps", "min_ps", "keys", "allowed"])
def sample_kernel(
    logits: tl.tensor, stride: int, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    keys: tl.tensor, allowed: tl.tensor, finalists: tl.tensor, tokens: tl.tensor,
    VOCABULARY: tl.constexpr, HEATS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Top-p needs no threshold: if the noisy winner lies outside the nucleus, so does every token that is no likelier,
    and the race is run again without them. A rerun halves the remaining probability on average.
    """
    take_turn(EARLY)
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride, None if allowed is None else allowed + index * ((VOCABULARY + 31) // 32)
    ids = tl.load(finalists + index * (2 * HEATS) + tl.arange(0, 2 * HEATS))
    values, temperature = read(row, ids, VOCABULARY), tl.load(temperatures + index)
    token, peak = best(row, rank(values, ids), VOCABULARY)
    if (temperature > 0) & (tl.abs(peak) < INFINITY):
        top_k, top_p, key = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(keys + index)
        least_scaled = tl.log(tl.load(min_ps + index))
        floor = tl.full([], -INFINITY, tl.float32)
        if (top_k > 0) & (top_k < VOCABULARY):
            floor = kth_largest(row, top_k, peak, VOCABULARY)
        token, logit = best(row, noisy_ranks(values, ids, key, peak, temperature), VOCABULARY)
        if not qualifies(logit, peak, temperature, floor, least_scaled):
            token, logit = race(row, key, peak, temperature, floor, least_scaled, VOCABULARY)
        settled = (top_p >= 1) | (logit >= peak)
        while not settled:
            ahead, total, next_up = mass_above(row, logit, peak, temperature, floor, VOCABULARY)
            settled = ahead < top_p * total
            if not settled:
                token, logit = race(row, key, peak, temperature, next_up, least_scaled, VOCABULARY)
                settled = logit >= peak
    tl.store(tokens + index, token)


@triton.jit(do_not_specialize=["logits", "stride", "tokens", "top"])
def score_kernel(
    logits: tl.tensor, stride: int, tokens: tl.tensor, chosen: tl.tensor, top_ids: tl.tensor, top_values: tl.tensor,
    top: int, VOCABULARY: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane holds the best of its DEPTH tokens that is not listed yet, so listing one rereads only that lane."""
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    own = logits + index * stride
    row = own, None
    leaders = lane_leaders(row, VOCABULARY)
    peak = tl.load(own + id_of(tl.max(leaders, 0)))
    totals = tl.zeros([LANES], tl.float32)
    for start in range(0, VOCABULARY, LANES):
        totals += tl.exp(read(row, start + lanes, VOCABULARY) - peak)
    log_total = tl.log(tl.sum(totals, 0))
    tl.store(chosen + index, tl.load(own + tl.load(tokens + index)) - peak - log_total)

    for place in range(top):
        first = tl.max(leaders, 0)
        token = id_of(first)
        tl.store(top_ids + index * top + place, token)
        tl.store(top_values + index * top + place, tl.load(own + token) - peak - log_total)
        ids = token % LANES + tl.arange(0, DEPTH) * LANES
        ranks = rank(read(row, ids, VOCABULARY), ids)
        leaders = tl.where(leaders == first, tl.max(tl.where(ranks < first, ranks, NO_RANK), 0), leaders)


@triton.jit
def read(row: tl.tuple, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """Logits, with -inf for NaN, for forbidden tokens and past the vocabulary's end."""
    values = tl.load(row[0] + ids, ids < VOCABULARY, -INFINITY)
    usable = values == values
    if row[1] is not None:
        usable &= (tl.load(row[1] + ids // 32, ids < VOCABULARY, 0) >> ids % 32 & 1) == 1
    return tl.where(usable, values, -INFINITY)


@triton.jit
def rank(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """An int64 that is larger for a larger float32, and among equals for a lower id."""
    bits = values.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return ordered.to(tl.int64) << 32 | (ids ^ LAST_ID).to(tl.int64)


@triton.jit
def id_of(ranked: tl.tensor) -> tl.tensor:
    return ranked.to(tl.int32) ^ LAST_ID


@triton.jit
def lane_leaders(row: tl.tuple, VOCABULARY: tl.constexpr) -> tl.tensor:
    leaders = tl.full([LANES], NO_RANK, tl.int64)
    for start in range(0, VOCABULARY, LANES):
        ids = start + tl.arange(0, LANES)
        leaders = tl.maximum(leaders, rank(read(row, ids, VOCABULARY), ids))
    return leaders


@triton.jit
def best(row: tl.tuple, ranks: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    """The token of the highest rank, and its logit."""
    token = id_of(tl.max(ranks, 0))
    return token, read(row, token, VOCABULARY)


@triton.jit
def kth_largest(row: tl.tuple, k: tl.tensor, peak: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """Or the smallest, if fewer are finite. Bisects, snapping each bound to the nearest logit to skip gaps."""
    _, _, low = divide(row, -3.4028234e38, VOCABULARY)
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        count, below, above = divide(row, tl.where((low < middle) & (middle < high), middle, high), VOCABULARY)
        low = tl.where(count >= k, above, low)
        high = tl.where(count > k, high, tl.where(count == k, above, below))
    return low


@triton.jit
def divide(row: tl.tuple, pivot: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    """How many logits reach the pivot, the largest that does not, and the smallest that does."""
    counts = tl.zeros([LANES], tl.int32)
    below, above = tl.full([LANES], -INFINITY, tl.float32), tl.full([LANES], INFINITY, tl.float32)
    for start in tl.range(0, VOCABULARY, LANES, num_stages=STAGES if row[1] is None else 1):
        values = read(row, start + tl.arange(0, LANES), VOCABULARY)
        reaches = values >= pivot
        counts += reaches.to(tl.int32)
        below = tl.maximum(below, tl.where(reaches, -INFINITY, values))
        above = tl.minimum(above, tl.where(reaches, values, INFINITY))
    return tl.sum(counts, 0), tl.max(below, 0), tl.min(above, 0)


@triton.jit
def mass_above(
    row: tl.tuple, logit: tl.tensor, peak: tl.tensor, temperature: tl.tensor, floor: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tuple:
    """The weight of the logits above `logit`, that of all from `floor` up, and the next logit up from `logit`."""
    ahead, total = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    next_up = tl.full([LANES], INFINITY, tl.float32)
    for start in tl.range(0, VOCABULARY, LANES, num_stages=STAGES if row[1] is None else 1):
        values = read(row, start + tl.arange(0, LANES), VOCABULARY)
        weights = tl.exp((values - peak) / temperature)
        ahead += tl.where(values > logit, weights, 0.0)
        total += tl.where(values >= floor, weights, 0.0)
        next_up = tl.minimum(next_up, tl.where(values > logit, values, INFINITY))
    return tl.sum(ahead, 0), tl.sum(total, 0), tl.min(next_up, 0)


@triton.jit
def race(
    row: tl.tuple, key: tl.tensor, peak: tl.tensor, temperature: tl.tensor, floor: tl.tensor, least_scaled: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The token with the largest scaled logit plus noise among those that reach both bounds, and its logit."""
    leaders = tl.full([LANES], NO_RANK, tl.int64)
    for start in range(0, VOCABULARY, LANES):
        ids = start + tl.arange(0, LANES)
        values = read(row, ids, VOCABULARY)
        runs = qualifies(values, peak, temperature, floor, least_scaled)
        leaders = tl.maximum(leaders, tl.where(runs, noisy_ranks(values, ids, key, peak, temperature), NO_RANK))
    return best(row, leaders, VOCABULARY)


@triton.jit
def qualifies(
    values: tl.tensor, peak: tl.tensor, temperature: tl.tensor, floor: tl.tensor, least_scaled: tl.tensor
) -> tl.tensor:
    """The peak always does, so reruns end whatever the settings are."""
    return (values >= floor) & (tl.div_rn(values - peak, temperature) >= least_scaled) | (values == peak)


@triton.jit
def noisy_ranks(
    values: tl.tensor, ids: tl.tensor, key: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    return rank(tl.div_rn(values - peak, temperature) + gumbel_noise(key, ids), ids)


@triton.jit
def gumbel_noise(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """`reference.gumbel_noise`, in 32-bit words."""
    bits = scramble(scramble(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16

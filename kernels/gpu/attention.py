"""Causal grouped-query attention over a ragged, paged batch.

A *pair* is one query head of one token. All of a tile's pairs that share a KV head are rows of the same product, so
keys and values are read once for the group. One kernel is launched in two shapes, and each takes the tiles that suit
it: narrow for decoding, wide for prompts. When a batch is too small to fill the GPU, several programs divide each
sequence's keys, and a second kernel merges their results.

For equal bits in any batch there is one shape, and splits have a fixed length and start at fixed positions. They are
folded together in order, by the merge or, when one program walks them all, by that program.
"""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false, reportReturnType=false
# pyright: reportGeneralTypeIssues=false, reportOperatorIssue=false

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .driver import Card
from .overlap import early, take_turn
from .paging import key_offsets

TILE_ROWS = 64
DOT_ROWS = 16  # the fewest that a tensor core multiplies
PROGRAMS_PER_PROCESSOR = 8  # narrow ones; a wide program counts as several
FEWEST_FIXED_SPLITS = 4  # a batch that could not keep this many busy walks its splits in one program
SHORTEST_SPLIT = tl.constexpr(128)  # keys; below this, a program costs more to start and merge than it saves


class Shape(NamedTuple):
    """The size of one program's products."""

    pairs: int
    keys: int
    warps: int
    registers: int | None = None  # for each thread; left to choose, the assembler may spill to fit more programs
    stages: int = 3  # block ids, then keys and values, are loaded ahead of the products


def shapes(group: int, padded_dim: int, dtype: torch.dtype, fp8: bool, card: Card) -> tuple[Shape, Shape]:
    """The narrow and the wide shape: as large as fit in registers and in 99 KiB of shared memory."""
    fewest = max(DOT_ROWS, triton.next_power_of_2(group))
    if dtype == torch.float32:  # multiplied without tensor cores, which takes far more registers
        return Shape(fewest, 16, 8, 255), Shape(32 if padded_dim <= 128 else 16, 16, 8, 255)
    if padded_dim > 128:
        return Shape(fewest, 32, 4), Shape(64, 32, 8)
    # Hopper's tensor cores read keys and values from shared memory, which leaves registers for two programs at once.
    keys = 64 if card.generation == 9 or padded_dim <= 64 else 32
    registers = 128 if card.generation == 9 and not fp8 else None
    narrow = Shape(fewest, 64, 4, 200 if fp8 else 128)  # fp8 is widened in registers
    return narrow, Shape(min(128, TILE_ROWS * triton.next_power_of_2(group)), keys, 8, registers)


def fixed_shape(group: int, padded_dim: int, dtype: torch.dtype, card: Card) -> Shape:
    """Leaves registers for a second running result."""
    fewest = max(DOT_ROWS, triton.next_power_of_2(group))
    if dtype == torch.float32:
        return Shape(fewest, 16, 8, 255)
    if padded_dim > 128:
        return Shape(fewest, 32, 8, 255)
    if padded_dim <= 64:
        return Shape(max(fewest, 64), 64, 4, 255)
    return Shape(max(fewest, 64), 64, 4, 255, 2) if card.generation == 9 else Shape(max(fewest, 64), 16, 4, 255)


def attend(
    queries: Tensor, pages: Tensor, tiles: Tensor, blocks: Tensor, scale: float, window: int | None,
    card: Card, reproducible: bool,
) -> Tensor:  # fmt: skip
    """The grid depends only on the tensors' shapes. A tile may have no rows, and a row no tile."""
    kv_heads, pool_blocks, _, block_size, head_dim = pages.shape
    rows, heads = queries.shape[0], queries.shape[1] // head_dim
    group, padded_dim = heads // kv_heads, triton.next_power_of_2(head_dim)
    result = torch.empty_like(queries)
    if rows == 0:
        return result

    programs = kv_heads * max(len(tiles), rows * group // DOT_ROWS)
    splits = max(1, min(card.processors * PROGRAMS_PER_PROCESSOR // programs, card.most_splits))
    if reproducible:
        splits = card.most_splits if splits >= FEWEST_FIXED_SPLITS else 1
    merged = rows * heads if splits > 1 else 0
    partials = queries.new_empty(merged, splits, head_dim, dtype=torch.float32)
    log_totals = queries.new_empty(merged, splits, dtype=torch.float32)

    def launch(shape: Shape, above: int, up_to: int) -> None:
        parts = triton.cdiv(min(up_to, rows) * group if rows > len(tiles) else group, shape.pairs)
        attention_kernel[len(tiles) * parts, kv_heads, splits](
            queries, pages, tiles, blocks, result, partials, log_totals, pool_blocks, parts, scale * math.log2(math.e),
            ABOVE=above, UP_TO=up_to, PAIRS=shape.pairs, KEYS=shape.keys, WINDOW=window,
            SPLIT_KEYS=card.split_keys if reproducible else None, MOST_SPLITS=card.most_splits,
            KV_HEADS=kv_heads, GROUP=group, BLOCK_SIZE=block_size, HEAD_DIM=head_dim, PADDED_DIM=padded_dim,
            **early(), num_warps=shape.warps, num_stages=shape.stages, maxnreg=shape.registers,
        )  # fmt: skip

    if reproducible:
        launch(fixed_shape(group, padded_dim, queries.dtype, card), 0, TILE_ROWS)
    else:
        narrow, wide = shapes(group, padded_dim, queries.dtype, pages.dtype != queries.dtype, card)
        launch(narrow, 0, narrow.pairs // group)
        if rows > len(tiles):
            launch(wide, narrow.pairs // group, TILE_ROWS)
    if splits > 1:
        merge_kernel[(merged,)](
            partials, log_totals, result, splits, reproducible, card.most_splits, head_dim, padded_dim, **early()
        )
    return result


@triton.jit(do_not_specialize=["tiles", "blocks", "pool_blocks", "parts"])
def attention_kernel(
    queries: tl.tensor, pages: tl.tensor, tiles: tl.tensor, blocks: tl.tensor,
    result: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, pool_blocks: int, parts: int, scale: float,
    ABOVE: tl.constexpr, UP_TO: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr,
    SPLIT_KEYS: tl.constexpr, MOST_SPLITS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Takes tiles whose rows number in (ABOVE, UP_TO], each in `parts`. Scores and `scale` are in base 2."""
    take_turn(EARLY)
    # A prompt's later tiles see more keys, so they start first.
    work = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    tile, first_pair = tiles + work // parts * 4, work % parts * PAIRS
    first_row, rows, position, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), blocks + tl.load(tile + 3)
    if (rows <= ABOVE) | (rows > UP_TO) | (first_pair >= rows * GROUP):
        return

    first_head, dims = (first_row.to(tl.int64) * KV_HEADS + kv_head) * GROUP, tl.arange(0, PADDED_DIM)
    tokens, heads = places(first_pair, PAIRS, KV_HEADS, GROUP)
    present = (tokens < rows)[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(queries + first_head * HEAD_DIM + (heads[:, None] * HEAD_DIM + dims[None, :]), present, 0.0)

    common = position + first_pair // GROUP + 1  # no pair is too early for a key before this
    lowest = 0 if WINDOW is None else tl.maximum(common - WINDOW, 0)
    base, length = lowest // KEYS * KEYS, position + tl.minimum(rows, (first_pair + PAIRS - 1) // GROUP + 1)
    state, positions = empty_state(PAIRS, PADDED_DIM), position + tokens
    source = query, scale, pages, table, kv_head, pool_blocks, lowest
    if SPLIT_KEYS is not None:
        first, last = tl.minimum(base // SPLIT_KEYS, MOST_SPLITS - 1), tl.cdiv(length, SPLIT_KEYS)
        if splits > 1:
            first, last = tl.maximum(first, split), tl.minimum(last, split + 1)
        for index in range(first, tl.minimum(last, MOST_SPLITS)):
            start = tl.maximum(index * SPLIT_KEYS, base)
            end = tl.where(index == MOST_SPLITS - 1, length, tl.minimum((index + 1) * SPLIT_KEYS, length))
            own = empty_state(PAIRS, PADDED_DIM)
            own = walk(own, source, start, end, common, positions, KEYS, WINDOW, BLOCK_SIZE, HEAD_DIM)
            state = fold(state, conclude(own))
    else:
        share = tl.maximum(tl.cdiv(length - base, splits * KEYS) * KEYS, SHORTEST_SPLIT)
        start = base + split * share
        end = tl.minimum(start + share, length)
        state = walk(state, source, start, end, common, positions, KEYS, WINDOW, BLOCK_SIZE, HEAD_DIM)

    log_total, mean = conclude(state)
    # Derived anew from a word that the compiler must read again, or they would fill registers throughout the walk.
    tokens, heads = places(first_pair + tl.load(tile + 1, volatile=True) - rows, PAIRS, KV_HEADS, GROUP)
    present = (tokens < rows)[:, None] & (dims < HEAD_DIM)[None, :]
    if splits == 1:
        tl.store(result + first_head * HEAD_DIM + (heads[:, None] * HEAD_DIM + dims[None, :]), mean, present)
    else:
        slots = (first_head.to(tl.int32) + heads) * splits + split  # only small batches are split
        tl.store(log_totals + slots, log_total, tokens < rows)
        tl.store(partials + (slots[:, None] * HEAD_DIM + dims[None, :]), mean, present)


@triton.jit
def places(first_pair: tl.tensor, PAIRS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """Each pair's token, and its head. Both count from the tile's first, so that 32 bits hold them."""
    pairs = first_pair + tl.arange(0, PAIRS)
    return pairs // GROUP, pairs // GROUP * (KV_HEADS * GROUP) + pairs % GROUP


@triton.jit
def empty_state(PAIRS: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    """A running softmax's peak, total and weighted sum. The peak is finite, so that no keys give zeros, not NaN."""
    return tl.full([PAIRS], -1e30, tl.float32), tl.zeros([PAIRS], tl.float32), tl.zeros([PAIRS, DIMS], tl.float32)


@triton.jit
def conclude(state: tl.tuple) -> tl.tuple:
    """The logarithm of the softmax's total, and the weighted mean."""
    peak, total, weighted = state
    total = tl.maximum(total, 1e-30)
    return peak + tl.log2(total), weighted * tl.div_rn(1.0, total)[:, None]


@triton.jit
def fold(state: tl.tuple, concluded: tl.tuple) -> tl.tuple:
    """Adds one split. It is exact where either side is empty, and leaves the compiler no choice of what to fuse."""
    peak, total, weighted = state
    log_total, mean = concluded
    new_peak = tl.maximum(peak, log_total)
    decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_total - new_peak)
    decays = tl.broadcast_to(decay[:, None], weighted.shape)
    return new_peak, tl.fma(total, decay, weight), tl.fma(weighted, decays, mean * weight[:, None])


@triton.jit
def walk(
    state: tl.tuple, source: tl.tuple, start: int, end: int, common: int, positions: tl.tensor,
    KEYS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Many pairs save their masks for the keys from `common` on. A few gain more from loads that never pause."""
    if WINDOW is None and positions.shape[0] > 16:
        edge = tl.maximum(start, tl.minimum(end, common) // KEYS * KEYS)
        state = absorb(state, source, start, edge, None, KEYS, WINDOW, BLOCK_SIZE, HEAD_DIM)
        start = edge
    return absorb(state, source, start, end, positions, KEYS, WINDOW, BLOCK_SIZE, HEAD_DIM)


@triton.jit
def absorb(
    state: tl.tuple, source: tl.tuple, start: int, end: int, positions: tl.tensor,
    KEYS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds keys [start, end) to a running softmax. Without the pairs' `positions`, all are whole and visible."""
    peak, total, weighted = state
    query, scale, pages, table, kv_head, pool_blocks, lowest = source
    dims = tl.arange(0, query.shape[1])
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        written = keys < end if positions is not None else tl.full([KEYS], True, tl.int1)
        if WINDOW is not None:
            written &= keys >= lowest
        block = tl.load(table + keys // BLOCK_SIZE, written, 0)
        offsets = key_offsets(kv_head, block, keys % BLOCK_SIZE, pool_blocks, BLOCK_SIZE, HEAD_DIM)
        addresses = pages + offsets[:, None] + dims[None, :]
        # Unwritten slots may hold NaN, which a weight of zero would not cancel: they are never read.
        present = written[:, None] & (dims < HEAD_DIM)[None, :]
        scores = tl.dot(query, tl.trans(load_as(addresses, present, query.dtype)), input_precision="ieee")
        if positions is not None:
            scores = tl.where(keys[None, :] <= positions[:, None], scores, -float("inf"))
        if WINDOW is not None:
            scores = tl.where(keys[None, :] > positions[:, None] - WINDOW, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        exponents = tl.fma(scores, scale, tl.broadcast_to(-new_peak[:, None], scores.shape))
        weights, decay = tl.exp2(exponents), tl.exp2(peak - new_peak)
        values = load_as(addresses + BLOCK_SIZE * HEAD_DIM, present, query.dtype)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        peak, total = new_peak, tl.fma(total, decay, tl.sum(weights, 1))
    return peak, total, weighted


@triton.jit
def load_as(addresses: tl.tensor, present: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(addresses, present, 0.0).to(dtype)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    partials: tl.tensor, log_totals: tl.tensor, result: tl.tensor, splits: int,
    IN_ORDER: tl.constexpr, MOST_SPLITS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One pair's result: the mean of its splits' results, each weighted by its share of the softmax."""
    take_turn(EARLY)
    pair, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_DIM)[None, :]
    if IN_ORDER:
        state = empty_state(1, PADDED_DIM)
        for index in tl.static_range(MOST_SPLITS):
            slot = pair * MOST_SPLITS + index + tl.arange(0, 1)
            part = tl.load(partials + slot[:, None] * HEAD_DIM + dims, dims < HEAD_DIM, 0.0)
            state = fold(state, (tl.load(log_totals + slot), part))
        _, mean = conclude(state)
    else:
        split = tl.arange(0, MOST_SPLITS)
        slots = pair * splits + split
        log_total = tl.load(log_totals + slots, split < splits, -float("inf"))
        weights = tl.exp2(log_total - tl.max(log_total, 0))
        parts = tl.load(partials + slots[:, None] * HEAD_DIM + dims, (split < splits)[:, None] & (dims < HEAD_DIM), 0.0)
        mean = tl.sum(parts * weights[:, None], 0)[None, :] / tl.sum(weights, 0)
    tl.store(result + pair * HEAD_DIM + dims, mean, dims < HEAD_DIM)

"""Causal grouped-query attention over a ragged, paged batch.

A *pair* is one query head of one token. All of a tile's pairs that share a KV head are rows of the same product, so
keys and values are read once for the group. One kernel is launched in two shapes, and each takes the tiles that suit
it: narrow for decoding, wide for prompts. When a batch is too small to fill the GPU, several programs divide each
sequence's keys, and a second kernel merges their results.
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

from .paging import key_offsets

TILE_ROWS = 64
DOT_ROWS = 16  # the fewest that a tensor core multiplies
PROGRAMS_PER_PROCESSOR = 8  # narrow ones; a wide program counts as several
MOST_SPLITS = 32
STAGES = 3  # block ids, then keys and values, are loaded ahead of the products
SHORTEST_SPLIT = tl.constexpr(128)  # keys; below this, a program costs more to start and merge than it saves


class Card(NamedTuple):
    name: str
    processors: int
    generation: int  # the major compute capability


class Shape(NamedTuple):
    """The size of one program's products."""

    pairs: int
    keys: int
    warps: int
    registers: int | None = None  # for each thread; left to choose, the assembler may spill to fit more programs


def shapes(group: int, padded_dim: int, dtype: torch.dtype, card: Card) -> tuple[Shape, Shape]:
    """The narrow and the wide shape: as large as fit in registers and in 99 KiB of shared memory."""
    fewest = max(DOT_ROWS, triton.next_power_of_2(group))
    if dtype == torch.float32:  # multiplied without tensor cores, which takes far more registers
        return Shape(fewest, 16, 8, 255), Shape(32 if padded_dim <= 128 else 16, 16, 8, 255)
    if padded_dim > 128:
        return Shape(fewest, 32, 4), Shape(64, 32, 8)
    # Hopper's tensor cores read keys and values from shared memory; others need them in registers.
    keys = 64 if card.generation == 9 or padded_dim <= 64 else 32
    return Shape(fewest, 64, 4, 128), Shape(min(128, TILE_ROWS * triton.next_power_of_2(group)), keys, 8)


def attend(queries: Tensor, pages: Tensor, tiles: Tensor, blocks: Tensor, scale: float, card: Card) -> Tensor:
    kv_heads, pool_blocks, _, block_size, head_dim = pages.shape
    rows, heads = queries.shape[0], queries.shape[1] // head_dim
    group, padded_dim = heads // kv_heads, triton.next_power_of_2(head_dim)
    result = torch.empty_like(queries)
    if rows == 0:
        return result

    programs = kv_heads * max(len(tiles), rows * group // DOT_ROWS)
    splits = max(1, min(card.processors * PROGRAMS_PER_PROCESSOR // programs, MOST_SPLITS))
    merged = rows * heads if splits > 1 else 0
    partials = queries.new_empty(merged, splits, head_dim, dtype=torch.float32)
    log_totals = queries.new_empty(merged, splits, dtype=torch.float32)

    def launch(shape: Shape, above: int, up_to: int) -> None:
        parts = triton.cdiv(up_to * group, shape.pairs)
        attention_kernel[len(tiles) * parts, kv_heads, splits](
            queries, pages, tiles, blocks, result, partials, log_totals, pool_blocks, scale * math.log2(math.e),
            ABOVE=above, UP_TO=up_to, PARTS=parts, PAIRS=shape.pairs, KEYS=shape.keys,
            KV_HEADS=kv_heads, GROUP=group, BLOCK_SIZE=block_size, HEAD_DIM=head_dim, PADDED_DIM=padded_dim,
            num_warps=shape.warps, num_stages=STAGES, maxnreg=shape.registers,
        )  # fmt: skip

    narrow, wide = shapes(group, padded_dim, queries.dtype, card)
    launch(narrow, 0, narrow.pairs // group)
    if rows > len(tiles):
        launch(wide, narrow.pairs // group, TILE_ROWS)
    if splits > 1:
        merge_kernel[(merged,)](partials, log_totals, result, splits, MOST_SPLITS, head_dim, padded_dim)
    return result


@triton.jit(do_not_specialize=["tiles", "blocks", "pool_blocks"])
def attention_kernel(
    queries: tl.tensor, pages: tl.tensor, tiles: tl.tensor, blocks: tl.tensor,
    result: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, pool_blocks: int, scale: float,
    ABOVE: tl.constexpr, UP_TO: tl.constexpr, PARTS: tl.constexpr, PAIRS: tl.constexpr, KEYS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Takes tiles whose rows number in (ABOVE, UP_TO], each in PARTS. Scores and `scale` are in base 2."""
    # A prompt's later tiles see more keys, so they start first.
    work = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    tile, first_pair = tiles + work // PARTS * 4, work % PARTS * PAIRS
    first_row, rows, position, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), blocks + tl.load(tile + 3)
    if (rows <= ABOVE) | (rows > UP_TO) | (first_pair >= rows * GROUP):
        return

    pairs, dims = first_pair + tl.arange(0, PAIRS), tl.arange(0, PADDED_DIM)
    tokens = pairs // GROUP
    first_head = (first_row.to(tl.int64) * KV_HEADS + kv_head) * GROUP
    heads = tokens * (KV_HEADS * GROUP) + pairs % GROUP  # from `first_head`, so that 32 bits hold them
    present = (tokens < rows)[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(queries + first_head * HEAD_DIM + (heads[:, None] * HEAD_DIM + dims[None, :]), present, 0.0)

    length = position + tl.minimum(rows, (first_pair + PAIRS - 1) // GROUP + 1)
    share = tl.maximum(tl.cdiv(length, splits * KEYS) * KEYS, SHORTEST_SPLIT)
    start = split * share
    end = tl.minimum(start + share, length)
    # Every pair sees every key before `edge`, so those need no mask.
    edge = tl.maximum(start, tl.minimum(end, position + first_pair // GROUP + 1) // KEYS * KEYS)

    # The running maximum starts finite, so that a pair that sees none of this split's keys gives zeros, not NaN.
    state = tl.full([PAIRS], -1e30, tl.float32), tl.zeros([PAIRS], tl.float32), tl.zeros(query.shape, tl.float32)
    source = pages, table, kv_head, pool_blocks
    state = absorb(state, query, scale, source, start, edge, None, KEYS, BLOCK_SIZE, HEAD_DIM)
    state = absorb(state, query, scale, source, edge, end, position + tokens, KEYS, BLOCK_SIZE, HEAD_DIM)

    peak, total, weighted = state
    total = tl.maximum(total, 1e-30)
    mean = weighted * (1 / total)[:, None]
    if splits == 1:
        tl.store(result + first_head * HEAD_DIM + (heads[:, None] * HEAD_DIM + dims[None, :]), mean, present)
    else:
        slots = (first_head.to(tl.int32) + heads) * splits + split  # only small batches are split
        tl.store(log_totals + slots, peak + tl.log2(total), tokens < rows)
        tl.store(partials + (slots[:, None] * HEAD_DIM + dims[None, :]), mean, present)


@triton.jit
def absorb(
    state: tl.tuple, query: tl.tensor, scale: float, source: tl.tuple, start: int, end: int, positions: tl.tensor,
    KEYS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Folds keys [start, end) into a running softmax. Without the pairs' `positions`, all are whole and visible."""
    peak, total, weighted = state
    pages, table, kv_head, pool_blocks = source
    dims = tl.arange(0, query.shape[1])
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        written = keys < end if positions is not None else tl.full([KEYS], True, tl.int1)
        block = tl.load(table + keys // BLOCK_SIZE, written, 0)
        offsets = key_offsets(kv_head, block, keys % BLOCK_SIZE, pool_blocks, BLOCK_SIZE, HEAD_DIM)
        addresses = pages + offsets[:, None] + dims[None, :]
        # Unwritten slots may hold NaN, which a weight of zero would not cancel: they are never read.
        present = written[:, None] & (dims < HEAD_DIM)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(addresses, present, 0.0)), input_precision="ieee") * scale
        if positions is not None:
            scores = tl.where(keys[None, :] <= positions[:, None], scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(addresses + BLOCK_SIZE * HEAD_DIM, present, 0.0)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    return peak, total, weighted


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    partials: tl.tensor, log_totals: tl.tensor, result: tl.tensor, splits: int,
    MOST_SPLITS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One pair's result: the mean of its splits' results, each weighted by its share of the softmax."""
    pair, split, dims = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED_DIM)
    slots = pair * splits + split
    log_total = tl.load(log_totals + slots, split < splits, -float("inf"))
    weights = tl.exp2(log_total - tl.max(log_total, 0))
    present = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    means = tl.load(partials + slots[:, None] * HEAD_DIM + dims[None, :], present, 0.0)
    tl.store(result + pair * HEAD_DIM + dims, tl.sum(means * weights[:, None], 0) / tl.sum(weights, 0), dims < HEAD_DIM)

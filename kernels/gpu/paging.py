"""What writes and moves the KV pool: rotary embedding with the cache write, and block copies."""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..batch import Batch

HEADS_PER_PROGRAM = 16
COPY_CHUNK = 4096


@triton.jit
def key_offsets(
    kv_head: tl.tensor, block: tl.tensor, slot: tl.tensor, pool_blocks: int,
    BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where a key starts in one layer of the pool, which may exceed 2^31 elements. Its value is one page on."""
    return ((kv_head.to(tl.int64) * pool_blocks + block) * (2 * BLOCK_SIZE) + slot) * HEAD_DIM


def rotate_and_cache(qkv: Tensor, rotary: Tensor, pages: Tensor, batch: Batch) -> Tensor:
    kv_heads, pool_blocks, _, block_size, head_dim = pages.shape
    rows, all_heads = qkv.shape[0], qkv.shape[1] // head_dim
    query_heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(rows, query_heads * head_dim)
    rotary_kernel[rows, triton.cdiv(all_heads, HEADS_PER_PROGRAM)](
        qkv, rotary, batch.positions, batch.slots, queries, pages, pool_blocks,
        query_heads, kv_heads, HEADS_PER_PROGRAM, block_size, head_dim, triton.next_power_of_2(head_dim),
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["positions", "slots", "pool_blocks"])
def rotary_kernel(
    qkv: tl.tensor, rotary: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    queries: tl.tensor, pages: tl.tensor, pool_blocks: int,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Takes HEADS heads of one row, which holds its query heads, then its key heads, then its value heads."""
    HALF: tl.constexpr = HEAD_DIM // 2
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_DIM // 2)[None, :]
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    is_query, is_value = heads < QUERY_HEADS, heads >= QUERY_HEADS + KV_HEADS
    present = (heads < QUERY_HEADS + 2 * KV_HEADS) & (dims < HALF)

    source = qkv + (row * (QUERY_HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + dims
    first, second = tl.load(source, present, 0.0).to(tl.float32), tl.load(source + HALF, present, 0.0).to(tl.float32)
    angles = rotary + tl.load(positions + row).to(tl.int64) * HEAD_DIM + dims
    cos, sin = tl.load(angles, dims < HALF, 0.0), tl.load(angles + HALF, dims < HALF, 0.0)
    low = tl.where(is_value, first, first * cos - second * sin)
    high = tl.where(is_value, second, second * cos + first * sin)

    query = queries + (row * QUERY_HEADS + heads) * HEAD_DIM + dims
    tl.store(query, low, present & is_query)
    tl.store(query + HALF, high, present & is_query)

    slot, kv_head = tl.load(slots + row), (heads - QUERY_HEADS) % KV_HEADS
    key = key_offsets(kv_head, slot // BLOCK_SIZE, slot % BLOCK_SIZE, pool_blocks, BLOCK_SIZE, HEAD_DIM)
    cached = pages + key + is_value.to(tl.int32) * (BLOCK_SIZE * HEAD_DIM) + dims
    tl.store(cached, low, present & ~is_query)
    tl.store(cached + HALF, high, present & ~is_query)


def gather(pool: Tensor, blocks: Tensor) -> Tensor:
    staged = pool.new_empty(*pool.shape[:2], len(blocks), *pool.shape[3:])
    _copy(pool, blocks, staged, into_pool=False)
    return torch.empty(staged.shape, dtype=pool.dtype, pin_memory=pool.is_cuda).copy_(staged)


def scatter(pool: Tensor, blocks: Tensor, pages: Tensor) -> None:
    _copy(pool, blocks, pages.to(pool.device).contiguous(), into_pool=True)


def _copy(pool: Tensor, blocks: Tensor, staged: Tensor, into_pool: bool) -> None:
    layers, kv_heads, pool_blocks = pool.shape[:3]
    copy_kernel[len(blocks), layers * kv_heads](
        pool, blocks.to(pool.device).contiguous(), staged, pool_blocks, into_pool, pool.stride(2), COPY_CHUNK
    )


@triton.jit(do_not_specialize=["blocks", "pool_blocks"])
def copy_kernel(
    pool: tl.tensor, blocks: tl.tensor, staged: tl.tensor, pool_blocks: int,
    INTO_POOL: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Copies the SIZE elements that one block has in one head of one layer."""
    index, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    pooled = pool + (head * pool_blocks + tl.load(blocks + index)) * SIZE
    packed = staged + (head * tl.num_programs(0) + index) * SIZE
    source, target = (packed, pooled) if INTO_POOL else (pooled, packed)
    for start in range(0, SIZE, CHUNK):
        offsets = start + tl.arange(0, CHUNK)
        tl.store(target + offsets, tl.load(source + offsets, offsets < SIZE), offsets < SIZE)

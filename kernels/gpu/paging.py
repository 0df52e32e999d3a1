"""What writes and moves the KV pool: rotary embedding with the cache write, and block copies."""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false

import triton
import triton.language as tl
from torch import Tensor

from ..batch import Batch
from ..interface import HeadNorms
from .overlap import early, take_turn

HEADS_PER_PROGRAM = 16
ROTARY_REGISTERS = 168  # left to choose, the assembler may spill to stay within 32
COPY_CHUNK = 4096


@triton.jit
def key_offsets(
    kv_head: tl.tensor, block: tl.tensor, slot: tl.tensor, pool_blocks: int,
    BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where a key starts in one layer of the pool, which may exceed 2^31 elements. Its value is one page on."""
    return ((kv_head.to(tl.int64) * pool_blocks + block) * (2 * BLOCK_SIZE) + slot) * HEAD_DIM


def rotate_and_cache(qkv: Tensor, rotary: Tensor, pages: Tensor, batch: Batch, norms: HeadNorms | None) -> Tensor:
    kv_heads, pool_blocks, _, block_size, head_dim = pages.shape
    rows, all_heads = qkv.shape[0], qkv.shape[1] // head_dim
    query_heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(rows, query_heads * head_dim)
    rotary_kernel[rows, triton.cdiv(all_heads, HEADS_PER_PROGRAM)](
        qkv, rotary, batch.positions, batch.slots, queries, pages, pool_blocks, *(norms or (None, None, 0.0)),
        QUERY_HEADS=query_heads, KV_HEADS=kv_heads, HEADS=HEADS_PER_PROGRAM, BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim, PADDED_DIM=triton.next_power_of_2(head_dim), TURNED=rotary.shape[1] // 2,
        **early(), maxnreg=ROTARY_REGISTERS,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["positions", "slots", "pool_blocks"])
def rotary_kernel(
    qkv: tl.tensor, rotary: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    queries: tl.tensor, pages: tl.tensor, pool_blocks: int, query_norm: tl.tensor, key_norm: tl.tensor, epsilon: float,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TURNED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Takes HEADS heads of one row, which holds its query heads, then its key heads, then its value heads.

    A head is taken as pairs of dimensions, of which the first TURNED rotate. A row whose slot is negative is padding.
    """
    take_turn(EARLY)
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_DIM // 2)[None, :]
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    is_query, is_value = heads < QUERY_HEADS, heads >= QUERY_HEADS + KV_HEADS
    present = (heads < QUERY_HEADS + 2 * KV_HEADS) & (pairs < HEAD_DIM // 2)
    lower, upper = pairs, pairs + HEAD_DIM // 2
    if 2 * TURNED < HEAD_DIM:
        lower, upper = tl.where(pairs < TURNED, pairs, pairs + TURNED), tl.where(pairs < TURNED, pairs + TURNED, upper)

    source = qkv + (row * (QUERY_HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM
    first = tl.load(source + lower, present, 0.0).to(tl.float32)
    second = tl.load(source + upper, present, 0.0).to(tl.float32)
    x, y = first, second
    if query_norm is not None:
        factors = tl.rsqrt(tl.sum(x * x + y * y, 1) / HEAD_DIM + epsilon)[:, None]
        x *= factors * head_weights(query_norm, key_norm, is_query, lower, pairs < HEAD_DIM // 2)
        y *= factors * head_weights(query_norm, key_norm, is_query, upper, pairs < HEAD_DIM // 2)
    angles = rotary + tl.load(positions + row).to(tl.int64) * (2 * TURNED) + pairs
    cos, sin = tl.load(angles, pairs < TURNED, 1.0), tl.load(angles + TURNED, pairs < TURNED, 0.0)
    low, high = tl.where(is_value, first, x * cos - y * sin), tl.where(is_value, second, y * cos + x * sin)

    query = queries + (row * QUERY_HEADS + heads) * HEAD_DIM
    tl.store(query + lower, low, present & is_query)
    tl.store(query + upper, high, present & is_query)

    slot, kv_head = tl.load(slots + row), (heads - QUERY_HEADS) % KV_HEADS
    key = key_offsets(kv_head, slot // BLOCK_SIZE, slot % BLOCK_SIZE, pool_blocks, BLOCK_SIZE, HEAD_DIM)
    cached = pages + key + is_value.to(tl.int32) * (BLOCK_SIZE * HEAD_DIM)
    if slot >= 0:  # a conversion to fp8 saturates
        tl.store(cached + lower, low, present & ~is_query)
        tl.store(cached + upper, high, present & ~is_query)


@triton.jit
def head_weights(query: tl.tensor, key: tl.tensor, is_query: tl.tensor, dims: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query + dims, mask, 0.0), tl.load(key + dims, mask, 0.0))


def copy_blocks(pool: Tensor, blocks: Tensor, staged: Tensor, into_pool: bool) -> None:
    """Between `pool[:, :, blocks]` and `staged`, which is contiguous."""
    layers, kv_heads, pool_blocks = pool.shape[:3]
    copy_kernel[len(blocks), layers * kv_heads](
        pool, blocks, staged, pool_blocks, into_pool, pool.stride(2), COPY_CHUNK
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

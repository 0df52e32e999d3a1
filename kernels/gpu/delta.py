"""The gated delta net: a causal convolution, one sequential float32 scan for prompts and replies alike, and a norm."""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false, reportGeneralTypeIssues=false

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..batch import Batch
from ..interface import DELTA_TAPS, DeltaNet
from .activations import silu

STRIP = 16  # columns of a head's state that one program scans
CONVOLVED_ROWS = 8  # that one program takes at once
HISTORY = tl.constexpr(DELTA_TAPS - 1)


def delta_net(x: Tensor, net: DeltaNet, pages: Tensor, batch: Batch) -> Tensor:
    words, runs, dim = pages.flatten(2).view(torch.float32), len(batch.runs), len(net.norm)
    mixed = x.new_empty(len(x), net.channels, dtype=torch.float32)
    result = x.new_empty(len(x), net.value_heads * dim)
    state = words, batch.runs, batch.blocks, words.shape[1], len(words), words.shape[2], net.state_blocks
    shape = net.key_heads, net.value_heads, dim, x.stride(0)
    convolve_kernel[runs, net.channels // dim](
        x, net.taps, mixed, *state, *shape, CONVOLVED_ROWS, enable_fp_fusion=False
    )
    scan_kernel[runs, net.value_heads, dim // STRIP](
        x, mixed, net.rates, net.biases, *state, *shape, STRIP, num_warps=1, enable_fp_fusion=False
    )
    gated_norm_kernel[len(x), net.value_heads](x, mixed, net.norm, result, net.epsilon, *shape, num_warps=1)
    return result


@triton.jit
def locate(
    pages: tl.tensor, table: tl.tensor, index: tl.tensor, pool_blocks: int, KV_HEADS: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """Where these floats of a state are. They fill each head's pages of a block before the next block's."""
    block = tl.load(table + index // (PAGE * KV_HEADS))
    return pages + ((index // PAGE % KV_HEADS).to(tl.int64) * pool_blocks + block) * PAGE + index % PAGE


@triton.jit(do_not_specialize=["runs", "blocks", "pool_blocks"])
def convolve_kernel(
    x: tl.tensor, taps: tl.tensor, mixed: tl.tensor, pages: tl.tensor, runs: tl.tensor, blocks: tl.tensor,
    pool_blocks: int, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, STATE_BLOCKS: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes one head of one run. Queries and keys leave with unit length."""
    run, head, dims = runs + 5 * tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)[None, :]
    first, rows, position, kept = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2), tl.load(run + 4)
    if rows == 0:
        return
    channels: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * DIM
    table, history = blocks + tl.load(run + 3), (VALUE_HEADS * DIM + head * HISTORY) * DIM + dims
    source = x + first * STRIDE + head * DIM + dims, pages, table, history, position, pool_blocks
    for start in range(0, rows, ROWS):
        steps = start + tl.arange(0, ROWS)[:, None]
        total = tl.zeros([ROWS, DIM], tl.float32)
        for tap in tl.static_range(HISTORY + 1):
            inputs = recall(source, steps + (tap - HISTORY), rows, KV_HEADS, PAGE, DIM, STRIDE)
            total += inputs * tl.load(taps + tap * channels + head * DIM + dims)
        total = silu(total)
        if head < 2 * KEY_HEADS:
            total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
        tl.store(mixed + (first + steps) * channels + head * DIM + dims, total, steps < rows)

    ages = tl.arange(0, HISTORY + 1)[:, None]
    latest = recall(source, kept - HISTORY + ages, kept, KV_HEADS, PAGE, DIM, STRIDE)
    targets = locate(pages, table + STATE_BLOCKS, history + ages % HISTORY * DIM, pool_blocks, KV_HEADS, PAGE)
    tl.debug_barrier()  # the state may be overwritten in place
    if kept > 0:
        tl.store(targets, latest, ages < HISTORY)


@triton.jit
def recall(
    source: tl.tuple, steps: tl.tensor, rows: int,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A head's inputs at these steps of a run. Those before its first row are in the state."""
    x, pages, table, history, position, pool_blocks = source
    saved = locate(pages, table, history + tl.minimum(steps + HISTORY, HISTORY - 1) * DIM, pool_blocks, KV_HEADS, PAGE)
    fresh = tl.load(x + steps.to(tl.int64) * STRIDE, (steps >= 0) & (steps < rows), 0.0).to(tl.float32)
    return tl.where(steps < 0, tl.load(saved, (steps < 0) & (steps >= -position), 0.0), fresh)


@triton.jit(do_not_specialize=["runs", "blocks", "pool_blocks"])
def scan_kernel(
    x: tl.tensor, mixed: tl.tensor, rates: tl.tensor, biases: tl.tensor,
    pages: tl.tensor, runs: tl.tensor, blocks: tl.tensor,
    pool_blocks: int, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, STATE_BLOCKS: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr, STRIP: tl.constexpr,
) -> None:  # fmt: skip
    """Takes a strip of one head of one run, and leaves each output where its value was."""
    run, head, strip = runs + 5 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, rows, position, kept = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2), tl.load(run + 4)
    if rows == 0:
        return
    channels: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * DIM
    table, dims, columns = blocks + tl.load(run + 3), tl.arange(0, DIM), tl.arange(0, STRIP)
    index = (head * DIM + strip * STRIP) * DIM + dims[:, None] * STRIP + columns[None, :]
    state = tl.zeros([DIM, STRIP], tl.float32)
    if position > 0:
        state = tl.load(locate(pages, table, index, pool_blocks, KV_HEADS, PAGE))
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    queries = mixed + first * channels + head // (VALUE_HEADS // KEY_HEADS) * DIM
    values = mixed + first * channels + (2 * KEY_HEADS + head) * DIM + strip * STRIP
    gates = x + first * STRIDE + channels + VALUE_HEADS * DIM + head
    for step in range(rows):
        strength, pace = tl.sigmoid(tl.load(gates).to(tl.float32)), tl.load(gates + VALUE_HEADS).to(tl.float32) + bias
        state *= tl.exp(rate * (tl.maximum(pace, 0.0) + tl.log(1 + tl.exp(-tl.abs(pace)))))
        key = tl.load(queries + KEY_HEADS * DIM + dims)[:, None]
        state += key * ((tl.load(values + columns) - tl.sum(state * key, 0)) * strength)[None, :]
        tl.store(values + columns, tl.sum(state * tl.load(queries + dims)[:, None], 0) * DIM**-0.5)
        if step + 1 == kept:
            tl.store(locate(pages, table + STATE_BLOCKS, index, pool_blocks, KV_HEADS, PAGE), state)
        queries, values, gates = queries + channels, values + channels, gates + STRIDE


@triton.jit
def gated_norm_kernel(
    x: tl.tensor, mixed: tl.tensor, weight: tl.tensor, result: tl.tensor, epsilon: float,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    channels, columns = (2 * KEY_HEADS + VALUE_HEADS) * DIM, tl.program_id(1) * DIM + dims
    head = tl.load(mixed + row * channels + 2 * KEY_HEADS * DIM + columns)
    head *= tl.rsqrt(tl.sum(head * head, 0) / DIM + epsilon) * tl.load(weight + dims)
    gates = tl.load(x + row * STRIDE + channels + columns).to(tl.float32)
    tl.store(result + row * (VALUE_HEADS * DIM) + columns, head * silu(gates))

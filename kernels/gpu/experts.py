"""A mixture of experts. A pair is a row and one of its experts; each expert multiplies all of its pairs together."""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false, reportGeneralTypeIssues=false, reportOperatorIssue=false

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Experts, Matrix
from .activations import silu
from .products import SOME_ROWS, small_shape

CHUNK = 1024
MOST_TURNS = 8  # programs that take turns at the tiles of one expert's pairs


def mix_experts(x: Tensor, scores: Tensor, experts: Experts, residual: Tensor) -> Tensor:
    rows, width = x.shape
    choices, shares = (x.new_empty(rows, experts.per_row, dtype=dtype) for dtype in (torch.int32, torch.float32))
    members, counts = choices.new_empty(experts.count, rows), choices.new_empty(experts.count)
    route_kernel[(rows,)](
        scores, choices, shares, scores.stride(0), experts.routed, triton.next_power_of_2(experts.routed),
        experts.chosen, experts.renormalise, experts.shared, num_warps=1,
    )  # fmt: skip
    group_kernel[(experts.count,)](choices, members, counts, rows, experts.per_row, CHUNK)

    def multiply(source: Tensor, matrix: Matrix, pairs_per_row: int) -> Tensor:
        shape, outputs = small_shape(min(rows, SOME_ROWS), x.dtype, matrix.gated), matrix.outputs // experts.count
        result = x.new_empty(choices.numel(), outputs)
        grid = min(triton.cdiv(rows, shape.rows), MOST_TURNS), triton.cdiv(outputs, shape.outputs), experts.count
        expert_kernel[grid](
            source, matrix.weight, members, counts, result, rows,
            EXPERTS=experts.count, INPUTS=source.shape[1], OUTPUTS=outputs, GATED=matrix.gated,
            PAIRS_PER_ROW=pairs_per_row, ROWS=shape.rows, COLUMNS=shape.outputs, STEP=shape.inputs,
            num_warps=shape.warps, num_stages=min(shape.stages, 4), enable_fp_fusion=False,
        )  # fmt: skip
        return result

    results = multiply(multiply(x, experts.gate_up, experts.per_row), experts.down, 1)
    combine_kernel[rows, triton.cdiv(width, CHUNK)](results, shares, residual, width, experts.per_row, CHUNK)
    return residual


@triton.jit
def route_kernel(
    scores: tl.tensor, choices: tl.tensor, shares: tl.tensor, STRIDE: tl.constexpr, ROUTED: tl.constexpr,
    PADDED: tl.constexpr, CHOSEN: tl.constexpr, RENORMALISE: tl.constexpr, SHARED: tl.constexpr,
) -> None:  # fmt: skip
    """Lists one row's experts in index order, with their shares."""
    row, ids = tl.program_id(0), tl.arange(0, PADDED)
    own = tl.load(scores + row * STRIDE + ids, ids < ROUTED, -float("inf"))
    own = tl.where(ids < ROUTED, tl.where(own > -1e30, own, -1e30), own)  # a blank row may hold NaN
    left = own
    for _ in range(CHOSEN):
        left = tl.where(ids == tl.argmax(left, 0), -float("inf"), left)
    taken, weights = left != own, tl.exp(own - tl.max(own, 0))
    weights /= tl.sum(tl.where(taken, weights, 0.0) if RENORMALISE else weights, 0)
    first = row * (CHOSEN + SHARED)
    pairs = first + tl.cumsum(taken.to(tl.int32), 0) - 1
    tl.store(choices + pairs, ids, taken)
    tl.store(shares + pairs, weights, taken)
    if SHARED:
        tl.store(choices + first + CHOSEN, ROUTED)
        tl.store(shares + first + CHOSEN, tl.sigmoid(tl.load(scores + row * STRIDE + ROUTED)))


@triton.jit(do_not_specialize=["rows"])
def group_kernel(
    choices: tl.tensor, members: tl.tensor, counts: tl.tensor, rows: int, PER_ROW: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """Lists one expert's pairs."""
    expert, count = tl.program_id(0), 0
    for start in range(0, rows * PER_ROW, CHUNK):
        pairs = start + tl.arange(0, CHUNK)
        own = (tl.load(choices + pairs, pairs < rows * PER_ROW, -1) == expert).to(tl.int32)
        tl.store(members + expert * rows + count + tl.cumsum(own, 0) - 1, pairs, own != 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows"])
def expert_kernel(
    x: tl.tensor, weight: tl.tensor, members: tl.tensor, counts: tl.tensor, result: tl.tensor, rows: int,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    expert, steps = tl.program_id(2), tl.arange(0, STEP)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    count, has_column = tl.load(counts + expert), columns < OUTPUTS
    weight += expert.to(tl.int64) * (OUTPUTS * INPUTS)
    up_weight = weight + tl.full([], EXPERTS * OUTPUTS, tl.int64) * INPUTS
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        places = first + tl.arange(0, ROWS)[None, :]
        pairs = tl.load(members + expert * rows + places, places < count, 0).to(tl.int64)
        sums, ups = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([COLUMNS, ROWS], tl.float32)
        for start in range(0, INPUTS, STEP):
            inputs = start + steps
            within = inputs < INPUTS if INPUTS % STEP else tl.full([STEP], True, tl.int1)
            sources = x + (pairs // PAIRS_PER_ROW * INPUTS + inputs[:, None])
            values = tl.load(sources, (places < count) & within[:, None], 0.0)
            offsets, present = columns * INPUTS + inputs[None, :], has_column & within[None, :]
            sums = tl.dot(tl.load(weight + offsets, present, 0.0), values, sums, input_precision="ieee")
            if GATED:
                ups = tl.dot(tl.load(up_weight + offsets, present, 0.0), values, ups, input_precision="ieee")
        tl.store(
            result + (pairs * OUTPUTS + columns), silu(sums) * ups if GATED else sums, (places < count) & has_column
        )


@triton.jit
def combine_kernel(
    results: tl.tensor, shares: tl.tensor, residual: tl.tensor,
    WIDTH: tl.constexpr, PER_ROW: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    total = tl.load(residual + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    for index in tl.static_range(PER_ROW):
        pair = row * PER_ROW + index
        total += tl.load(results + pair * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32) * tl.load(shares + pair)
    tl.store(residual + row * WIDTH + columns, total, columns < WIDTH)

"""Matrix products with the norm before them and the bias, gate and residual after them, in one kernel.

Weights are the left operand, so that even a few rows fill a tensor core's tall side. Each output is summed by one
program, from the first input to the last.
"""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false, reportOptionalOperand=false

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import SCALE_BLOCK, Matrix
from .activations import Norm, gate, silu

FEW_ROWS, SOME_ROWS = 16, 128
MOST_REGISTERS = 255  # left to choose, the assembler may spill to fit more programs
BLOCK = tl.constexpr(SCALE_BLOCK)
BAND = tl.constexpr(8)  # row tiles that run together, so that the L2 cache serves both operands


class Shape(NamedTuple):
    """The size of one program's product."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


FLOAT32_SHAPE = Shape(FEW_ROWS, 32, 32, 4, 2)  # multiplied without tensor cores, which takes far more registers


def streaming_shapes(dtype: torch.dtype, gated: bool) -> list[Shape]:
    """Candidates for a few rows: many narrow programs, or fewer wide ones."""
    if dtype == torch.float32:
        return [FLOAT32_SHAPE]
    return [Shape(FEW_ROWS, 32, 256 >> gated, 4, 4), Shape(FEW_ROWS, 64, 128 >> gated, 4, 4)]


def fixed_shape(rows: int, dtype: torch.dtype, gated: bool) -> Shape:
    """All step through the inputs alike and use one family of instructions, so a row's bits do not depend on which."""
    if dtype == torch.float32:
        return FLOAT32_SHAPE
    if rows <= FEW_ROWS:
        return Shape(FEW_ROWS, 64, 64, 4, 5 if gated else 8)
    return Shape(64, 64, 64, 4, 4) if rows <= SOME_ROWS else Shape(128, 128 >> gated, 64, 8, 3)


def with_cublas(x: Tensor, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    if residual is not None and matrix.bias is None and not matrix.gated:
        return residual.addmm_(x, matrix.weight.T)  # cuBLAS adds in its epilogue, and rounds once
    if dtype != x.dtype and x.is_cuda:
        result = torch.mm(x, matrix.weight.T, out_dtype=dtype)
    else:  # torch has no widening product on the CPU
        result = torch.mm(x.to(dtype), matrix.weight.to(dtype).T)
    if matrix.bias is not None:
        result += matrix.bias
    if matrix.gated:
        result = gate(result[:, matrix.outputs :], result[:, : matrix.outputs], "silu")
    return result if residual is None else residual.add_(result)


def with_triton(x: Tensor | Norm, matrix: Matrix, residual: Tensor | None, dtype: torch.dtype, shape: Shape) -> Tensor:
    source, scales, epsilon = x if isinstance(x, Norm) else (x, None, 0.0)
    rows, inputs = source.shape
    result = source.new_empty(rows, matrix.outputs, dtype=dtype) if residual is None else residual
    weight, row_scales = matrix.quantized or (matrix.weight, None)
    blocks = 1 if row_scales is None else row_scales.shape[1]
    product_kernel[(triton.cdiv(rows, shape.rows) * triton.cdiv(matrix.outputs, shape.outputs),)](
        source, scales, weight, row_scales, matrix.bias, result, rows, epsilon,
        INPUTS=inputs, OUTPUTS=matrix.outputs, GATED=matrix.gated, ADD=residual is not None,
        ROWS=shape.rows, COLUMNS=shape.outputs,
        STEP=min(shape.inputs, SCALE_BLOCK) if blocks > 1 else shape.inputs, BLOCKS=blocks,
        num_warps=shape.warps, num_stages=shape.stages, enable_fp_fusion=False, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["count"])
def product_kernel(
    x: tl.tensor, scales: tl.tensor, weight: tl.tensor, row_scales: tl.tensor, bias: tl.tensor, result: tl.tensor,
    count: int, epsilon: float,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """With a norm's `scales`, a row's root mean square is gathered along the way and divided out at the end.

    With `row_scales`, `BLOCKS` to a row, the weights are 8-bit codes, which are widened in registers.
    """
    per_band = BAND * tl.cdiv(OUTPUTS, COLUMNS)
    band, place = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(count, ROWS) - band, BAND)
    first_row, first_column = (band + place % height) * ROWS, place // height * COLUMNS
    rows, columns, steps = tl.arange(0, ROWS)[None, :], tl.arange(0, COLUMNS)[:, None], tl.arange(0, STEP)
    has_row, has_column = rows < count - first_row, columns < OUTPUTS - first_column
    x += first_row.to(tl.int64) * INPUTS
    weight += first_column.to(tl.int64) * INPUTS
    up_weight = weight + tl.full([], OUTPUTS, tl.int64) * INPUTS

    sums, ups = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([COLUMNS, ROWS], tl.float32)
    squares = tl.zeros([STEP, ROWS], tl.float32)
    for start in range(0, INPUTS, STEP):
        inputs = start + steps
        within = inputs < INPUTS if INPUTS % STEP else tl.full([STEP], True, tl.int1)
        values = tl.load(x + (rows * INPUTS + inputs[:, None]), has_row & within[:, None], 0.0)
        if scales is not None:
            wide = values.to(tl.float32)
            squares += wide * wide
            values = (wide * tl.load(scales + inputs, within, 0.0)[:, None]).to(values.dtype)
        offsets, present = columns * INPUTS + inputs[None, :], has_column & within[None, :]
        block = (first_column + columns) * BLOCKS + start // BLOCK
        sums = _add_step(sums, tl.load(weight + offsets, present, 0.0), values, row_scales, block, has_column, BLOCKS)
        if GATED:
            tile = tl.load(up_weight + offsets, present, 0.0)
            ups = _add_step(ups, tile, values, row_scales, OUTPUTS * BLOCKS + block, has_column, BLOCKS)

    if row_scales is not None and BLOCKS == 1:
        sums *= tl.load(row_scales + first_column + columns, has_column, 0.0)
        if GATED:
            ups *= tl.load(row_scales + OUTPUTS + first_column + columns, has_column, 0.0)
    if scales is not None:
        factors = tl.rsqrt(tl.sum(squares, 0) / INPUTS + epsilon)[None, :]
        sums, ups = sums * factors, ups * factors
    if bias is not None:
        sums += tl.load(bias + first_column + columns, has_column, 0.0)
        if GATED:
            ups += tl.load(bias + OUTPUTS + first_column + columns, has_column, 0.0)
    if GATED:
        sums = silu(sums) * ups
    targets = result + first_row.to(tl.int64) * OUTPUTS + first_column + (rows * OUTPUTS + columns)
    if ADD:
        sums += tl.load(targets, has_row & has_column, 0.0).to(tl.float32)
    tl.store(targets, sums, has_row & has_column)


@triton.jit
def _add_step(
    sums: tl.tensor, tile: tl.tensor, values: tl.tensor, row_scales: tl.tensor, block: tl.tensor, has_column: tl.tensor,
    BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if BLOCKS > 1:
        tile = tile.to(tl.float32) * tl.load(row_scales + block, has_column, 0.0)
    return tl.dot(tile.to(values.dtype), values, sums, input_precision="ieee")

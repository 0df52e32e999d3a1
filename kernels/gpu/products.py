"""Matrix products with the norm before them and the bias, gate and residual after them, in one kernel.

Weights are the left operand, so that even a few rows fill a tensor core's tall side. Each output is summed by one
program, from the first input to the last. A lone row has a kernel without tensor cores, whose small programs keep more
of the memory busy.
"""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false, reportOptionalOperand=false
# pyright: reportAttributeAccessIssue=false, reportReturnType=false

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import SCALE_BLOCK, Matrix
from .activations import Norm, gate, silu
from .driver import Card
from .overlap import admit_next, await_earlier, early

FEW_ROWS, SOME_ROWS, MANY_ROWS = 16, 128, 512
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


def streaming_shapes(rows: int, dtype: torch.dtype, gated: bool, card: Card) -> list[Shape]:
    """Candidates for a few rows: many narrow programs, or fewer wide ones."""
    if dtype == torch.float32:
        return [FLOAT32_SHAPE]
    if rows == 1:
        return [Shape(1, 2, 2048, 4, 1), Shape(1, 4, 1024, 4, 1), Shape(1, 4, 2048, 8, 1)]
    return [Shape(FEW_ROWS, 32, 256 >> gated, 4, 4), fixed_shape(rows, dtype, gated, card)]


def small_shape(rows: int, dtype: torch.dtype, gated: bool) -> Shape:
    """Fits the 99 KiB of shared memory that every card has."""
    if dtype == torch.float32:
        return FLOAT32_SHAPE
    if rows <= FEW_ROWS:
        return Shape(FEW_ROWS, 64, 64, 4, 5 if gated else 8)
    return Shape(64, 64, 64, 4, 4) if rows <= SOME_ROWS else Shape(128, 128 >> gated, 64, 8, 3)


def fixed_shape(rows: int, dtype: torch.dtype, gated: bool, card: Card) -> Shape:
    """All add 16 inputs at a time with one family of instructions, so a row's bits do not depend on which."""
    if dtype == torch.float32 or card.generation != 9:
        return small_shape(rows, dtype, gated)
    if rows <= FEW_ROWS:
        return Shape(FEW_ROWS, 64, 256 >> gated, 4, 5)
    if rows <= SOME_ROWS:
        return Shape(64, 64, 128 >> gated, 4, 4)
    return Shape(64, 128, 64, 4, 6) if rows <= MANY_ROWS and not gated else Shape(256, 128 >> gated, 64, 8, 4)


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
    if shape.rows == 1:  # 8-bit weights take as many bytes a step
        kernel, step = row_kernel, shape.inputs * 2 // weight.itemsize
    else:
        kernel, step = product_kernel, min(shape.inputs, SCALE_BLOCK) if blocks > 1 else shape.inputs
    kernel[(triton.cdiv(rows, shape.rows) * triton.cdiv(matrix.outputs, shape.outputs),)](
        source, scales, weight, row_scales, matrix.bias, result, rows, epsilon,
        INPUTS=inputs, OUTPUTS=matrix.outputs, GATED=matrix.gated, ADD=residual is not None,
        ROWS=shape.rows, COLUMNS=shape.outputs, STEP=step, BLOCKS=blocks, **early(),
        num_warps=shape.warps, num_stages=shape.stages, enable_fp_fusion=shape.rows == 1, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["count"])
def product_kernel(
    x: tl.tensor, scales: tl.tensor, weight: tl.tensor, row_scales: tl.tensor, bias: tl.tensor, result: tl.tensor,
    count: int, epsilon: float,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, BLOCKS: tl.constexpr, EARLY: tl.constexpr,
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

    await_earlier(EARLY)
    sums, ups = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([COLUMNS, ROWS], tl.float32)
    squares = tl.zeros([STEP, ROWS], tl.float32)
    for start in range(0, INPUTS, STEP):
        inputs = start + steps
        within = inputs < INPUTS if INPUTS % STEP else tl.full([STEP], True, tl.int1)
        values = tl.load(x + (rows * INPUTS + inputs[:, None]), has_row & within[:, None], 0.0)
        if scales is not None:
            wide = values.to(tl.float32)
            squares += wide * wide
            values = (wide * tl.load(scales + inputs[:, None], within[:, None], 0.0)).to(values.dtype)
        offsets, present = columns * INPUTS + inputs[None, :], has_column & within[None, :]
        block = (first_column + columns) * BLOCKS + start // BLOCK
        tile = _widen(tl.load(weight + offsets, present, 0.0), row_scales, block, has_column, BLOCKS, values.dtype)
        sums = tl.dot(tile, values, sums, input_precision="ieee")
        if GATED:
            codes = tl.load(up_weight + offsets, present, 0.0)
            tile = _widen(codes, row_scales, OUTPUTS * BLOCKS + block, has_column, BLOCKS, values.dtype)
            ups = tl.dot(tile, values, ups, input_precision="ieee")
    admit_next(EARLY)  # any sooner, and its programs would wait where they crowd these

    factors = None if scales is None else tl.rsqrt(tl.sum(squares, 0) / INPUTS + epsilon)[None, :]
    targets = result + first_row.to(tl.int64) * OUTPUTS + first_column + (rows * OUTPUTS + columns)
    _finish(sums, ups, row_scales, factors, bias, first_column + columns, targets, has_row, OUTPUTS, GATED, ADD, BLOCKS)


@triton.jit(do_not_specialize=["count"])
def row_kernel(
    x: tl.tensor, scales: tl.tensor, weight: tl.tensor, row_scales: tl.tensor, bias: tl.tensor, result: tl.tensor,
    count: int, epsilon: float,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, BLOCKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The same for one row. Weights are loaded a step ahead, the first while earlier kernels still run.

    Tiles are (run, column, input). A run is the 16 bytes that a thread loads at once, and sums at once.
    """
    RUN: tl.constexpr = 128 // weight.dtype.element_ty.primitive_bitwidth
    first_column, columns = tl.program_id(0) * COLUMNS, tl.arange(0, COLUMNS)[None, :, None]
    runs = tl.arange(0, STEP // RUN)[:, None, None] * RUN
    steps, has_column = runs + tl.arange(0, RUN)[None, None, :], columns < OUTPUTS - first_column
    weight += first_column.to(tl.int64) * INPUTS + (columns * INPUTS + steps)
    up_weight = weight + tl.full([], OUTPUTS, tl.int64) * INPUTS
    columns += first_column

    admit_next(EARLY)
    codes = tl.load(weight, has_column & (steps < INPUTS), 0.0)
    up_codes = tl.load(up_weight, has_column & (steps < INPUTS), 0.0) if GATED else codes
    await_earlier(EARLY)
    sums = tl.zeros([STEP // RUN, COLUMNS, 1], tl.float32)
    ups, squares = sums, tl.zeros([STEP // RUN, 1, 1], tl.float32)
    for start in range(0, INPUTS, STEP):
        inputs = start + steps
        values = tl.load(x + inputs, inputs < INPUTS, 0.0).to(tl.float32)
        if scales is not None:
            squares += tl.sum(values * values, 2, keep_dims=True)
            values *= tl.load(scales + inputs, inputs < INPUTS, 0.0)
        block, more = columns * BLOCKS + (start + runs) // BLOCK, has_column & (inputs + STEP < INPUTS)
        present = has_column & (start + runs < INPUTS)
        sums += _widen(_run_sums(codes, values), row_scales, block, present, BLOCKS, tl.float32)
        codes = tl.load(weight + (start + STEP), more, 0.0)
        if GATED:
            block += OUTPUTS * BLOCKS
            ups += _widen(_run_sums(up_codes, values), row_scales, block, present, BLOCKS, tl.float32)
            up_codes = tl.load(up_weight + (start + STEP), more, 0.0)

    factors = None if scales is None else tl.rsqrt(tl.sum(squares, 0, keep_dims=True) / INPUTS + epsilon)
    sums, ups = tl.sum(sums, 0, keep_dims=True), tl.sum(ups, 0, keep_dims=True)
    _finish(sums, ups, row_scales, factors, bias, columns, result + columns, None, OUTPUTS, GATED, ADD, BLOCKS)


@triton.jit
def _run_sums(codes: tl.tensor, values: tl.tensor) -> tl.tensor:
    if codes.dtype.is_fp8():
        codes = codes.to(tl.float16)  # in one instruction
    elif codes.dtype.is_int():  # as the low bits of a float, since converting would take longer than reading
        codes = (codes.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    return tl.sum(codes.to(tl.float32) * values, 2, keep_dims=True)


@triton.jit
def _widen(
    codes: tl.tensor, row_scales: tl.tensor, block: tl.tensor, present: tl.tensor,
    BLOCKS: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if BLOCKS > 1:
        codes = codes.to(tl.float32) * tl.load(row_scales + block, present, 0.0)
    return codes.to(dtype)


@triton.jit
def _finish(
    sums: tl.tensor, ups: tl.tensor, row_scales: tl.tensor, factors: tl.tensor, bias: tl.tensor,
    columns: tl.tensor, targets: tl.tensor, has_row: tl.tensor,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    has_column = columns < OUTPUTS
    present = has_column if has_row is None else has_row & has_column
    sums = _adjust(sums, row_scales, factors, bias, columns, has_column, BLOCKS)
    if GATED:
        sums = silu(sums) * _adjust(ups, row_scales, factors, bias, OUTPUTS + columns, has_column, BLOCKS)
    if ADD:
        sums += tl.load(targets, present, 0.0).to(tl.float32)
    tl.store(targets, sums, present)


@triton.jit
def _adjust(
    sums: tl.tensor, row_scales: tl.tensor, factors: tl.tensor, bias: tl.tensor,
    columns: tl.tensor, has_column: tl.tensor, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if row_scales is not None and BLOCKS == 1:
        sums *= tl.load(row_scales + columns, has_column, 0.0)
    if factors is not None:
        sums *= factors
    if bias is not None:
        sums += tl.load(bias + columns, has_column, 0.0)
    return sums

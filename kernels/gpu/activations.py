"""What lies between matrix products: RMS norm and the gated activation. Both compute in float32."""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false

from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..interface import GELU_TERMS, Activation
from .overlap import early, take_turn

GATE_CHUNK = 1024
GELU_LINEAR, GELU_CUBIC = map(tl.constexpr, GELU_TERMS)


class Norm(NamedTuple):
    hidden: Tensor
    weight: Tensor
    epsilon: float


def norm(given: Norm, result: Tensor, add: bool = False) -> Tensor:
    rows, width = result.shape
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 256, 1), 16)
    norm_kernel[(rows,)](
        given.hidden, given.weight, result, given.epsilon, width, padded, add, **early(), num_warps=warps
    )
    return result


@triton.jit
def norm_kernel(
    hidden: tl.tensor, weight: tl.tensor, result: tl.tensor, epsilon: float,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ADD: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(EARLY)
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, PADDED)
    present = columns < WIDTH
    x = tl.load(hidden + start + columns, present, 0.0).to(tl.float32)
    scaled = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * tl.load(weight + columns, present, 0.0)
    if ADD:
        scaled += tl.load(result + start + columns, present, 0.0).to(tl.float32)
    tl.store(result + start + columns, scaled, present)


def gate(x: Tensor, gates: Tensor, activation: Activation | Literal["silu"]) -> Tensor:
    """The rows of `x` and of `gates` are equally far apart."""
    rows, width = x.shape
    result = x.new_empty(rows, width)
    gate_kernel[rows, triton.cdiv(width, GATE_CHUNK)](
        x, gates, result, activation, x.stride(0), width, GATE_CHUNK, **early()
    )
    return result


@triton.jit
def gate_kernel(
    x: tl.tensor, gates: tl.tensor, result: tl.tensor,
    ACTIVATION: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(EARLY)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    present = columns < WIDTH
    g = tl.load(gates + row * STRIDE + columns, present, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        factors = silu(g)
    elif ACTIVATION == "gelu":
        factors = g * tl.sigmoid(g * (GELU_LINEAR + GELU_CUBIC * g * g))
    else:
        factors = tl.sigmoid(g)
    values = tl.load(x + row * STRIDE + columns, present, 0.0).to(tl.float32)
    tl.store(result + row * WIDTH + columns, factors * values, present)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))

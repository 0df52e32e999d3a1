"""What lies between matrix products: RMS norm and the gated activation. Both compute in float32."""

# Triton's annotations describe values inside a kernel, not what a launch passes.
# pyright: reportArgumentType=false, reportCallIssue=false

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

GATE_CHUNK = 1024


class Norm(NamedTuple):
    hidden: Tensor
    weight: Tensor
    epsilon: float


def norm(given: Norm, result: Tensor) -> Tensor:
    rows, width = result.shape
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 256, 1), 16)
    norm_kernel[(rows,)](given.hidden, given.weight, result, given.epsilon, width, padded, num_warps=warps)
    return result


@triton.jit
def norm_kernel(
    hidden: tl.tensor, weight: tl.tensor, result: tl.tensor, epsilon: float, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, PADDED)
    present = columns < WIDTH
    x = tl.load(hidden + start + columns, present, 0.0).to(tl.float32)
    scaled = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon)
    tl.store(result + start + columns, scaled * tl.load(weight + columns, present, 0.0), present)


def gate(gate_up: Tensor) -> Tensor:
    """silu of each row's first half, times its second."""
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    result = gate_up.new_empty(rows, width)
    gate_kernel[rows, triton.cdiv(width, GATE_CHUNK)](gate_up, result, width, GATE_CHUNK)
    return result


@triton.jit
def gate_kernel(gate_up: tl.tensor, result: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    present = columns < WIDTH
    gates = tl.load(gate_up + 2 * start + columns, present, 0.0).to(tl.float32)
    ups = tl.load(gate_up + 2 * start + WIDTH + columns, present, 0.0).to(tl.float32)
    tl.store(result + start + columns, silu(gates) * ups, present)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))

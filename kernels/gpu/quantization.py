"""8-bit weights: codes are [rows, inputs], and scales [rows, 1] or [rows, blocks of `SCALE_BLOCK` inputs].

Products widen the codes in registers, so activations keep their precision.
"""

import torch
from torch import Tensor

from ..interface import Quantized, Scheme

CODES: dict[Scheme, tuple[torch.dtype, int]] = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}


def quantize(weight: Tensor, scheme: Scheme) -> Quantized:
    dtype, largest = CODES[scheme]
    scales = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / largest
    codes = weight / scales
    return Quantized((codes if dtype.is_floating_point else codes.round_()).clamp_(-largest, largest).to(dtype), scales)

"""Rotary position tables."""

import math
from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor


class Rope(Struct, frozen=True):
    rope_theta: float = 10000.0
    rope_type: Literal["default", "linear", "llama3"] = "default"
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __post_init__(self) -> None:
        if not 0 < self.partial_rotary_factor <= 1:
            raise ValueError("partial_rotary_factor must be above 0 and at most 1")


def rotary_table(rope: Rope, head_size: int, positions: int) -> Tensor:
    """[positions, the dimensions that rotate]: cosines, then sines."""
    width = int(head_size * rope.partial_rotary_factor)
    speeds = 1 / rope.rope_theta ** (torch.arange(0, width, 2).float() / width)
    if rope.rope_type == "linear":
        speeds = speeds / rope.factor
    elif rope.rope_type == "llama3":
        # Waves that fit the original context many times stay, long ones slow by `factor`, and the rest blend.
        turns = rope.original_max_position_embeddings * speeds / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        speeds = kept * speeds + (1 - kept) * speeds / rope.factor
    # Angles round to float32, as in training. Taking their cosines in float64 hides how torch vectorises the table.
    angles = torch.outer(torch.arange(positions).float(), speeds).double()
    return torch.cat([angles.cos(), angles.sin()], dim=1).float()

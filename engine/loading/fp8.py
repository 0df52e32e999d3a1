"""Checkpoints whose matrices were published in FP8. Every other quantised format is refused by name.

Beside each such `NAME.weight` lies a tensor that it is to be multiplied by: one value, one for each row, or one for
each square block. Scales for activations and KV are not needed, since neither is rounded to FP8 with them.
"""

from typing import Any, Literal

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError
from ...kernels.interface import SCALE_BLOCK
from ..weights import Parameter
from .sources import SafetensorsSource

FP8 = torch.float8_e4m3fn
SCALE_SUFFIXES = "_scale", "_scale_inv"
Block = tuple[Literal[128], Literal[128]] | None


class Native(Struct):
    """What transformers calls fine-grained FP8, and its forerunner with one scale for a tensor."""

    weight_block_size: Block = None
    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"


class CompressedWeights(Struct):
    type: Literal["float"]
    num_bits: Literal[8]
    strategy: Literal["tensor", "channel", "block"]
    block_structure: Block = None


class CompressedGroup(Struct):
    weights: CompressedWeights


class Compressed(Struct):
    format: Literal["float-quantized", "naive-quantized"]
    config_groups: dict[str, CompressedGroup]
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.transform_config or (self.sparsity_config or {}).get("format", "dense") != "dense":
            raise ValueError("its weights are stored sparse or transformed")


METHODS = {"fp8": Native, "compressed-tensors": Compressed}


class Method(Struct):
    quant_method: str = "an unnamed method"


def is_fp8(checkpoint: Checkpoint) -> bool:
    """Raises if the checkpoint is quantised in any other way."""
    if (given := checkpoint.config.get("quantization_config")) is None:
        return False
    refusal = f"{checkpoint.settings.model} is not supported: only FP8 checkpoints load, and its quantization_config"
    try:
        method = msgspec.convert(given, Method).quant_method
        if method not in METHODS:
            raise StartupError(f"{refusal} names {method}; use the unquantised model with --quantization")
        refusal += f" names {method} but"
        msgspec.convert(given, METHODS[method])
    except msgspec.ValidationError as error:
        raise StartupError(f"{refusal} describes something else: {error}") from None
    return True


class Fp8Source:
    def __init__(self, stored: SafetensorsSource) -> None:
        self._stored, self.digest = stored, stored.digest

    def holds(self, parameter: Parameter) -> bool:
        """Whether all of it is in FP8. Checkpoints leave some matrices out, the head above all."""
        return all(self._find_scales(name) is not None for name, _ in parameter.parts)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The values that the tensor stands for."""
        if (tensor := self._stored.read(name, shape)).is_floating_point() and tensor.itemsize > 1:
            return tensor
        scales = self.scales(name, shape)
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(SCALE_BLOCK, 1)[:, : shape[1]]
        return self.codes(name, shape).float() * scales

    def codes(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self._stored.read(name, shape)).dtype != FP8:
            raise StartupError(f"{name} has scales, but holds {tensor.dtype} and not {FP8}")
        return tensor

    def scales(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """[rows, 1], or [rows, blocks of inputs]."""
        if (scales := self._find_scales(name)) is None:
            raise StartupError(f"{name} is quantised, but the checkpoint has no scales for it")
        if scales.numel() == 1 or scales.shape == (shape[0], 1):
            return scales.float().view(-1, 1).expand(shape[0], 1)
        if scales.shape != tuple(-(-size // SCALE_BLOCK) for size in shape):
            raise StartupError(f"{name} has shape {shape}, which scales of shape {tuple(scales.shape)} do not fit")
        return scales.float().repeat_interleave(SCALE_BLOCK, 0)[: shape[0]]

    def _find_scales(self, name: str) -> Tensor | None:
        return next((scales for end in SCALE_SUFFIXES if (scales := self._stored.find(name + end)) is not None), None)

"""Which class serves which checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec
from torch import Tensor

from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError
from ...kernels.batch import Batch
from ...kernels.interface import Backend
from ..weights import Weights
from .config import DecoderConfig
from .llama import Llama, LlamaConfig


class Model(Protocol):
    def forward(self, pool: Tensor, batch: Batch) -> Tensor: ...


class Family(NamedTuple):
    config: type[DecoderConfig]
    build: Callable[[Any, Weights, Backend, int], Model]


FAMILIES = {"LlamaForCausalLM": Family(LlamaConfig, Llama)}


def identify(checkpoint: Checkpoint) -> tuple[Family, DecoderConfig]:
    name, architecture = checkpoint.settings.model, (checkpoint.config.get("architectures") or ["unnamed"])[0]
    if (family := FAMILIES.get(architecture)) is None:
        raise StartupError(f"{name} is not supported: its architecture is {architecture}, not {' or '.join(FAMILIES)}")
    try:
        return family, msgspec.convert(checkpoint.config, family.config)
    except msgspec.ValidationError as error:
        raise StartupError(f"{name} has a config.json that is not supported: {error}") from None

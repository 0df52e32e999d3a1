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
from .gemma3 import Gemma3, Gemma3Config
from .llama import Llama, LlamaConfig
from .mistral import MistralConfig
from .qwen2 import Qwen2, Qwen2Config
from .qwen3 import Qwen3, Qwen3Config
from .qwen3_5 import Qwen35, Qwen35Config, Qwen35Moe, Qwen35MoeConfig
from .qwen3_moe import Qwen3Moe, Qwen3MoeConfig
from .smolvlm import SmolVlm, SmolVlmConfig


class Model(Protocol):
    def forward(self, pool: Tensor, batch: Batch) -> Tensor: ...


class Family(NamedTuple):
    config: type[DecoderConfig]
    build: Callable[[Any, Weights, Backend, int], Model]


FAMILIES = {
    "LlamaForCausalLM": Family(LlamaConfig, Llama),
    "MistralForCausalLM": Family(MistralConfig, Llama),
    "Qwen2ForCausalLM": Family(Qwen2Config, Qwen2),
    "Qwen3ForCausalLM": Family(Qwen3Config, Qwen3),
    "Qwen3MoeForCausalLM": Family(Qwen3MoeConfig, Qwen3Moe),
    "Gemma3ForCausalLM": Family(Gemma3Config, Gemma3),
    "Gemma3ForConditionalGeneration": Family(Gemma3Config, Gemma3),
    "Qwen3_5ForCausalLM": Family(Qwen35Config, Qwen35),
    "Qwen3_5ForConditionalGeneration": Family(Qwen35Config, Qwen35),
    "Qwen3_5MoeForCausalLM": Family(Qwen35MoeConfig, Qwen35Moe),
    "Qwen3_5MoeForConditionalGeneration": Family(Qwen35MoeConfig, Qwen35Moe),
    "Idefics3ForConditionalGeneration": Family(SmolVlmConfig, SmolVlm),
}


def identify(checkpoint: Checkpoint) -> tuple[Family, DecoderConfig]:
    name, architecture = checkpoint.settings.model, (checkpoint.config.get("architectures") or ["unnamed"])[0]
    if (family := FAMILIES.get(architecture)) is None:
        raise StartupError(f"{name} is not supported: its architecture is {architecture}, not {' or '.join(FAMILIES)}")
    try:
        return family, msgspec.convert(checkpoint.text_config, family.config)
    except msgspec.ValidationError as error:
        raise StartupError(f"{name} has a config.json that is not supported: {error}") from None

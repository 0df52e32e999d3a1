"""SmolVLM, whose architecture is Idefics3: a Llama that takes a vision tower's embeddings for its image tokens."""

from typing import Literal

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Backend
from ..vision.sight import Sight
from ..vision.tower import Tower, TowerConfig
from ..weights import Weights
from .config import Size
from .llama import Llama, LlamaConfig


class SmolVlmConfig(LlamaConfig, frozen=True, kw_only=True):
    model_type: Literal["llama"]  # the language model's
    vision_config: TowerConfig
    scale_factor: Size = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vision_config.patches_per_side % self.scale_factor:
            raise ValueError("scale_factor must divide the patches along a tile's side")


class SmolVlm(Llama):
    def __init__(self, config: SmolVlmConfig, weights: Weights, backend: Backend, max_model_len: int) -> None:
        super().__init__(config, weights, backend, max_model_len)
        if weights.ranks.leads:
            shape = config.vision_config, config.scale_factor, config.hidden_size
            self.sight = Sight(Tower(*shape, weights.within("model"), backend), backend)

    def embed(self, batch: Batch) -> Tensor:
        return self.sight.overlay(super().embed(batch))

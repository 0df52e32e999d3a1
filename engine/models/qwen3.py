"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from dataclasses import replace
from typing import TypeVar

from ..cache.groups import Group
from ..weights import Weights
from .config import Size
from .decoder import Decoder
from .layers import SelfAttention, load_head_norms
from .qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Size | None = 128


Config = TypeVar("Config", bound=Qwen3Config)


class Qwen3(Decoder[Config]):
    def load_mixer(self, weights: Weights, group: Group) -> SelfAttention:
        plain = SelfAttention.load(self.config, weights, group, self.rotary(self.config.rope))
        return replace(plain, norms=load_head_norms(self.config, weights))

"""Mistral is Llama, with a window on every layer in its first release."""

from ..cache.groups import Attention, Kind
from .config import Size
from .llama import LlamaConfig


class MistralConfig(LlamaConfig, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096
    layer_types: None = None

    @property
    def layer_kinds(self) -> list[Kind]:
        return [Attention(self.sliding_window)] * self.num_hidden_layers

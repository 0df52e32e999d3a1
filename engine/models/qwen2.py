"""Qwen2 and Qwen2.5: biases on queries, keys and values, and optionally a window on the upper layers."""

from ..cache.groups import Group, Kind
from ..weights import Weights
from .config import AttentionType, DecoderConfig, attention_kinds
from .decoder import Decoder
from .layers import SelfAttention, load_qkv


class Qwen2Config(DecoderConfig, frozen=True, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # despite its name, the first layer that has a window
    layer_types: list[AttentionType] | None = None
    dual_chunk_attention_config: None = None

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    @property
    def layer_kinds(self) -> list[Kind]:
        usual: list[AttentionType] = [
            "sliding_attention" if self.window and index >= self.max_window_layers else "full_attention"
            for index in range(self.num_hidden_layers)
        ]
        return attention_kinds(self.layer_types or usual, self.window)


class Qwen2(Decoder[Qwen2Config]):
    def load_mixer(self, weights: Weights, group: Group) -> SelfAttention:
        qkv = load_qkv(self.config, weights, bias=True)
        return SelfAttention.load(self.config, weights, group, self.rotary(self.config.rope), qkv)

"""Llama and the models that share its layout, such as SmolLM2."""

from ..cache.groups import Group
from ..weights import Weights
from .config import DecoderConfig
from .decoder import Decoder
from .layers import Mlp, SelfAttention


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    mlp_bias: bool = False


class Llama(Decoder[LlamaConfig]):
    def load_mixer(self, weights: Weights, group: Group) -> SelfAttention:
        return SelfAttention.load(self.config, weights, group, self.rotary(self.config.rope))

    def load_feed_forward(self, weights: Weights, index: int) -> Mlp:
        return Mlp.load(self.config, weights, self.load_norm(weights, "post_attention_layernorm"), self.config.mlp_bias)

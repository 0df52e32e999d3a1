"""Qwen3.5's text model, dense or with experts: gated delta nets, and gated full attention in every few layers.

Its rotary embedding has three axes, on which text has equal positions, so it is the usual one here.
"""

from dataclasses import replace
from typing import ClassVar, Literal, TypeVar

from ..cache.groups import Attention, Group, Kind, Recurrent
from ..weights import Turns, Weights
from .config import Size, Width
from .decoder import Decoder, Mixer
from .delta_net import DeltaConfig, GatedDeltaNet
from .layers import Norm, SelfAttention, load_head_norms
from .mixture import WIDTH_STEP, Mixture, check_experts


class Qwen35Config(DeltaConfig, frozen=True, kw_only=True):
    head_dim: Size | None = 256
    partial_rotary_factor: float = 0.25
    full_attention_interval: Size = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    attn_output_gate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_bias or not self.attn_output_gate:
            raise ValueError("attention_bias must be false, and attn_output_gate true")
        if Attention() not in self.layer_kinds:
            raise ValueError("layer_types must include full_attention")

    def _check_rope(self) -> None:
        if (self.head_size * self.rope.partial_rotary_factor) % 2:
            raise ValueError("partial_rotary_factor must leave an even number of dimensions")

    @property
    def layer_kinds(self) -> list[Kind]:
        if self.layer_types:
            return [Attention() if name == "full_attention" else self.state for name in self.layer_types]
        layers = range(1, self.num_hidden_layers + 1)
        return [self.state if number % self.full_attention_interval else Attention() for number in layers]


Config = TypeVar("Config", bound=Qwen35Config)


class Qwen35(Decoder[Config]):
    def load_mixer(self, weights: Weights, group: Group) -> Mixer:
        config, own = self.config, weights.within("self_attn")
        if isinstance(group.kind, Recurrent):
            return GatedDeltaNet.load(config, weights, group)
        hidden, dim = config.hidden_size, config.head_size
        # In q_proj, each head's queries are followed by its gates.
        both, keys = {"q_proj": 2 * config.num_attention_heads * dim}, config.kv_heads * dim
        qkv = own.matrix(both | {"k_proj": keys, "v_proj": keys}, hidden, turns=Turns(dim, 0))
        plain = SelfAttention.load(config, weights, group, self.rotary(config.rope), qkv)
        gates = own.matrix(both, hidden, turns=Turns(dim, 1))
        return replace(plain, norms=load_head_norms(config, weights, offset=1), gates=gates)

    def load_norm(self, weights: Weights, module: str) -> Norm:
        weight, epsilon = super().load_norm(weights, module)
        return Norm(weight + 1, epsilon)


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    intermediate_size: Width = 16  # absent, as no layer has a plain MLP
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size
    num_experts: Size
    num_experts_per_tok: Size

    mlp_widths: ClassVar = {"moe_intermediate_size": WIDTH_STEP, "shared_expert_intermediate_size": WIDTH_STEP}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_experts(self.hidden_size, self.moe_intermediate_size, self.num_experts, self.num_experts_per_tok)
        if self.shared_expert_intermediate_size != self.moe_intermediate_size:
            raise ValueError("shared_expert_intermediate_size must equal moe_intermediate_size")


class Qwen35Moe(Qwen35[Qwen35MoeConfig]):
    def load_feed_forward(self, weights: Weights, index: int) -> Mixture:
        config = self.config
        return Mixture.load(
            weights,
            self.load_norm(weights, "post_attention_layernorm"),
            config.hidden_size,
            config.moe_intermediate_size,
            routed=config.num_experts,
            chosen=config.num_experts_per_tok,
            renormalise=True,
            shared=True,
        )

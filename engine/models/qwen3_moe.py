"""Qwen3 with a mixture of experts in some or all layers."""

from typing import ClassVar

from ..cache.groups import Attention, Kind
from ..weights import Weights
from .config import Size
from .decoder import FeedForward
from .mixture import WIDTH_STEP, Mixture, check_experts
from .qwen3 import Qwen3, Qwen3Config


class Qwen3MoeConfig(Qwen3Config, frozen=True, kw_only=True):
    head_dim: Size | None = None
    moe_intermediate_size: Size
    num_experts: Size = 128
    num_local_experts: Size | None = None  # transformers 5's name for num_experts
    num_experts_per_tok: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    mlp_widths: ClassVar = Qwen3Config.mlp_widths | {"moe_intermediate_size": WIDTH_STEP}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_experts(self.hidden_size, self.moe_intermediate_size, self.experts, self.num_experts_per_tok)

    @property
    def experts(self) -> int:
        return self.num_local_experts or self.num_experts

    @property
    def layer_kinds(self) -> list[Kind]:
        return [Attention(self.window)] * self.num_hidden_layers


class Qwen3Moe(Qwen3[Qwen3MoeConfig]):
    def load_feed_forward(self, weights: Weights, index: int) -> FeedForward:
        config = self.config
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return super().load_feed_forward(weights, index)
        return Mixture.load(
            weights,
            self.load_norm(weights, "post_attention_layernorm"),
            config.hidden_size,
            config.moe_intermediate_size,
            routed=config.experts,
            chosen=config.num_experts_per_tok,
            renormalise=config.norm_topk_prob,
        )

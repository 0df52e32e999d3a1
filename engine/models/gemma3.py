"""Gemma 3's text model: mostly windowed layers, GELU, and a norm on each side of every sublayer.

Gemma scales its embeddings by sqrt(hidden_size). Here the residual stream stays that much smaller instead, which
only the norms on either side of it need to know.
"""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from ...kernels.interface import Backend, Matrix
from ..cache.groups import Attention, Group, Kind
from ..weights import Weights
from .config import AttentionType, DecoderConfig, Size, attention_kinds
from .decoder import Decoder
from .layers import Norm, Output, SelfAttention, load_head_norms
from .rotary import Rope


class Gemma3Config(DecoderConfig, frozen=True, kw_only=True):
    # Published multimodal checkpoints leave out whatever equals these defaults.
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Size = 256
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[AttentionType] | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention must be false")
        if self.local_rope.partial_rotary_factor != 1:
            raise ValueError("partial_rotary_factor must be 1")

    @property
    def rope(self) -> Rope:
        given = (self.rope_parameters or {}).get("full_attention") or {}
        return self._read_rope(given | (self.rope_scaling or {}), self.rope_theta)

    @property
    def local_rope(self) -> Rope:
        return self._read_rope((self.rope_parameters or {}).get("sliding_attention") or {}, self.rope_local_base_freq)

    @property
    def layer_kinds(self) -> list[Kind]:
        usual: list[AttentionType] = [
            "sliding_attention" if (index + 1) % self.sliding_window_pattern else "full_attention"
            for index in range(self.num_hidden_layers)
        ]
        return attention_kinds(self.layer_types or usual, self.sliding_window)


@dataclass(frozen=True)
class GeluMlp:
    norm: Norm
    gate: Matrix
    up: Matrix
    out: Output

    def add(self, ops: Backend, hidden: Tensor) -> Tensor:
        return self.out.add(ops, self._activate(ops, self.norm.apply(ops, hidden)), hidden)

    def _activate(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.gate(ops.linear(x, self.up), ops.linear(x, self.gate), "gelu")


class Gemma3(Decoder[Gemma3Config]):
    def load_mixer(self, weights: Weights, group: Group) -> SelfAttention:
        config = self.config
        rotary = self.rotary(config.rope if group.kind == Attention() else config.local_rope)
        plain = SelfAttention.load(config, weights, group, rotary)
        return replace(
            plain,
            norms=load_head_norms(config, weights, offset=1),
            scale=config.query_pre_attn_scalar**-0.5,
            out=self._output(plain.out, weights, "post_attention_layernorm"),
        )

    def load_feed_forward(self, weights: Weights, index: int) -> GeluMlp:
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        return GeluMlp(
            self.load_norm(weights, "pre_feedforward_layernorm"),
            weights.matrix({"mlp.gate_proj": inner}, hidden),
            weights.matrix({"mlp.up_proj": inner}, hidden),
            self._output(Output.load(weights, "mlp.down_proj", hidden, inner), weights, "post_feedforward_layernorm"),
        )

    def load_norm(self, weights: Weights, module: str) -> Norm:
        weight, epsilon = super().load_norm(weights, module)
        return Norm(weight + 1, epsilon / self.config.hidden_size)

    def _output(self, plain: Output, weights: Weights, module: str) -> Output:
        weight, epsilon = super().load_norm(weights, module)
        return plain._replace(norm=Norm((weight + 1) * self.config.hidden_size**-0.5, epsilon))

"""The config.json fields that decoder models share. A value outside a field's type is refused, never approximated."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ..cache.groups import Attention, CachePlan, Kind
from .rotary import Rope

Size = Annotated[int, Meta(gt=0)]
Width = Annotated[int, Meta(gt=0, multiple_of=16)]
AttentionType = Literal["full_attention", "sliding_attention"]


class DecoderConfig(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    # transformers 5 writes `dtype` and `rope_parameters`; earlier versions wrote the others.
    dtype: str | None = None
    torch_dtype: str | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False

    # What ranks divide: counts that follow the KV heads, and MLP widths with the step of each.
    head_counts: ClassVar[tuple[str, ...]] = ("num_attention_heads",)
    mlp_widths: ClassVar[dict[str, int]] = {"intermediate_size": 16}

    def __post_init__(self) -> None:
        if self.head_size % 16:
            raise ValueError(f"the head size, {self.head_size}, must be a multiple of 16")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if len(self.layer_kinds) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each of num_hidden_layers")
        self._check_rope()

    def _check_rope(self) -> None:
        if self.rope.partial_rotary_factor != 1:
            raise ValueError("partial_rotary_factor must be 1")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self._read_rope(self.rope_scaling or self.rope_parameters or {}, self.rope_theta)

    def _read_rope(self, given: dict[str, Any], theta: float) -> Rope:
        outer = {"rope_theta": theta, "partial_rotary_factor": self.partial_rotary_factor}
        return msgspec.convert(outer | {"rope_type": given.get("type", "default")} | given, Rope)

    @property
    def layer_kinds(self) -> list[Kind]:
        """What each layer keeps about a sequence."""
        return [Attention()] * self.num_hidden_layers

    def cache_plan(self, element_bytes: int) -> CachePlan:
        return CachePlan.build(self.layer_kinds, self.kv_heads, self.head_size, element_bytes)


def attention_kinds(layer_types: list[AttentionType], window: int | None) -> list[Kind]:
    if window is None and "sliding_attention" in layer_types:
        raise ValueError("layer_types has sliding_attention, but there is no sliding_window in use")
    return [Attention(window if name == "sliding_attention" else None) for name in layer_types]

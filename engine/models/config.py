"""The config.json fields that decoder models share. A value outside a field's type is refused, never approximated."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..cache.groups import Attention, Kind
from .rotary import Rope

Size = Annotated[int, Meta(gt=0)]
Width = Annotated[int, Meta(gt=0, multiple_of=16)]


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
    quantization_config: None = None
    # transformers 5 writes `dtype` and `rope_parameters`; earlier versions wrote the others.
    dtype: str | None = None
    torch_dtype: str | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0

    def __post_init__(self) -> None:
        if self.head_size % 16:
            raise ValueError(f"the head size, {self.head_size}, must be a multiple of 16")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        _ = self.rope

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def rope(self) -> Rope:
        given = self.rope_scaling or self.rope_parameters or {}
        outer = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        return msgspec.convert(outer | {"rope_type": given.get("type", "default")} | given, Rope)

    @property
    def layer_kinds(self) -> list[Kind]:
        """What each layer keeps about a sequence."""
        return [Attention()] * self.num_hidden_layers

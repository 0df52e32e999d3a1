"""Llama and the models that share its layout, such as SmolLM2."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Backend, Matrix
from ..weights import Weights
from .config import DecoderConfig
from .rotary import rotary_table


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


def load_layer(config: LlamaConfig, weights: Weights) -> Layer:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    attention, mlp = weights.within("self_attn"), weights.within("mlp")
    return Layer(
        attention_norm=weights.vector("input_layernorm", hidden),
        qkv=attention.matrix({"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden, config.attention_bias),
        attention_out=attention.matrix({"o_proj": hidden}, queries, config.attention_bias),
        mlp_norm=weights.vector("post_attention_layernorm", hidden),
        gate_up=mlp.matrix({"gate_proj": inner, "up_proj": inner}, hidden, config.mlp_bias, gated=True),
        down=mlp.matrix({"down_proj": hidden}, inner, config.mlp_bias),
    )


class Llama:
    def __init__(self, config: LlamaConfig, weights: Weights, backend: Backend, max_model_len: int) -> None:
        vocab, hidden = config.vocab_size, config.hidden_size
        self.config, self.backend = config, backend
        self.embedding = weights.matrix({"model.embed_tokens": vocab}, hidden)
        self.layers = [load_layer(config, weights.within(f"model.layers.{i}")) for i in range(config.num_hidden_layers)]
        self.final_norm = weights.vector("model.norm", hidden)
        self.head = self.embedding if config.tie_word_embeddings else weights.matrix({"lm_head": vocab}, hidden)
        self.rotary = rotary_table(config.rope, config.head_size, max_model_len).to(backend.device)

    def forward(self, pool: Tensor, batch: Batch) -> Tensor:
        """Writes the batch's KV, and returns logits for its output rows."""
        ops, epsilon, scale = self.backend, self.config.rms_norm_eps, self.config.head_size**-0.5
        hidden, tiles = ops.embed(batch.tokens, self.embedding), batch.tiles
        for layer, pages in zip(self.layers, pool, strict=True):
            qkv = ops.linear(ops.norm(hidden, layer.attention_norm, epsilon), layer.qkv)
            queries = ops.rotate_and_cache(qkv, self.rotary, pages, batch)
            if layer is self.layers[-1]:
                # All KV is written now, so only the rows that need logits go on.
                hidden, queries = ops.select(hidden, batch.output_rows), ops.select(queries, batch.output_rows)
                tiles = batch.output_tiles
            hidden = ops.linear(ops.attend(queries, pages, tiles, batch.blocks, scale), layer.attention_out, hidden)
            inner = ops.linear(ops.norm(hidden, layer.mlp_norm, epsilon), layer.gate_up)
            hidden = ops.linear(inner, layer.down, hidden)
        return ops.logits(ops.norm(hidden, self.final_norm, epsilon), self.head)

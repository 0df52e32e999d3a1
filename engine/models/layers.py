"""The layers that most families are made of."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Backend, HeadNorms, Matrix
from ..cache.groups import Attention, Group
from ..parallel.ranks import Ranks
from ..weights import Weights
from .config import DecoderConfig


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    def apply(self, ops: Backend, hidden: Tensor) -> Tensor:
        return ops.norm(hidden, self.weight, self.epsilon)


class Output(NamedTuple):
    """The product that returns to the residual stream. Each rank has some of its inputs, and so a term of its sum."""

    matrix: Matrix
    ranks: Ranks
    norm: Norm | None = None

    @classmethod
    def load(cls, weights: Weights, module: str, outputs: int, inputs: int, bias: bool = False) -> Self:
        return cls(weights.matrix({module: outputs}, inputs, bias and weights.ranks.leads), weights.ranks)

    def add(self, ops: Backend, x: Tensor, hidden: Tensor) -> Tensor:
        matrix, ranks, norm = self
        if norm is None:
            return ranks.total(ops, ops.linear(x, matrix, ranks.once(ops, hidden)))
        return ops.add_norm(ranks.total(ops, ops.linear(x, matrix)), *norm, hidden)


@dataclass(frozen=True)
class SelfAttention:
    qkv: Matrix
    out: Output
    rotary: Tensor
    scale: float
    window: int | None
    norms: HeadNorms | None = None
    gates: Matrix | None = None  # whose sigmoid scales the result

    @classmethod
    def load(
        cls, config: DecoderConfig, weights: Weights, group: Group, rotary: Tensor, qkv: Matrix | None = None
    ) -> Self:
        assert isinstance(group.kind, Attention)
        bias, queries = config.attention_bias, config.num_attention_heads * config.head_size
        out = Output.load(weights, "self_attn.o_proj", config.hidden_size, queries, bias)
        return cls(qkv or load_qkv(config, weights, bias), out, rotary, config.head_size**-0.5, group.kind.window)

    def mix(self, ops: Backend, x: Tensor, pages: Tensor, batch: Batch, only_outputs: bool) -> Tensor:
        queries = ops.rotate_and_cache(ops.linear(x, self.qkv), self.rotary, pages, batch, self.norms)
        if only_outputs:
            queries = ops.select(queries, batch.output_rows)
        tiles = batch.output_tiles if only_outputs else batch.tiles
        attended = ops.attend(queries, pages, tiles, batch.blocks, self.scale, self.window)
        if self.gates is None:
            return attended
        gates = ops.linear(ops.select(x, batch.output_rows) if only_outputs else x, self.gates)
        return ops.gate(attended, gates, "sigmoid")


def load_qkv(config: DecoderConfig, weights: Weights, bias: bool) -> Matrix:
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    modules = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    return weights.within("self_attn").matrix(modules, config.hidden_size, bias)


def load_head_norms(config: DecoderConfig, weights: Weights, offset: float = 0) -> HeadNorms:
    query, key = (weights.vector(f"self_attn.{name}", config.head_size) + offset for name in ("q_norm", "k_norm"))
    return HeadNorms(query, key, config.rms_norm_eps)


@dataclass(frozen=True)
class Mlp:
    norm: Norm
    gate_up: Matrix
    down: Output

    @classmethod
    def load(cls, config: DecoderConfig, weights: Weights, norm: Norm, bias: bool = False) -> Self:
        hidden, inner, mlp = config.hidden_size, config.intermediate_size, weights.within("mlp")
        gate_up = mlp.matrix({"gate_proj": inner, "up_proj": inner}, hidden, bias, gated=True)
        return cls(norm, gate_up, Output.load(mlp, "down_proj", hidden, inner, bias))

    def add(self, ops: Backend, hidden: Tensor) -> Tensor:
        inner = ops.linear(self.norm.apply(ops, hidden), self.gate_up)
        return self.down.add(ops, inner, hidden)

"""A SigLIP vision transformer and the projection after it: one tile in, its tokens' embeddings out.

Every tile runs alone, in one shape, so its result depends on nothing else in the step.
"""

import math
from array import array
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.batch import BatchBuffers, Span
from ...kernels.interface import Backend, Matrix
from ..models.config import Size, Width
from ..protocol.keys import BLOCK_SIZE
from ..weights import Weights
from .pixels import Tile

MOST_GROUPED = 64  # patches that attend together


class TowerConfig(Struct, frozen=True, kw_only=True):
    hidden_size: Width = 1152
    intermediate_size: Width = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    def __post_init__(self) -> None:
        if self.hidden_size % (16 * self.num_attention_heads):
            raise ValueError("the vision tower's head size must be a multiple of 16")
        if self.patch_size % 4 or self.image_size % (4 * self.patch_size):
            raise ValueError("patch_size, and the patches along a tile's side, must be multiples of 4")

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


class FullAttention:
    """Every patch sees every other, through the causal, paged attention that back ends have.

    Keys and values are cached unrotated. A group of patches then poses as the query heads of one token at the last
    position, from which all of them are visible.
    """

    def __init__(self, patches: int, heads: int, head_size: int, backend: Backend) -> None:
        self._backend, self._heads, self._head_size = backend, heads, head_size
        self._group = math.gcd(patches, MOST_GROUPED)
        blocks, groups = array("i", range(patches // BLOCK_SIZE)), patches // self._group
        self._pages = backend.new_pool(1, heads, len(blocks), BLOCK_SIZE, head_size)[0]
        self._no_rotation = torch.tensor([1.0, 0.0], device=backend.device).repeat_interleave(head_size // 2)
        self._no_rotation = self._no_rotation.repeat(patches, 1)
        self._written, self._asking = (
            BatchBuffers(patches, groups * len(blocks), BLOCK_SIZE, backend.tile_rows, backend.device).fill(spans)
            for spans in ([Span([0] * patches, 0, blocks, 0)], [Span([0], patches - 1, blocks, 0)] * groups)
        )

    def __call__(self, qkv: Tensor) -> Tensor:
        ops, group, heads, size = self._backend, self._group, self._heads, self._head_size
        queries = ops.rotate_and_cache(qkv, self._no_rotation, self._pages, self._written)
        grouped = queries.view(-1, group, heads, size).transpose(1, 2).flatten(1)
        mixed = ops.attend(grouped, self._pages, self._asking.tiles, self._asking.blocks, size**-0.5)
        return mixed.view(-1, heads, group, size).transpose(1, 2).reshape(queries.shape)


class Tower:
    def __init__(self, config: TowerConfig, merged: int, width: int, weights: Weights, backend: Backend) -> None:
        """A square of `merged` by `merged` patches makes one token, `width` wide."""
        hidden, patch, patches = config.hidden_size, config.patch_size, config.patches_per_side**2
        self.side, self.tokens, self.width = config.image_size, patches // merged**2, width
        self._config, self._merged, self._backend = config, merged, backend
        weights = weights.unquantized()
        vision = weights.within("vision_model")
        stem = vision.within("embeddings.patch_embedding")
        # A convolution whose stride is its size is a matrix product.
        kernel = stem.tensor("weight", hidden, 3, patch, patch).reshape(-1, 3 * patch**2)
        self._stem = Matrix(backend.pack(kernel), hidden, bias=stem.tensor("bias", hidden))
        self._positions = vision.matrix({"embeddings.position_embedding": patches}, hidden)
        self._order = torch.arange(patches, dtype=torch.int32, device=backend.device)
        self._layers = [_layer(config, vision.within(f"encoder.layers.{i}")) for i in range(config.num_hidden_layers)]
        self._final_norm = _norm(config, vision.within("post_layernorm"))
        self._projection = weights.matrix({"connector.modality_projection.proj": width}, hidden * merged**2)
        heads = config.num_attention_heads
        self._attend = FullAttention(patches, heads, hidden // heads, backend)

    def encode(self, tile: Tile, levels: NDArray[np.float32]) -> Tensor:
        """[tokens, width] float32. `levels` are those of `pixels.levels`."""
        ops, side, patch = self._backend, self._config.patches_per_side, self._config.patch_size
        channels = np.stack([level.take(tile[:, :, channel]) for channel, level in enumerate(levels)])
        patches = channels.reshape(3, side, patch, side, patch).transpose(1, 3, 0, 2, 4).reshape(side * side, -1)
        hidden = ops.linear(ops.upload(patches).to(ops.dtype), self._stem, ops.embed(self._order, self._positions))
        ones = hidden.new_ones(len(hidden), self._config.intermediate_size)  # gating these leaves the plain GELU
        for layer in self._layers:
            qkv = ops.linear(ops.layer_norm(hidden, *layer.attention_norm), layer.qkv)
            hidden = ops.linear(self._attend(qkv), layer.attention_out, hidden)
            inner = ops.linear(ops.layer_norm(hidden, *layer.mlp_norm), layer.up)
            hidden = ops.linear(ops.gate(ones, inner, "gelu"), layer.down, hidden)
        across = side // self._merged
        squares = ops.layer_norm(hidden, *self._final_norm).view(across, self._merged, across, -1).transpose(1, 2)
        return ops.logits(squares.reshape(self.tokens, -1), self._projection)


def _layer(config: TowerConfig, weights: Weights) -> Layer:
    hidden, inner, attention = config.hidden_size, config.intermediate_size, weights.within("self_attn")
    return Layer(
        attention_norm=_norm(config, weights.within("layer_norm1")),
        qkv=attention.matrix({"q_proj": hidden, "k_proj": hidden, "v_proj": hidden}, hidden, bias=True),
        attention_out=attention.matrix({"out_proj": hidden}, hidden, bias=True),
        mlp_norm=_norm(config, weights.within("layer_norm2")),
        up=weights.matrix({"mlp.fc1": inner}, hidden, bias=True),
        down=weights.matrix({"mlp.fc2": hidden}, inner, bias=True),
    )


def _norm(config: TowerConfig, module: Weights) -> Norm:
    size = config.hidden_size
    return Norm(module.tensor("weight", size), module.tensor("bias", size), config.layer_norm_eps)

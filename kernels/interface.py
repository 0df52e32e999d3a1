"""What a model and an engine may ask of a device.

Activations are [rows, width] tensors whose dtype is the back end's own affair: a model only passes them from one
operation to the next. Widths and head sizes are multiples of 16; the vocabulary may have any size.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .batch import Batch, BatchBuffers

DELTA_TAPS = 4  # of a delta net's convolution
Activation = Literal["gelu", "sigmoid"]
GELU_TERMS = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)  # gelu(x) = x * sigmoid(a * x + b * x**3)
Scheme = Literal["int8", "fp8", "int6"]
WEIGHT_BITS: dict[Scheme, int] = {"int8": 8, "fp8": 8, "int6": 6}
SCALE_BLOCK = 128  # inputs that share a scale, where a row of FP8 weights has more than one


class Quantized(NamedTuple):
    """A matrix in few bits, laid out as the back end likes. FP8 is as published: a row of each for each output."""

    codes: Tensor
    scales: Tensor  # float32


@dataclass(frozen=True)
class Matrix:
    """A linear layer's parameters. A gated one holds gate rows, then up rows, and computes silu(gate) * up."""

    weight: Tensor  # from `Backend.pack`
    outputs: int  # the result's width: half the rows, if gated
    gated: bool = False
    bias: Tensor | None = None  # float32, a value for each row of the unpacked weight
    quantized: Quantized | None = None  # products use it in place of `weight`, which then only a table needs


class HeadNorms(NamedTuple):
    """RMS norms of each query head and each key head, applied before rotation."""

    query: Tensor  # [head_dim] float32
    key: Tensor  # [head_dim] float32
    epsilon: float


class DeltaNet(NamedTuple):
    """A gated delta net's parameters, all float32. Every head has one size, a power of two.

    A row of its input holds queries, keys and values (the convolved channels), output gates as wide as the values,
    then a write strength for each value head, then a pace for each.
    """

    taps: Tensor  # [DELTA_TAPS, channels], oldest input first
    rates: Tensor  # [value_heads]: a state is scaled by exp(rate * softplus(pace + bias)) at each token
    biases: Tensor  # [value_heads]
    norm: Tensor  # [head size]
    epsilon: float
    key_heads: int
    value_heads: int
    state_blocks: int

    @property
    def channels(self) -> int:
        return self.taps.shape[1]


@dataclass(frozen=True)
class Experts:
    """Gated MLPs without biases. Each matrix stacks all the experts' rows; widths are multiples of 64."""

    gate_up: Matrix
    down: Matrix
    routed: int
    chosen: int  # for each row: those with the highest scores, and the lowest index among equals
    renormalise: bool  # whether shares are a softmax over the chosen experts' scores, or over all
    shared: bool  # whether one more expert takes every row, with the sigmoid of its score as its share

    @property
    def count(self) -> int:
        return self.routed + self.shared

    @property
    def per_row(self) -> int:
        return self.chosen + self.shared


class Draws(NamedTuple):
    """How to sample each row of logits.

    Temperature 0 takes the largest logit, and the lowest id among equals. Otherwise logits are divided by the
    temperature and filtered by top-k, then top-p over what is left, then min-p; tokens that tie at a cut all stay.
    The winner has the largest scaled logit plus `reference.gumbel_noise(key, token)`.
    """

    temperature: Tensor  # [rows] float32
    top_k: Tensor  # [rows] int32; 0 keeps every token
    top_p: Tensor  # [rows] float32
    min_p: Tensor  # [rows] float32
    keys: Tensor  # [rows] int64
    allowed: Tensor | None = None  # [rows, ceil(vocabulary / 32)] int32; token t may win if bit t % 32 of word t // 32


class Scores(NamedTuple):
    chosen: Tensor  # [rows] float32
    top_ids: Tensor  # [rows, top] int64, likeliest first and the lowest id among equals
    top_values: Tensor  # [rows, top] float32


class Download:
    """Host tensors. A device that works behind the host's back returns a subclass, whose tensors are yet to fill."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors

    def ready(self) -> bool:
        return True

    def wait(self) -> list[Tensor]:
        return self._tensors


class Backend(ABC):
    device: torch.device
    dtype: torch.dtype  # of weights
    arithmetic: str  # equal names promise equal bits
    kv_format: str  # names the order of elements in a page
    weight_format: str | None = None  # names what `pack` makes, if that is worth keeping on disk and mapping
    schemes: tuple[Scheme, ...] = ()  # what `quantize` can make
    tile_rows: int  # most tokens in one of a batch's tiles
    asynchronous = False  # whether operations return before they are done, so that the host can plan the next step
    neighbourhood: str | None = None  # back ends with equal names can pass pages by handle instead of by value

    @property
    def kv_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def local(self) -> "Backend":
        """This process's device alone, where a back end stands for several."""
        return self

    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        """Turns a [rows, inputs] host tensor into a `Matrix.weight`."""
        return weight.to(self.device, self.dtype)

    def quantize(self, weight: Tensor, gated: bool, scheme: Scheme) -> Quantized:
        """Turns a [rows, inputs] host tensor into a `Matrix.quantized`."""
        raise ValueError(f"this back end has no {scheme} products")

    def new_pool(self, layers: int, kv_heads: int, blocks: int, block_size: int, head_dim: int) -> Tensor:
        """Each [block_size, head_dim] page, keys then values, is ordered as `kv_format` says.

        Slots that a sequence has not written may hold anything, NaN included, and must not reach a result.
        """
        return torch.empty(layers, kv_heads, blocks, 2, block_size, head_dim, dtype=self.kv_dtype, device=self.device)

    def upload(self, values: NDArray[np.generic]) -> Tensor:
        """The device's copy, made without waiting for the device."""
        return torch.from_numpy(values)

    def download(self, tensors: list[Tensor]) -> Download:
        """Ready once these tensors, and all operations before them, are. There may be none."""
        return Download(tensors)

    def gather(self, pool: Tensor, blocks: Tensor) -> Tensor:
        """A contiguous host copy of `pool[:, :, blocks]`; `blocks` is an int64 host tensor."""
        return torch.from_numpy(_as_bytes(pool).take(blocks.numpy(), 2)).view(pool.dtype)

    def scatter(self, pool: Tensor, blocks: Tensor, pages: Tensor) -> None:
        """The inverse of `gather`."""
        _as_bytes(pool)[:, :, blocks.numpy()] = _as_bytes(pages)

    def export_pages(self, layers: Tensor, blocks: Tensor, by_handle: bool) -> Download:
        """One uint8 tensor: what `gather` gives for `layers`, a slice of the pool, or a handle to that.

        It is ready as soon as the latest run has written those layers. Later runs may overwrite the blocks at once.
        """
        return Download([self.gather(layers, blocks).view(torch.uint8).flatten()])

    def import_pages(self, layers: Tensor, blocks: Tensor, data: Tensor, by_handle: bool) -> None:
        """Writes what another back end exported, for later runs to see. Raises ValueError if it is not that."""
        if by_handle:
            raise ValueError("this back end takes no handles")
        self.scatter(layers, blocks, as_pages(data, layers, blocks))

    def prepare(self, forward: Callable[[Batch], Tensor], buffers: BatchBuffers, rows: int, outputs: int) -> None:  # noqa: B027
        """Readies `run` for batches up to these sizes. It may write anywhere in the pool, which is still unused."""

    def run(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """`forward(batch)`, valid until the next run.

        A back end may record the operations once and replay them, so `forward` must do nothing but call the
        operations below, and the batch must come from one `BatchBuffers`.
        """
        return forward(batch)

    @property
    def crowded(self) -> bool:
        """Whether the last run had to leave part of the device to another worker."""
        return False

    @property
    def quiet(self) -> bool:
        """Whether no other worker is using the device, once this one rests."""
        return True

    def touch(self, pages: Tensor) -> Iterator[bool]:
        """Has the system provide the memory behind some of a pool's blocks, a little for each item."""
        return iter(())

    def rest(self) -> None:  # noqa: B027
        """Says that no run will follow at once, so that other workers may use the device."""

    def modify(self, x: Tensor, change: Callable[[Tensor], object]) -> Tensor:
        """`x`, once `change` has overwritten its rows. It may do only what a CUDA graph can replay."""
        change(x)
        return x

    def overlay(self, hidden: Tensor, embeddings: Tensor, chosen: Tensor) -> Tensor:
        """`embed`'s result, which may be overwritten, with the rows of float32 `embeddings` where `chosen` is not 0.

        `chosen` is int32. Both may have more rows than `hidden`.
        """
        rows = len(hidden)
        return torch.where(chosen[:rows, None] != 0, embeddings[:rows].to(hidden.dtype), hidden)

    def layer_norm(self, hidden: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        """Like `norm`, but about each row's mean; `weight` and `bias` are float32."""
        return functional.layer_norm(hidden.float(), weight.shape, weight, bias, epsilon).to(hidden.dtype)

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """Rows of `table`, as the start of the residual stream."""

    @abstractmethod
    def norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """RMS norm of the residual stream; `weight` is float32."""

    @abstractmethod
    def add_norm(self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor) -> Tensor:
        """`residual`, which may be overwritten, plus the RMS norm of a `linear`'s result."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """`x * activation(gates)`, for a `linear` to take. `gates` comes from a `linear`."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """`x` comes from `norm`, `attend` or a gated `linear`. A `residual` is added, and may be overwritten."""

    @abstractmethod
    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`linear` with a float32 result, whose rows may be strided."""

    @abstractmethod
    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """A copy of `x[rows]`; there may be no rows."""

    @abstractmethod
    def rotate_and_cache(
        self, qkv: Tensor, rotary: Tensor, pages: Tensor, batch: Batch, norms: HeadNorms | None = None
    ) -> Tensor:
        """Rotates queries and keys, writes keys and values to `batch.slots` of `pages`, and returns the queries.

        `rotary` is [positions, width] float32, cosines then sines. The first `width` dimensions of a head rotate,
        i pairing with i + width / 2. `pages` is one layer of the pool.
        """

    @abstractmethod
    def attend(
        self, queries: Tensor, pages: Tensor, tiles: Tensor, blocks: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        """Causal grouped-query attention of each tile's rows over its sequence's blocks.

        With a `window`, a token sees itself and the window - 1 before it. Entries of `blocks` that lie wholly before
        a tile's window are valid block numbers, whose pages may hold anything.
        """

    @abstractmethod
    def delta_net(self, x: Tensor, net: DeltaNet, pages: Tensor, batch: Batch) -> Tensor:
        """Scans each of `batch.runs`, and returns every row's outputs for a `linear` to take.

        A run's table lists `net.state_blocks` blocks to read its state from, unless it starts at position 0, then as
        many to write the state to as it is after the rows to keep, unless there are none.
        """

    @abstractmethod
    def mix_experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor) -> Tensor:
        """Adds each row's experts, in index order, to `residual`, which may be overwritten. `scores` are `logits`."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """[rows] int64 ids, always within the vocabulary. `logits` may hold -inf, and is left as it is."""

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        """Log-probabilities of int64 `tokens`, one a row, and of each row's `top` likeliest."""


def as_pages(data: Tensor, layers: Tensor, blocks: Tensor) -> Tensor:
    """Bytes as `gather` would shape them. Raises ValueError if there are too many or too few."""
    shape = (*layers.shape[:2], len(blocks), *layers.shape[3:])
    if len(data) != math.prod(shape) * layers.dtype.itemsize:
        raise ValueError(f"{len(data)} bytes are not the pages of {len(blocks)} blocks")
    return data.view(layers.dtype).view(shape)


def _as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """NumPy moves a page with one memcpy, several times as fast as torch's indexing."""
    return tensor.view(torch.uint8).numpy()

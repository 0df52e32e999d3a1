"""The GPU back end. Activations have the weights' dtype, and operations return before they are done."""

import secrets
import weakref
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.knobs
from numpy.typing import NDArray
from torch import Tensor

from ..batch import Batch, BatchBuffers
from ..interface import (
    Activation,
    Backend,
    DeltaNet,
    Download,
    Draws,
    Experts,
    HeadNorms,
    Matrix,
    Quantized,
    Scheme,
    Scores,
)
from . import activations, attention, paging, products, quantization, sampling
from .activations import Norm
from .delta import delta_net
from .driver import Driver
from .experts import mix_experts
from .graphs import Graphs, ragged
from .multiplier import Multiplier
from .traffic import Traffic

KERNEL_VERSION = 3  # goes up with any change to the bits of a reproducible result


class GpuBackend(Backend):
    asynchronous = True
    schemes = tuple(quantization.CODES)
    tile_rows = attention.TILE_ROWS

    def __init__(
        self, dtype: torch.dtype, driver: Driver, kv_dtype: torch.dtype | None = None, reproducible: bool = False
    ) -> None:
        self.dtype, self.device, self._kv_dtype = dtype, driver.device, kv_dtype or dtype
        self.driver, self._reproducible = driver, reproducible
        self._traffic, self.multiplier = Traffic(driver), Multiplier(driver, reproducible)
        self._graphs: Graphs | None = None
        self._eager = self._in_forward = False
        self._owed: tuple[weakref.ref[Tensor], Norm] | None = None

        self.kv_format = "token-major" if self._kv_dtype == dtype else f"token-major {self._kv_dtype}"
        self.neighbourhood = driver.host if self._traffic.outbox else None
        # Bits that depend on the batch equal no other worker's, so they get a name of their own.
        promise = f"reproducible {KERNEL_VERSION}" if reproducible else f"not reproducible {secrets.token_hex(4)}"
        self.arithmetic = f"triton {triton.__version__} on {driver.card.name} ({promise})"
        triton.knobs.language.default_fp_fusion = True  # the default differs between Triton's versions
        # No TF32, and cuBLAS keeps partial sums in float32.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    @property
    def kv_dtype(self) -> torch.dtype:
        return self._kv_dtype

    def quantize(self, weight: Tensor, gated: bool, scheme: Scheme) -> Quantized:
        return quantization.quantize(weight.to(self.device), scheme)

    def upload(self, values: NDArray[np.generic]) -> Tensor:
        return self._traffic.upload(torch.from_numpy(values))

    def download(self, tensors: list[Tensor]) -> Download:
        return self._traffic.download(tensors)

    def gather(self, pool: Tensor, blocks: Tensor) -> Tensor:
        (data,) = self.export_pages(pool, blocks, by_handle=False).wait()
        return data.view(pool.dtype).view(*pool.shape[:2], len(blocks), *pool.shape[3:])

    def scatter(self, pool: Tensor, blocks: Tensor, pages: Tensor) -> None:
        self.import_pages(pool, blocks, pages.contiguous().view(torch.uint8).flatten(), by_handle=False)

    def export_pages(self, layers: Tensor, blocks: Tensor, by_handle: bool) -> Download:
        return self._traffic.export_pages(layers, blocks, by_handle)

    def import_pages(self, layers: Tensor, blocks: Tensor, data: Tensor, by_handle: bool) -> None:
        self._traffic.import_pages(layers, blocks, data, by_handle)

    def prepare(self, forward: Callable[[Batch], Tensor], buffers: BatchBuffers, rows: int, outputs: int) -> None:
        buffers.send_with(self.driver.send)
        self.multiplier.measuring = self._in_forward = True
        # The largest step shows at once whether memory suffices, and the others reach each shape of product.
        for size in {min(rows, most) for most in (rows, products.MANY_ROWS, products.SOME_ROWS, products.FEW_ROWS)} - {
            1
        }:
            forward(buffers.padded(ragged(size, size, outputs)))
        self._graphs = Graphs(self.driver, forward, buffers, rows, outputs)
        self.multiplier.measuring = self._in_forward = False

    def run(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        self._traffic.begin_writes()
        self._traffic.inbox.close_idle()
        self._in_forward = True
        try:
            logits = self._graphs.replay(forward, batch) if self._graphs else None
            if logits is None:
                self._eager = True
                logits = forward(batch)
                self._settle()
            return logits
        finally:
            self._eager = self._in_forward = False

    def rest(self) -> None:
        self._traffic.inbox.close_idle()

    def modify(self, x: Tensor, change: Callable[[Tensor], object]) -> Tensor:
        self._settle()
        return super().modify(x, change)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return self.select(table.weight, tokens)

    def norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """In a forward pass of a few rows the result is only owed, in case the next product can do without it."""
        self._settle()
        norm, result = Norm(hidden, weight, epsilon), torch.empty_like(hidden)
        if not (self._in_forward and self.multiplier.may_fuse(hidden)):
            return activations.norm(norm, result)
        self._owed = weakref.ref(result), norm
        return result

    def add_norm(self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor) -> Tensor:
        self._settle()
        return activations.norm(Norm(x, weight, epsilon), residual, add=True)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return activations.gate(x, gates, activation)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        return self.multiplier.multiply(self._operand(x, residual), matrix, residual, self.dtype)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.multiplier.multiply(self._operand(x, None), matrix, None, torch.float32)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        self._settle()
        return x.index_select(0, rows)

    def rotate_and_cache(
        self, qkv: Tensor, rotary: Tensor, pages: Tensor, batch: Batch, norms: HeadNorms | None = None
    ) -> Tensor:
        queries = paging.rotate_and_cache(qkv, rotary, pages, batch, norms)
        self._wrote(pages)
        return queries

    def attend(
        self, queries: Tensor, pages: Tensor, tiles: Tensor, blocks: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        return attention.attend(queries, pages, tiles, blocks, scale, window, self.driver.card, self._reproducible)

    def delta_net(self, x: Tensor, net: DeltaNet, pages: Tensor, batch: Batch) -> Tensor:
        result = delta_net(x, net, pages, batch)
        self._wrote(pages)
        return result

    def mix_experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor) -> Tensor:
        self._settle()
        return mix_experts(x, scores, experts, residual)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.sample(logits, draws)

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        return sampling.score(logits, tokens, top)

    def _wrote(self, pages: Tensor) -> None:
        """Cache groups share the pool's layers, and the last write to one is the one that counts."""
        if self._eager:  # a graph's step is short, so its layers leave together
            self._traffic.wrote(pages)

    def _operand(self, x: Tensor, residual: Tensor | None) -> Tensor | Norm:
        """A product that overwrites a residual might overwrite what the norm is made from, so it fuses none."""
        if self._owed is not None and self._owed[0]() is x and residual is None:
            return self._owed[1]
        self._settle()
        return x

    def _settle(self) -> None:
        """Computes the norm that is owed, if the model still holds its result."""
        if self._owed is not None and (result := self._owed[0]()) is not None:
            activations.norm(self._owed[1], result)
        self._owed = None

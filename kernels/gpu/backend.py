"""The GPU back end: Triton kernels around cuBLAS products. Activations have the weights' dtype."""

import torch
import triton
import triton.knobs
from torch import Tensor

from ..batch import Batch
from ..interface import Backend, Draws, Matrix, Scores
from . import activations, attention, paging, sampling

# With two processors, small batches are split and larger ones are not, as on a GPU.
INTERPRETER = attention.Card("interpreter", processors=2, generation=9)


class GpuBackend(Backend):
    """Under TRITON_INTERPRET=1 the device is the CPU."""

    kv_format = "token-major"
    tile_rows = attention.TILE_ROWS

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self.card = dtype, device, INTERPRETER
        if device.type == "cuda":
            if device.index is not None:
                torch.cuda.set_device(device)  # Triton launches on the current device, wherever its arguments are
            properties = torch.cuda.get_device_properties(device)
            self.card = attention.Card(properties.name, properties.multi_processor_count, properties.major)
        self.arithmetic = f"triton {triton.__version__}, torch {torch.__version__}, {self.card.name}"
        triton.knobs.language.default_fp_fusion = True  # the default differs between Triton's versions
        # No TF32, and cuBLAS keeps partial sums in float32.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def new_pool(self, layers: int, kv_heads: int, blocks: int, block_size: int, head_dim: int) -> Tensor:
        pool = super().new_pool(layers, kv_heads, blocks, block_size, head_dim)
        # Compiles both copies now, rather than during the first transfer.
        first = torch.zeros(1, dtype=torch.int64)
        self.scatter(pool, first, self.gather(pool, first))
        return pool

    def gather(self, pool: Tensor, blocks: Tensor) -> Tensor:
        return paging.gather(pool, blocks)

    def scatter(self, pool: Tensor, blocks: Tensor, pages: Tensor) -> None:
        paging.scatter(pool, blocks, pages)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return self.select(table.weight, tokens)

    def norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return activations.norm(hidden, weight, epsilon)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if residual is not None and matrix.bias is None and not matrix.gated:
            return residual.addmm_(x, matrix.weight.T)  # cuBLAS adds in its epilogue, and rounds once
        result = torch.mm(x, matrix.weight.T)
        if matrix.bias is not None:
            result += matrix.bias
        if matrix.gated:
            result = activations.gate(result)
        return result if residual is None else residual.add_(result)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.is_cpu or x.dtype == torch.float32:  # torch has no widening product on the CPU
            result = torch.mm(x.float(), matrix.weight.float().T)
        else:
            result = torch.mm(x, matrix.weight.T, out_dtype=torch.float32)
        return result if matrix.bias is None else result.add_(matrix.bias)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def rotate_and_cache(self, qkv: Tensor, rotary: Tensor, pages: Tensor, batch: Batch) -> Tensor:
        return paging.rotate_and_cache(qkv, rotary, pages, batch)

    def attend(self, queries: Tensor, pages: Tensor, tiles: Tensor, blocks: Tensor, scale: float) -> Tensor:
        return attention.attend(queries, pages, tiles, blocks, scale, self.card)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.sample(logits, draws)

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        return sampling.score(logits, tokens, top)

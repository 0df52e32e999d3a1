"""The CPU back end: turns each operation into a step, and runs it at once or adds it to a recording."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch
from ..interface import (
    WEIGHT_BITS,
    Activation,
    Backend,
    DeltaNet,
    Draws,
    Experts,
    HeadNorms,
    Matrix,
    Quantized,
    Scheme,
    Scores,
)
from . import attention, delta, encoding, integer_tile, linear, quantized, sampling, target, vision
from .board import Board, usable_cores
from .compiler import Compiler, pack_fields, source_digest
from .crew import Crew
from .experts import SHARES_PER_THREAD, Grouped, Routing, combine, group, multiply, route, spread
from .language import LANES
from .memory import huge_empty, touch
from .recording import Recording
from .rotary import Rotate, rotate
from .rows import Gate, Norm, Select, gate, norm, select
from .task import SCRATCH_FLOATS, Step, Task
from .tile import BLOCK, COLUMNS

KERNELS: dict[type, Callable[..., None]] = {
    linear.Linear: linear.linear,
    linear.Embed: linear.embed,
    Norm: norm,
    Select: select,
    Rotate: rotate,
    attention.Attend: attention.attend,
    sampling.Sample: sampling.sample,
    sampling.Score: sampling.score,
}
LIGHT_BLOCK_ROWS = 16  # in a task of the operations that do little for each row
ALL_ROWS = 1 << 30  # in a task
KEPT_RECORDINGS = 2  # a model's and its drafter's


class CpuBackend(Backend):
    """With `threads` None, it uses every usable core, and shares them with the busy workers of `board_folder`."""

    schemes = integer_tile.SCHEMES
    tile_rows = 16

    def __init__(self, dtype: torch.dtype, threads: int | None, cache_folder: Path, board_folder: Path | None) -> None:
        if dtype == torch.float16 and not target.CONVERTS_FP16:
            raise ValueError("this processor has no float16 instructions; use bfloat16 or float32")
        self._compiler = compiler = Compiler(dtype, cache_folder)
        self.device, self.dtype = torch.device("cpu"), dtype
        self._pair, self._operand = compiler.pair, compiler.operand
        product = "bf16-pairs" if self._pair == 2 else "fused" if target.FUSED_MULTIPLY_ADD else "unfused"
        self.arithmetic = f"cpu-{product}-{source_digest()}"
        self.kv_format = f"cpu-squares-x{self._pair}"
        self.weight_format = f"cpu-panels-{COLUMNS}x{self._pair}"
        self._kernels = {kind: compiler.compile(kernel, kind, Task).address for kind, kernel in KERNELS.items()}
        self._threads = threads or usable_cores()
        self.crew = Crew(self._threads, Board(None if threads else board_folder), compiler)
        self._recorded: deque[Recording] = deque(maxlen=KEPT_RECORDINGS)
        self._recording: Recording | None = None

    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        return linear.pack(weight.to(self.dtype), gated, self._pair)

    def quantize(self, weight: Tensor, gated: bool, scheme: Scheme) -> Quantized:
        (rows, inputs), bits, floats = weight.shape, WEIGHT_BITS[scheme], weight.float().contiguous()
        words = -(-inputs // integer_tile.GROUP) * integer_tile.STEPS * bits // 8
        codes, scales = torch.zeros(rows, words, dtype=torch.int32), torch.empty(rows, 1)
        self._submit(encoding.EncodeWeights(floats, codes, scales, inputs, bits), codes, kernel=encoding.encode_weights)
        return Quantized(*(linear.pack(part, gated, 1).squeeze(-1) for part in (codes, scales)))

    def new_pool(self, layers: int, kv_heads: int, blocks: int, block_size: int, head_dim: int) -> Tensor:
        if block_size != BLOCK:
            raise ValueError(f"the CPU kernels need blocks of {BLOCK} tokens, not {block_size}")
        return huge_empty((layers, kv_heads, blocks, 2, block_size, head_dim), self.dtype)

    def run(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        recording = next((kept for kept in self._recorded if kept.fits(forward, batch)), None)
        if recording is None:
            self._recording = recording = Recording(forward, batch)
            try:
                recording.record()
            finally:
                self._recording = None
            self._recorded.appendleft(recording)
        return recording.replay(self.crew, batch)

    @property
    def crowded(self) -> bool:
        return self.crew.threads_in_use < self._threads

    @property
    def quiet(self) -> bool:
        return self.crew.board.quiet

    def touch(self, pages: Tensor) -> Iterator[bool]:
        for layer in pages:
            for head in layer:
                yield from touch(head)

    def rest(self) -> None:
        self.crew.board.rest()

    def modify(self, x: Tensor, change: Callable[[Tensor], object]) -> Tensor:
        if self._recording is None:
            return super().modify(x, change)
        self._recording.pause(x, change)
        return x

    def overlay(self, hidden: Tensor, embeddings: Tensor, chosen: Tensor) -> Tensor:
        self._submit(vision.Overlay(hidden, embeddings, chosen, hidden.shape[1]), hidden, kernel=vision.overlay)
        return hidden

    def layer_norm(self, hidden: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        out = self._new(hidden, len(weight), self._operand)
        self._submit(
            vision.LayerNorm(hidden, weight, bias, out, len(weight), float(epsilon)), out, kernel=vision.layer_norm
        )
        return out

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        width = table.weight.shape[1] * self._pair
        out = self._new(tokens, width, torch.float32)
        self._submit(linear.Embed(tokens.int().contiguous(), table.weight, out, width), out, 4)
        return out

    def norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = self._new(hidden, len(weight), self._operand)
        self._submit(Norm(hidden.float().contiguous(), weight, out, None, len(weight), float(epsilon)), out)
        return out

    def add_norm(self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor) -> Tensor:
        self._submit(Norm(x, weight, None, residual, len(weight), float(epsilon)), residual)
        return residual

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        out = self._new(x, x.shape[1], self._operand)
        sources = (x, None) if x.dtype == torch.float32 else (None, x)
        self._submit(Gate(*sources, gates, out, x.shape[1], activation == "gelu"), out, kernel=gate)
        return out

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        stride = -(-matrix.outputs // LANES) * LANES
        out = self._new(x, stride, self._operand if matrix.gated else torch.float32) if residual is None else residual
        results = (None, out) if matrix.gated else (out, None)
        x = x.to(self._operand).contiguous()
        if matrix.quantized is None:
            op = linear.Linear(x, matrix.weight, matrix.bias, residual, *results, x.shape[1], matrix.outputs, stride)
            self._submit(op, out, linear.BLOCK_ROWS, len(matrix.weight), matrix.weight)
        else:
            self._multiply_quantized(x, matrix.quantized, out, matrix.bias, residual, *results, matrix.outputs, stride)
        if stride == matrix.outputs:
            return out
        return self._recording.narrow(out, matrix.outputs) if self._recording else out[:, : matrix.outputs]

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._new(rows, x.shape[1], x.dtype)
        self._submit(Select(x.contiguous(), rows.int().contiguous(), out, x.shape[1] * x.itemsize // 4), out)
        return out

    def rotate_and_cache(
        self, qkv: Tensor, rotary: Tensor, pages: Tensor, batch: Batch, norms: HeadNorms | None = None
    ) -> Tensor:
        kv_heads, dim = len(pages), pages.shape[-1]
        group = qkv.shape[1] // (kv_heads * dim) - 2
        out = self._new(qkv, kv_heads * group * dim, self._operand)
        inputs = qkv.float().contiguous(), rotary.contiguous(), batch.positions, batch.slots
        shape = pages.stride(0), kv_heads, group, dim, rotary.shape[1]
        gains = (norms.query, norms.key, float(norms.epsilon)) if norms else (None, None, 0.0)
        self._submit(Rotate(*inputs, pages, out, *shape, *gains), out, columns=kv_heads)
        return out

    def attend(
        self, queries: Tensor, pages: Tensor, tiles: Tensor, blocks: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        kv_heads, dim = len(pages), pages.shape[-1]
        group = queries.shape[1] // (kv_heads * dim)
        out = self._new(queries, queries.shape[1], self._operand)
        queries = queries.to(self._operand).contiguous()
        shape = pages.stride(0), kv_heads, group, dim
        op = attention.Attend(queries, pages, tiles, blocks, out, *shape, float(scale), window or 0)
        self._submit(op, tiles, 1, kv_heads)
        return out

    def delta_net(self, x: Tensor, net: DeltaNet, pages: Tensor, batch: Batch) -> Tensor:
        words, dim = pages.flatten(2).view(torch.float32), len(net.norm)
        mixed = self._new(x, net.channels + LANES, torch.float32)  # rows a power of two apart would share cache sets
        out = self._new(x, net.value_heads * dim, self._operand)
        tensors = x, mixed, out, net.taps, net.rates, net.biases, net.norm, words, batch.runs, batch.blocks
        layout = x.stride(0), mixed.stride(0), words.stride(0), len(words), words.shape[2], net.state_blocks
        op = delta.Delta(*tensors, *layout, net.key_heads, net.value_heads, dim, net.epsilon)
        self._submit(op, batch.runs, 1, net.channels // dim, kernel=delta.convolve)
        self._submit(op, batch.runs, 1, net.value_heads, kernel=delta.scan)
        return out

    def mix_experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor) -> Tensor:
        def by_pair(width: int, dtype: torch.dtype) -> Tensor:
            return self._new(x, experts.per_row * width, dtype, -(-2 * experts.count // experts.per_row))

        width, inner_width = x.shape[1], experts.gate_up.outputs // experts.count
        choices, shares, places = by_pair(1, torch.int32), by_pair(1, torch.float32), by_pair(1, torch.int32)
        groups, results = by_pair(2, torch.int32), by_pair(width, torch.float32)
        sorted_x, inner = by_pair(width, self._operand), by_pair(inner_width, self._operand)
        tensors = x.to(self._operand), scores, choices, shares, places, groups, sorted_x, results, residual
        rule = experts.routed, experts.chosen, experts.per_row, experts.renormalise
        op = Routing(*tensors, width, scores.stride(0), *rule)
        for kernel, block_rows in (route, LIGHT_BLOCK_ROWS), (group, ALL_ROWS), (spread, LIGHT_BLOCK_ROWS):
            self._submit(op, x, block_rows, kernel=kernel)
        up, down, columns = experts.gate_up, experts.down, SHARES_PER_THREAD * self._threads
        products = [
            linear.Linear(sorted_x, up.weight, None, None, None, inner, width, up.outputs, inner_width),
            linear.Linear(inner, down.weight, None, None, results, None, inner_width, down.outputs, width),
        ]
        for index, product in enumerate(products):
            weight, arguments = product.weight, torch.tensor(pack_fields(product))
            panels = weight.data_ptr(), weight[0].nbytes, len(weight) // experts.count
            grouped = Grouped(self._kernels[linear.Linear], arguments, groups, *panels, columns, index)
            self._submit(grouped, x, ALL_ROWS, columns, kernel=multiply)
        self._submit(op, x, kernel=combine)
        return residual

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        out = torch.empty(len(logits), dtype=torch.int64)
        settings = [None if setting is None else setting.contiguous() for setting in draws]
        self._submit(sampling.Sample._make([logits, *settings, out, *_row_shape(logits)]), out, 1)
        return out

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        count, top = len(logits), min(top, logits.shape[1])
        scores = Scores(torch.empty(count), torch.empty(count, top, dtype=torch.int64), torch.empty(count, top))
        self._submit(sampling.Score(logits, tokens.contiguous(), *scores, None, *_row_shape(logits), top), logits, 1)
        return scores

    def _multiply_quantized(self, x: Tensor, weights: Quantized, out: Tensor, *finishing: Any) -> None:
        groups = -(-x.shape[1] // integer_tile.GROUP)
        bits = 8 * weights.codes.shape[1] // (groups * integer_tile.STEPS)
        encoded = self._new(x, groups * integer_tile.RECORD, torch.int32)
        self._submit(encoding.EncodeRows(x, encoded, x.shape[1], bits), encoded, kernel=encoding.encode_rows)
        op = quantized.QuantizedLinear(encoded, *weights, groups, bits, *finishing)
        self._submit(op, out, linear.BLOCK_ROWS, len(weights.codes), weights.codes, quantized.quantized_linear)

    def _new(self, like: Tensor, width: int, dtype: torch.dtype, spare_rows: int = 0) -> Tensor:
        if self._recording:
            return self._recording.new(like, width, dtype, spare_rows)
        return torch.empty(len(like) + spare_rows, width, dtype=dtype)

    def _submit(
        self,
        op: tuple[Any, ...],
        rows: Tensor,
        block_rows: int = LIGHT_BLOCK_ROWS,
        columns: int = 1,
        stream: Tensor | None = None,
        kernel: Callable[..., None] | None = None,
    ) -> None:
        """The step has as many rows as `rows`. A `kernel` is one that few models need, and is compiled on first use."""
        address = self._compiler.compile(kernel, type(op), Task).address if kernel else self._kernels[type(op)]
        streamed = (0, 0) if stream is None else (stream.data_ptr(), stream.nbytes // columns)
        step = Step(len(rows), block_rows, columns, address, pack_fields(op), *streamed)
        if self._recording:
            self._recording.add(step, op, rows)
        else:
            packed = pack_fields(step)
            self.crew.run(packed.buffer_info()[0], 1)


def _row_shape(logits: Tensor) -> tuple[int, int]:
    """The vocabulary's size, and the distance between rows."""
    if logits.dtype != torch.float32 or logits.stride(1) != 1 or logits.shape[1] > SCRATCH_FLOATS:
        raise ValueError(f"logits must be float32, in unbroken rows of at most {SCRATCH_FLOATS}")
    return logits.shape[1], logits.stride(0)

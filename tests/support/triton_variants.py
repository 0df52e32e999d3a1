"""Runs a real model's shapes through the GPU back end with no GPU, compiling each launch instead of running it.

    python -m support.triton_variants CAPABILITY MODEL:DTYPE[:reproducible][:fp8][:hybrid][:WEIGHTS] ...

prints a JSON `Variant` a line. It needs a process of its own, in which Triton is not interpreting. Tensors are on
torch's meta device, so they take no memory, and one left on the host by mistake is noticed.
"""

import re
import subprocess
import sys
import tempfile
from array import array
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch
import triton
from triton.backends.compiler import GPUTarget

from splitserve.kernels.batch import BatchBuffers, Span
from splitserve.kernels.gpu.backend import GpuBackend
from splitserve.kernels.gpu.driver import Card, Driver
from splitserve.kernels.interface import DeltaNet, Draws, Experts, HeadNorms, Matrix, Quantized

META = torch.device("meta")
BLOCK_SIZE = 16
WEIGHTS = {"int8-rows": ("int8", None), "fp8-rows": ("fp8", None), "fp8-blocks": ("fp8", 128)}


class Model(msgspec.Struct):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    window: int | None = None  # with head norms and partial rotary


MODELS = {
    "Llama-3.2-1B": Model(2048, 8192, 32, 8, 64, 128256),
    "Llama-3.1-8B": Model(4096, 14336, 32, 8, 128, 128256),
    "heads-of-256": Model(2048, 8192, 8, 4, 256, 128256, 1024),
}


class Variant(msgspec.Struct):
    job: str
    kernel: str
    live: bool  # first launched after the warm-up
    shared_bytes: int
    spilled_bytes: int
    registers: int
    products: list[str]  # the tensor-core instructions that it uses
    async_copies: bool


class Imagined(Driver):
    device = META

    def __init__(self):
        self.card = Card("imagined", 132, triton.runtime.driver.active.get_current_target().arch // 10, 80 << 30)


class Caller:
    """Calls the back end as the engine does."""

    def __init__(self, model, dtype, options):
        kv_dtype = torch.float8_e4m3fn if "fp8" in options else dtype
        self.model, self.ops = model, GpuBackend(dtype, Imagined(), kv_dtype, "reproducible" in options)
        self.hybrid = "hybrid" in options
        self.weights = next((WEIGHTS[option] for option in options if option in WEIGHTS), None)
        self.pool = self.ops.new_pool(2, model.kv_heads, 100_000, BLOCK_SIZE, model.head_dim)
        self.buffers = BatchBuffers(4099, 2**16, BLOCK_SIZE, self.ops.tile_rows, META)

    def matrix(self, outputs, inputs, gated=False):
        weight = torch.empty(outputs * (1 + gated), inputs, dtype=self.ops.dtype, device=META)
        if self.weights is None:
            return Matrix(weight, outputs, gated)
        scheme, block = self.weights
        codes, scales = self.ops.quantize(weight, gated, scheme)
        return Matrix(weight, outputs, gated, None, Quantized(codes, scales.repeat(1, inputs // (block or inputs))))

    def run(self, *extents):
        """Each extent is (start, rows, outputs)."""
        spans = [Span([0] * rows, start, array("i", range(200)), outputs) for start, rows, outputs in extents]
        return self.ops.run(self.forward, self.buffers.fill(spans))

    def forward(self, batch):
        model, ops, window = self.model, self.ops, self.model.window
        weight, head = torch.empty(model.hidden, device=META), self.matrix(model.vocabulary, model.hidden)
        rotary = torch.empty(4096, model.head_dim // (4 if window else 1), device=META)
        hidden, width = ops.embed(batch.tokens, head), model.heads * model.head_dim
        qkv_matrix = self.matrix(width + 2 * model.kv_heads * model.head_dim, model.hidden)
        qkv = ops.linear(ops.norm(hidden, weight, 1e-5), qkv_matrix)
        queries = ops.rotate_and_cache(qkv, rotary, self.pool[1], batch, window and HeadNorms(weight, weight, 1e-6))
        attended = ops.attend(queries, self.pool[0], batch.tiles, batch.blocks, 0.1, window)
        self.rest_of_layer(attended, hidden, weight)
        if self.hybrid:
            self.hybrid_layer(hidden, weight, batch)
        queries, hidden = ops.select(queries, batch.output_rows), ops.select(hidden, batch.output_rows)
        attended = ops.attend(queries, self.pool[1], batch.output_tiles, batch.blocks, 0.1, window)
        return ops.logits(ops.norm(self.rest_of_layer(attended, hidden, weight), weight, 1e-5), head)

    def rest_of_layer(self, attended, hidden, weight):
        model, ops = self.model, self.ops
        hidden = ops.linear(attended, self.matrix(model.hidden, attended.shape[1]), hidden)
        inner = ops.linear(ops.norm(hidden, weight, 1e-5), self.matrix(model.inner, model.hidden, gated=True))
        return ops.linear(inner, self.matrix(model.hidden, model.inner), hidden)

    def hybrid_layer(self, hidden, weight, batch):
        """Qwen3.5-35B-A3B's delta net and experts, and Gemma's gate and norm."""
        ops, (rows, width) = self.ops, hidden.shape
        net = DeltaNet(weight.new_empty(4, 8192), weight, weight, weight[:128], 1e-6, 16, 32, 67)
        ops.delta_net(hidden.new_empty(rows, 8192 + 4096 + 64), net, self.pool[1], batch)
        experts = Experts(self.matrix(257 * 512, width, True), self.matrix(257 * width, 512), 256, 8, True, True)
        ops.mix_experts(hidden, weight.new_empty(rows, 257), experts, hidden)
        ops.add_norm(ops.gate(ops.gate(hidden, hidden, "gelu"), hidden, "sigmoid"), weight, 1e-6, hidden)

    def choose(self, logits, top, skew=0):
        """Samples and scores, with settings that start `skew` elements into their buffers."""

        def column(dtype, *width):
            return torch.empty(len(logits) + skew, *width, dtype=dtype, device=META)[skew:]

        draws = Draws(*map(column, [torch.float32, torch.int32, torch.float32, torch.float32, torch.int64]))
        self.ops.sample(logits, draws)
        self.ops.sample(logits, draws._replace(allowed=column(torch.int32, -(-logits.shape[1] // 32))))
        self.ops.score(logits, column(torch.int64), top)

    def warm_up(self):
        self.ops.prepare(self.forward, self.buffers, 4099, 256)
        self.choose(self.run((0, 1, 1)), top=1)
        self.move(range(1), 1)

    def move(self, layers, count):
        layers, blocks = self.pool[layers.start : layers.stop], torch.arange(count + 1)[1:]
        self.ops.import_pages(layers, blocks, *self.ops.export_pages(layers, blocks, False).wait(), False)

    def serve(self):
        for streams in (1, 2, 3, 16, 17, 256):
            self.choose(self.run(*[(1000, 1, 1)] * streams)[streams // 3 :], top=streams % 21, skew=streams)
        for rows in (2, 5, 16, 63, 3000):
            self.run((0, rows, 0))
            self.run((16, rows, min(rows, 100)), (7, 1, 1))
        for outputs in (1, 3, 200):
            self.run((0, 3000, outputs))
        for count in (1, 2, 16):
            self.move(range(count % 2, 2), count)


def describe(compiled, **identity):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    ptx = compiled.asm["ptx"]
    return Variant(
        **identity,
        kernel=compiled.name,
        shared_bytes=compiled.metadata.shared,
        spilled_bytes=stack + local,
        registers=registers,
        products=sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))),
        async_copies="cp.async" in ptx,
    )


def variants(job):
    model, dtype, *flags = job.split(":")
    launched, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        assert all(argument.is_meta for argument in arguments if isinstance(argument, torch.Tensor))
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        launched[id(compiled)] = compiled

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        caller = Caller(MODELS[model], getattr(torch, dtype), flags)
        caller.warm_up()
        warm = set(launched)
        caller.serve()
    return [describe(compiled, job=job, live=key not in warm) for key, compiled in launched.items()]


def main(capability, *jobs):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    for job in jobs:
        for variant in variants(job):
            print(msgspec.json.encode(variant).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])

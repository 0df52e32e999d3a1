"""Runs a real model's shapes through the GPU back end with no GPU, compiling each launch instead of running it.

    python -m support.triton_variants CAPABILITY MODEL:DTYPE ...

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
from splitserve.kernels.gpu.attention import Card
from splitserve.kernels.gpu.backend import GpuBackend
from splitserve.kernels.interface import Draws, Matrix

META = torch.device("meta")
BLOCK_SIZE = 16


class Model(msgspec.Struct):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int


MODELS = {
    "Llama-3.2-1B": Model(2048, 8192, 32, 8, 64, 128256),
    "Llama-3.1-8B": Model(4096, 14336, 32, 8, 128, 128256),
    "heads-of-256": Model(2048, 8192, 8, 4, 256, 128256),
}


class Variant(msgspec.Struct):
    model: str
    dtype: str
    kernel: str
    live: bool  # first launched after the warm-up
    shared_bytes: int
    spilled_bytes: int
    registers: int
    products: list[str]  # the tensor-core instructions that it uses
    async_copies: bool


class Driver:
    """Calls the back end as the engine does."""

    def __init__(self, model, dtype):
        self.model, self.ops = model, GpuBackend(dtype, META)
        self.ops.card = Card("imagined", 132, triton.runtime.driver.active.get_current_target().arch // 10)
        self.pool = self.ops.new_pool(2, model.kv_heads, 100_000, BLOCK_SIZE, model.head_dim)
        self.buffers = BatchBuffers(4099, 2**16, BLOCK_SIZE, self.ops.tile_rows, META)

    def matrix(self, outputs, inputs, gated=False):
        return Matrix(torch.empty(outputs * (1 + gated), inputs, dtype=self.ops.dtype, device=META), outputs, gated)

    def forward(self, *extents):
        """Each extent is (start, rows, outputs)."""
        model, ops, table = self.model, self.ops, array("i", range(200))
        batch = self.buffers.fill([Span([0] * rows, start, table, outputs) for start, rows, outputs in extents])
        weight, rotary = torch.empty(model.hidden, device=META), torch.empty(4096, model.head_dim, device=META)
        head = self.matrix(model.vocabulary, model.hidden)
        hidden = ops.norm(ops.embed(batch.tokens, head), weight, 1e-5)
        qkv = ops.linear(hidden, self.matrix((model.heads + 2 * model.kv_heads) * model.head_dim, model.hidden))
        queries = ops.rotate_and_cache(qkv, rotary, self.pool[1], batch)
        ops.attend(queries, self.pool[0], batch.tiles, batch.blocks, 0.1)
        ops.attend(ops.select(queries, batch.output_rows), self.pool[1], batch.output_tiles, batch.blocks, 0.1)
        hidden = ops.norm(ops.select(hidden, batch.output_rows), weight, 1e-5)
        inner = ops.linear(hidden, self.matrix(model.inner, model.hidden, gated=True))
        return ops.logits(ops.linear(inner, self.matrix(model.hidden, model.inner), hidden), head)

    def choose(self, logits, top, skew=0):
        """Samples and scores, with settings that start `skew` elements into their buffers."""

        def column(dtype, *width):
            return torch.empty(len(logits) + skew, *width, dtype=dtype, device=META)[skew:]

        draws = Draws(*map(column, [torch.float32, torch.int32, torch.float32, torch.float32, torch.int64]))
        self.ops.sample(logits, draws)
        self.ops.sample(logits, draws._replace(allowed=column(torch.int32, -(-logits.shape[1] // 32))))
        self.ops.score(logits, column(torch.int64), top)

    def warm_up(self):
        self.forward((0, 2, 0))
        self.choose(self.forward((0, 1, 1)), top=1)

    def serve(self):
        for streams in (1, 2, 3, 16, 17, 256):
            self.choose(self.forward(*[(1000, 1, 1)] * streams)[streams // 3 :], top=streams % 21, skew=streams)
        for rows in (2, 5, 16, 63, 3000):
            self.forward((0, rows, 0))
            self.forward((16, rows, rows), (7, 1, 1))
        for count in (1, 2, 16):
            blocks = torch.arange(count + 1)[1:]
            self.ops.scatter(self.pool, blocks, self.ops.gather(self.pool, blocks))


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


def variants(model, dtype):
    launched, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        assert all(argument.is_meta for argument in arguments if isinstance(argument, torch.Tensor))
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        launched[id(compiled)] = compiled

    # Meta tensors have no contents to copy to the host.
    with mock.patch.object(triton.JITFunction, "run", compile_only), mock.patch.object(torch.Tensor, "copy_", keep):
        driver = Driver(MODELS[model], getattr(torch, dtype))
        driver.warm_up()
        warm = set(launched)
        driver.serve()
    return [describe(compiled, model=model, dtype=dtype, live=key not in warm) for key, compiled in launched.items()]


def keep(target, source):
    return target


def main(capability, *jobs):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    for job in jobs:
        for variant in variants(*job.split(":")):
            print(msgspec.json.encode(variant).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])

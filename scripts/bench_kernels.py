#!/usr/bin/env python3
"""Times the CPU kernels: this machine's ceilings, whole forward passes, and the portable path beside torch."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch.nn import functional

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.folders import cache_folder
from splitserve.configs.settings import EngineConfig, ModelConfig
from splitserve.engine.loading.load import load
from splitserve.engine.models.families import identify
from splitserve.kernels.batch import BatchBuffers, Span
from splitserve.kernels.cpu import target
from splitserve.kernels.cpu.backend import CpuBackend
from splitserve.kernels.cpu.board import usable_cores
from splitserve.kernels.cpu.compiler import Compiler, pack_fields
from splitserve.kernels.cpu.language import Operands, Pointer, Stored
from splitserve.kernels.cpu.memory import huge_empty
from splitserve.kernels.cpu.task import Step, Task
from splitserve.kernels.cpu.tile import BLOCK, COLUMNS, ROWS, multiply_panel, pair_of
from splitserve.kernels.interface import Draws, Matrix

OURS_ON_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
TORCH_ON_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
PROSE = (
    "The ferry left at dawn, and by noon the island had sunk behind the haze. Most of the passengers slept. A few "
    "stood at the rail and argued about the weather, the price of diesel, and whether the new harbour would ever be "
    "finished. When the engine coughed and stopped, nobody moved at first, because it had done so twice before."
)


def median_seconds(work: Callable[[], object], budget: float = 0.25) -> float:
    work()
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def decode(sequences: int, context: int, shared: int = 0) -> list[list[Span]]:
    common, own = shared // BLOCK, context // BLOCK + 1 - shared // BLOCK
    tables = [[*range(common), *range(common + i * own, common + (i + 1) * own)] for i in range(sequences)]
    return [[Span([100 + i], context, array("i", table), 1) for i, table in enumerate(tables)]]


def prefill(length: int, chunk: int = 256) -> list[list[Span]]:
    table, tokens = array("i", range(length // BLOCK + 1)), range(length)
    return [[Span(tokens[i : i + chunk], i, table, int(i + chunk >= length))] for i in range(0, length, chunk)]


WORKLOADS = {
    "1 sequence at 100 tokens": decode(1, 100),
    "1 sequence at 8,000": decode(1, 8000),
    "16 sequences at 300": decode(16, 300),
    "64 sequences at 300": decode(64, 300),
    "8 sequences sharing 1,500": decode(8, 1580, 1500),
    "prefill of 2,000 in chunks of 256": prefill(2000),
}


class Repeat(NamedTuple):
    x: Operands
    panel: Stored
    steps: int
    times: int


def repeat(arguments: Pointer, task: Task) -> None:
    """The register tile alone, on operands that stay in the first-level cache."""
    op = arguments[0]
    for _ in range(op.times):
        multiply_panel(task.scratch, op.x, op.steps * pair_of(op.panel), ROWS, op.panel, op.steps, True, op.panel, 0)


def ceilings(ops: CpuBackend) -> str:
    compiler, steps, times, tasks = Compiler(ops.dtype, cache_folder()), 96, 2000, 64
    terms = steps * compiler.pair
    op = Repeat(torch.ones(ROWS, terms, dtype=compiler.operand), ops.pack(torch.ones(COLUMNS, terms)), steps, times)
    arguments = pack_fields(op)
    step = pack_fields(Step(tasks, 1, 1, compiler.compile(repeat, Repeat, Task).address, arguments, 0, 0))
    flops = 2 * ROWS * COLUMNS * terms * times * tasks / median_seconds(lambda: ops.crew.run(step.buffer_info()[0], 1))

    panel, x = ops.pack(torch.ones(COLUMNS, 4096)), torch.ones(1, 4096)
    weight = huge_empty(((1 << 30) // panel.nbytes, *panel.shape[1:]), ops.dtype).copy_(panel)
    rate = weight.nbytes / median_seconds(lambda: ops.linear(x, Matrix(weight, len(weight) * COLUMNS)))
    return f"{flops / 1e9:.0f} GFLOP/s in registers, {rate / 1e9:.0f} GB/s streaming 1 GiB"


def forward_passes(model: str, ops: CpuBackend) -> Iterator[tuple[str, float]]:
    loaded = load(Checkpoint.open(ModelConfig(model=model)), EngineConfig(), ops)
    _, config = identify(loaded.checkpoint)
    blocks = max(max(span.blocks) for steps in WORKLOADS.values() for span in steps[0]) + 1
    pool = ops.new_pool(config.num_hidden_layers, config.kv_heads, blocks, BLOCK, config.head_size)
    pool.copy_(torch.randn(pool.shape[2:]))
    forward, buffers = (
        partial(loaded.model.forward, pool),
        BatchBuffers(256, 2 * blocks, BLOCK, ops.tile_rows, ops.device),
    )
    for name, steps in WORKLOADS.items():
        yield name, median_seconds(lambda steps=steps: [ops.run(forward, buffers.fill(spans)) for spans in steps])

    text = Tokenizer.from_file(str(loaded.checkpoint.folder / "tokenizer.json")).encode(PROSE).ids[:64]
    logits = ops.run(forward, buffers.fill([Span(text, 0, array("i", range(4)), 64)]))
    for top_k in 0, 50:
        settings = [torch.full((64,), value) for value in (0.8, top_k, 0.95, 0.0)]
        draws = Draws(settings[0], settings[1].int(), settings[2], settings[3], torch.arange(64))
        yield f"sampling 64 rows, top-p 0.95, top-k {top_k}", median_seconds(partial(ops.sample, logits, draws))


def linear_beside_torch(ops: CpuBackend, rows: int, weights: list[torch.Tensor], packed: list[Matrix]) -> list[float]:
    inputs = [torch.randn(rows, weight.shape[1]) for weight in weights]
    return [
        median_seconds(lambda: [*map(ops.linear, inputs, packed)]),
        median_seconds(lambda: [*map(functional.linear, inputs, weights)]),
    ]


def attention_beside_torch(ops: CpuBackend, spans: list[Span]) -> list[float]:
    """Torch gets contiguous keys and values. In decode it also gets a group's heads as rows, which it prefers."""
    count, rows, length = len(spans), len(spans[0].tokens), spans[0].start + len(spans[0].tokens)
    batch = BatchBuffers(2000, 2000, BLOCK, ops.tile_rows, ops.device).fill(spans)
    pages, queries = ops.new_pool(1, 5, len(batch.blocks), BLOCK, 64).normal_()[0], torch.randn(count * rows, 960)
    heads = queries.view(count, 5, 3, 64) if rows == 1 else queries.view(count, 15, rows, 64)
    keys, values = torch.randn(2, count, 5, length, 64)
    theirs = partial(functional.scaled_dot_product_attention, heads, keys, values, is_causal=rows > 1, enable_gqa=True)
    return [
        median_seconds(lambda: ops.attend(queries, pages, batch.tiles, batch.blocks, 0.125)),
        median_seconds(theirs),
    ]


def beside_torch(threads: int) -> None:
    torch.set_num_threads(threads)
    ops = CpuBackend(torch.float32, threads, cache_folder(), None)
    print(
        f"float32: ours on {32 * target.REGISTER_LANES}-bit vectors, torch on {torch.backends.cpu.get_cpu_capability()}"
    )
    weights = [torch.rand(shape) for shape in [(1600, 960), (960, 960), (5120, 960), (960, 2560)] * 4]
    panels = [ops.pack(weight) for weight in weights]
    packed = [Matrix(huge_empty(p.shape, p.dtype).copy_(p), len(p) * COLUMNS) for p in panels]
    cases = {f"linear, {rows} rows": partial(linear_beside_torch, ops, rows, weights, packed) for rows in (1, 16, 256)}
    cases["attention, 16 sequences at 300"] = partial(attention_beside_torch, ops, decode(16, 300)[0])
    cases["attention, prefill of 2,000"] = partial(attention_beside_torch, ops, prefill(2000, 2000)[0])
    for name, case in cases.items():
        ours, theirs = case()
        print(f"  {name:32} ours {ours * 1e3:7.2f} ms, torch {theirs * 1e3:7.2f} ms: {theirs / ours:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="all", choices=["all", "forward", "portable", "torch"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({usable_cores(), 1}, reverse=True))
    options = parser.parse_args()
    if options.part in ("all", "forward"):
        torch.set_num_threads(1)
        for threads in options.threads:
            ops = CpuBackend(getattr(torch, options.dtype), threads, cache_folder(), None)
            print(f"{options.model}, {options.dtype}, threads: {threads}. Ceilings: {ceilings(ops)}")
            for name, seconds in forward_passes(options.model, ops):
                print(f"  {name:40} {seconds * 1e3:8.1f} ms", flush=True)
    if options.part in ("all", "portable"):
        # Both libraries choose their instructions at import, so each pairing needs a process of its own.
        for forced in [{}, OURS_ON_AVX2 | TORCH_ON_AVX2, OURS_ON_AVX2] if target.has("avx512f") else [{}]:
            command = [sys.executable, __file__, "torch", "--threads", str(options.threads[0])]
            subprocess.run(command, env=os.environ | forced, check=True)
    if options.part == "torch":
        beside_torch(options.threads[0])


if __name__ == "__main__":
    main()

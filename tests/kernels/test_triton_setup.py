"""What a GPU worker settles before it runs: refusals, budgets, names and the ladder of graphs."""

import random
import subprocess
import sys
from array import array
from pathlib import Path

import msgspec
import pytest
import torch

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.errors import StartupError
from splitserve.configs.settings import EngineConfig, ModelConfig
from splitserve.engine.loading.backends import choose_device
from splitserve.engine.loading.load import load
from splitserve.kernels.batch import BatchBuffers, Sizes, Span
from support.gpu import TRITON_MARKS, gpu_backend

pytest.importorskip("triton")
from splitserve.kernels.gpu.graphs import holds, ladder

pytestmark = TRITON_MARKS


@pytest.mark.parametrize(
    ("capability", "compiler", "kv", "complaint"),
    [
        ((7, 5), sys.executable, "auto", r"8\.0 or later, and this card has 7\.5"),
        ((8, 0), sys.executable, "fp8", r"fp8 needs compute capability 8\.9"),
        ((9, 0), "no-such-compiler", "auto", "needs a C compiler"),
    ],
)
def test_an_unfit_machine_is_refused_in_one_line(monkeypatch, capability, compiler, kv, complaint):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(StartupError, match=f"^.*{complaint}.*$"):
        choose_device(EngineConfig(kv_cache_dtype=kv))


def test_fp8_is_refused_on_a_cpu_and_elsewhere_doubles_the_blocks_and_changes_the_layout(tiny_model):
    checkpoint = Checkpoint.open(ModelConfig(model=str(tiny_model)))
    with pytest.raises(StartupError, match="--kv-cache-dtype fp8 needs a GPU"):
        load(checkpoint, EngineConfig(device="cpu", kv_cache_dtype="fp8"))
    plain, fp8 = (
        load(checkpoint, EngineConfig(kv_cache_memory="4MiB"), gpu_backend(torch.float16, kv_dtype=kv_dtype))
        for kv_dtype in (None, torch.float8_e4m3fn)
    )
    assert fp8.blocks == 2 * plain.blocks and "float8" in plain.layout.difference(fp8.layout)


def test_only_reproducible_back_ends_share_an_arithmetic():
    assert gpu_backend(reproducible=True).arithmetic == gpu_backend(reproducible=True).arithmetic
    assert gpu_backend().arithmetic != gpu_backend().arithmetic


@pytest.mark.parametrize(("most_rows", "outputs"), [(512, 256), (512, 3), (100, 4096), (5, 1), (1, 1)])
def test_every_batch_has_a_graph_that_pads_it_with_blanks(most_rows, outputs):
    choose, graphs = random.Random(0), ladder(most_rows, outputs)
    buffers = BatchBuffers(most_rows, 40 * most_rows, 16, 64, torch.device("cpu"))
    for _ in range(200):
        counts, longest = [], choose.choice([1, 1, 4, most_rows])
        for _ in range(choose.randint(1, min(outputs, most_rows))):
            if sum(counts) < most_rows:
                counts.append(min(choose.randint(1, longest), most_rows - sum(counts)))
        scored = [min(counts[0], outputs - len(counts) + 1)] + [choose.randint(0, 1) for _ in counts[1:]]
        batch = buffers.fill([Span([7] * n, 3, array("i", range(40)), k) for n, k in zip(counts, scored, strict=True)])
        real = batch.sizes
        sizes = next(sizes for sizes in graphs if holds(sizes, real))
        padded = buffers.padded(sizes)
        assert padded.sizes == sizes and sizes.rows <= 2 * real.rows + 2
        # Attention launches its wide shape only where rows outnumber tiles.
        assert real.outputs == real.output_tiles or sizes.outputs > sizes.output_tiles
        assert torch.equal(padded.tiles[: real.tiles], batch.tiles) and (padded.slots[real.rows :] == -1).all()
        blanks = padded.tokens[real.rows :], padded.positions[real.rows :], padded.output_rows[real.outputs :]
        assert not any(b.any() for b in (*blanks, padded.tiles[real.tiles :], padded.output_tiles[real.output_tiles :]))
    assert not any(holds(sizes, Sizes(most_rows + 1, 1, 1, 1)) for sizes in graphs)


def test_the_gpu_check_runs_through_on_the_cpu(tmp_path):
    script, report = Path(__file__).parents[2] / "scripts/gpu_check.py", tmp_path / "report.json"
    subprocess.run([sys.executable, script, "--device", "cpu", "--output", report], check=True)
    rows = msgspec.json.decode(report.read_bytes())["rows"]
    assert {row["part"] for row in rows} == {"kernels", "graphs", "split", "speed", "8-bit", "peer"}

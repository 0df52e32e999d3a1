"""The kernels on other instruction sets. Numba chooses one at import, so each gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numba
import pytest
from numba import types

from splitserve.kernels.cpu import language, target, tile

FOLDER = Path(__file__).parent


@pytest.mark.skipif(not target.has("avx2"), reason="needs a processor that runs AVX2")
@pytest.mark.parametrize(
    ("name", "features", "selection"),
    [
        ("haswell", "+avx,+avx2,+fma,+f16c", "not fp32 or sampling"),
        ("nehalem", "+sse4.2", "fp32 and not sampling or as_defined"),
    ],
    ids=["8 lanes", "4 lanes"],
)
def test_the_kernel_tests_pass_on_narrower_vectors(name, features, selection):
    if name == "haswell" and not target.has("avx512f"):
        pytest.skip("the other tests run on these vectors")
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", selection]
    forced = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    files = [
        FOLDER / "test_cpu.py",
        FOLDER / "test_cpu_sampling.py",
        FOLDER.parent / "quantization" / "test_cpu_integers.py",
    ]
    result = subprocess.run([*command, *files], env=forced, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("stored", [language.BF16, language.FP16, types.float32])
def test_the_tile_compiles_to_neon(monkeypatch, stored):
    for name, value in {"NATIVE_BF16": False, "FUSED_MULTIPLY_ADD": True, "REGISTERS": 32, "REGISTER_LANES": 4}.items():
        monkeypatch.setattr(target, name, value)
    floats = types.CPointer(types.float32)

    @numba.cfunc(types.void(floats, floats, types.CPointer(stored), types.int64, types.int64))
    def product(sums, x, panel, rows, steps):
        tile.multiply_panel(sums, x, steps, rows, panel, steps, False, panel, steps)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    module, machine = llvm.parse_assembly(product.inspect_llvm()), arm.create_target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    assert "fmla" in machine.emit_assembly(module)

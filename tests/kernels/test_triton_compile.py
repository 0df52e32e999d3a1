"""Every launch variant of real models' shapes, compiled to machine code for the A100 and the H100."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from support.gpu import all_kernels

pytest.importorskip("triton")
from support.triton_variants import Variant

pytestmark = pytest.mark.triton
CAPABILITIES = [80, 90]
JOBS = [
    "Llama-3.2-1B:bfloat16",
    "Llama-3.1-8B:bfloat16",
    "Llama-3.1-8B:float16",
    "Llama-3.1-8B:float32",
    "heads-of-256:bfloat16",
]
SHARED_BYTES = 99 << 10  # what a program may have on the smallest cards since the A100


def compile_for(capability):
    command = [sys.executable, "-m", "support.triton_variants", str(capability), *JOBS]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment)
    return msgspec.json.Decoder(Variant).decode_lines(output)


@pytest.fixture(scope="module")
def compiled():
    with ThreadPoolExecutor() as threads:
        return dict(zip(CAPABILITIES, threads.map(compile_for, CAPABILITIES), strict=True))


@pytest.fixture(params=CAPABILITIES, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture
def variants(compiled, capability):
    return compiled[capability]


def test_every_kernel_is_compiled_for_every_model(variants):
    covered = {(f"{variant.model}:{variant.dtype}", variant.kernel) for variant in variants}
    assert covered == {(job, kernel) for job in JOBS for kernel in all_kernels()}


def test_no_batch_needs_a_variant_that_the_warm_up_lacks(variants):
    assert [variant for variant in variants if variant.live] == []


def test_every_variant_fits_in_registers_and_shared_memory(variants):
    assert [variant for variant in variants if variant.spilled_bytes or variant.shared_bytes > SHARED_BYTES] == []


@pytest.mark.parametrize("job", JOBS)
def test_attention_loads_ahead_and_uses_tensor_cores_unless_in_float32(variants, capability, job):
    narrow, wide = (v for v in variants if f"{v.model}:{v.dtype}" == job and v.kernel == "attention_kernel")
    assert narrow.async_copies and wide.async_copies
    if job.endswith("float32"):
        assert narrow.products == wide.products == []
    else:
        assert (narrow.products, wide.products) == (["mma"], ["wgmma" if capability == 90 else "mma"])

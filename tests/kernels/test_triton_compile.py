"""Every launch variant of real models' shapes, compiled to machine code for the A100 and the H100."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from support.gpu import HYBRID_KERNELS, all_kernels

pytest.importorskip("triton")
from support.triton_variants import Variant

pytestmark = pytest.mark.triton
BOTH = ["Llama-3.2-1B:bfloat16:hybrid", "Llama-3.1-8B:bfloat16", "Llama-3.1-8B:bfloat16:reproducible"]
JOBS = {
    80: [*BOTH, "heads-of-256:float16", "Llama-3.1-8B:bfloat16:int8-rows"],
    90: [*BOTH, "Llama-3.1-8B:bfloat16:fp8:fp8-blocks", "Llama-3.1-8B:bfloat16:reproducible:fp8-rows"],
}
CAPABILITIES = list(JOBS)
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # what a program may have on the smallest card that runs the same code


def compile_for(capability):
    command = [sys.executable, "-m", "support.triton_variants", str(capability), *JOBS[capability]]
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


def test_every_kernel_is_compiled_for_every_model(variants, capability):
    expected = {(job, kernel) for job in JOBS[capability] for kernel in all_kernels()}
    # Our own products apply the gate themselves, and these jobs use no others.
    fused = {(job, "gate_kernel") for job in JOBS[capability] if job.endswith(("reproducible", "-rows", "-blocks"))}
    absent = {(job, kernel) for job in JOBS[capability] if "hybrid" not in job for kernel in HYBRID_KERNELS}
    absent |= {(job, "row_kernel") for job in JOBS[capability] if "reproducible" in job}
    assert {(variant.job, variant.kernel) for variant in variants} == expected - fused - absent


def test_no_batch_needs_a_variant_that_the_warm_up_lacks(variants):
    assert [variant for variant in variants if variant.live] == []


def test_every_variant_fits_in_registers_and_shared_memory(variants, capability):
    most = SHARED_BYTES[capability]
    assert [variant for variant in variants if variant.spilled_bytes or variant.shared_bytes > most] == []


def test_products_load_ahead_and_use_tensor_cores_unless_in_float32(variants, capability):
    best = "wgmma" if capability == 90 else "mma"
    for job, kernel in itertools.product(JOBS[capability], ["attention_kernel", "product_kernel"]):
        own = [variant for variant in variants if (variant.job, variant.kernel) == (job, kernel)]
        assert all(variant.async_copies for variant in own)
        used = {tuple(variant.products) for variant in own}
        if "float32" in job:
            assert used == {()}
        else:  # equal bits need one family of instructions
            assert used == {(best,)} if "reproducible" in job else used == {("mma",), (best,)}

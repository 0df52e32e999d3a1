"""Products over 8-bit weights on the GPU back end, against the reference on what the codes stand for."""

import pytest
import torch

from splitserve.kernels.interface import Matrix, Quantized
from splitserve.kernels.reference import ReferenceBackend
from support.gpu import DEVICE, DTYPES, TRITON_MARKS, gpu_backend

pytest.importorskip("triton")
from splitserve.kernels.gpu.activations import Norm
from splitserve.kernels.gpu.products import streaming_shapes, with_triton
from support.gpu_drivers import even_products

pytestmark = TRITON_MARKS
REFERENCE = ReferenceBackend(torch.float32)
OUTPUTS, INPUTS = 70, 272


def error(actual, expected):
    return ((actual.float().cpu() - expected).norm() / expected.norm()).item()


def matrices(ops, kind, gated):
    """A quantised layer, and the same one widened for the reference."""
    torch.manual_seed(0)
    rows, (scheme, _, blocked) = OUTPUTS << gated, kind.partition("-")
    weight, bias = torch.randn(rows, INPUTS) * torch.rand(rows, 1) / 8, torch.randn(rows) / 4
    codes, scales = ops.quantize(weight, gated, scheme)
    assert codes.itemsize == 1 and error(codes.float() * scales, weight) < (0.01 if scheme == "int8" else 0.03)
    if blocked:
        scales = scales * (0.5 + torch.rand(rows, 3).to(DEVICE))
    wide = codes.float() * (scales.repeat_interleave(128, 1)[:, :INPUTS] if blocked else scales)
    ours = Matrix(torch.empty(0), OUTPUTS, gated, bias.to(DEVICE), Quantized(codes, scales))
    return ours, Matrix(wide.cpu(), OUTPUTS, gated, bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", ["int8", "fp8", "fp8-blocks"])
def test_products_match_the_widened_weights(dtype, gated, kind):
    ops, tolerance = gpu_backend(dtype), max(2 * torch.finfo(dtype).eps, 1e-5)
    ours, theirs = matrices(ops, kind, gated)
    x, residual, scales = torch.randn(20, INPUTS).to(dtype), torch.randn(20, OUTPUTS).to(dtype), torch.rand(INPUTS)
    actual = ops.linear(x.to(DEVICE), ours, residual.to(DEVICE, copy=True))
    assert error(actual, REFERENCE.linear(x, theirs, residual)) < tolerance
    for few in (x[:1], x[:3]):
        for shape in streaming_shapes(len(few), dtype, gated, ops.driver.card):
            fused = with_triton(Norm(few.to(DEVICE), scales.to(DEVICE), 1e-5), ours, None, dtype, shape)
            assert error(fused, REFERENCE.linear(REFERENCE.norm(few, scales, 1e-5), theirs)) < tolerance


@pytest.mark.parametrize("kind", ["int8", "fp8-blocks"])
@pytest.mark.parametrize("gated", [False, True])
@even_products()
def test_reproducible_products_give_a_row_equal_bits_in_any_batch(kind, gated):
    ops = gpu_backend(DTYPES[-1], reproducible=True)
    matrix, x = matrices(ops, kind, gated)[0], torch.randn(520, INPUTS).to(DEVICE, ops.dtype)
    whole = ops.linear(x, matrix)
    for rows in (slice(149, 150), slice(3, 40), slice(7, 150)):
        assert torch.equal(ops.linear(x[rows], matrix), whole[rows])

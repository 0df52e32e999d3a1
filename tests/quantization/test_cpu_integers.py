"""Integer products on the CPU, against the unquantised reference and against their definition in plain torch."""

import math

import pytest
import torch
from torch.nn import functional

from splitserve.configs.folders import cache_folder
from splitserve.kernels.cpu.backend import CpuBackend
from splitserve.kernels.interface import WEIGHT_BITS, Matrix
from splitserve.kernels.reference import ReferenceBackend

REFERENCE = ReferenceBackend(torch.float32)
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for i in range(64)] for j in range(64)], dtype=torch.float64)
NOISE = {"int8": 0.02, "int6": 0.06}  # on normally distributed values, as a share of the result's length


def backend(threads):
    return CpuBackend(torch.bfloat16, threads, cache_folder(), None)


@pytest.fixture(scope="module")
def cpu():
    return backend(2)


@pytest.fixture(params=NOISE)
def scheme(request):
    torch.manual_seed(0)
    return request.param


def quantized(cpu, scheme, weight, gated=False, bias=None):
    return Matrix(torch.empty(0), len(weight) >> gated, gated, bias, cpu.quantize(weight, gated, scheme))


def error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def turned(x):
    return functional.pad(x.double(), (0, -x.shape[1] % 64)).unflatten(1, (-1, 64)) @ HADAMARD / 8


def as_defined(x, weight, scheme):
    """What the codes of the two operands stand for."""
    x, weight, top = turned(x), turned(weight).flatten(1), 2 ** WEIGHT_BITS[scheme] - 1
    unit = x.abs().amax(2, keepdim=True) / 127
    step = weight.abs().amax(1, keepdim=True) * 2 / top
    return ((x / unit).round() * unit).flatten(1), ((weight / step + top / 2).round() - top / 2) * step


@pytest.mark.parametrize(("outputs", "inputs"), [(16, 16), (63, 112), (208, 2576)])
def test_products_are_as_defined_and_near_the_unquantised(cpu, scheme, outputs, inputs):
    for gated, biased, added in [(False, False, False), (False, True, outputs % 16 == 0), (True, True, False)]:
        if gated and outputs % 16:
            continue
        weight = torch.randn(outputs << gated, inputs) / math.sqrt(inputs)
        bias = torch.randn(len(weight)) if biased else None
        x, residual = torch.randn(70, inputs).bfloat16(), torch.randn(70, outputs) if added else None
        exact = REFERENCE.linear(x, Matrix(weight, outputs, gated, bias), residual)
        codes, weight_codes = as_defined(x, weight, scheme)
        defined = REFERENCE.linear(codes, Matrix(weight_codes, outputs, gated, bias), residual)
        actual = cpu.linear(x, quantized(cpu, scheme, weight, gated, bias), residual)
        assert error(actual, defined) < (0.003 if gated else 0.001)  # float32 rounds a few ties the other way
        assert error(actual, exact) < NOISE[scheme]


def test_a_row_has_equal_bits_in_any_batch_and_on_any_threads(cpu, scheme):
    weight, x, alone = torch.randn(200, 2576), torch.randn(140, 2576).bfloat16(), backend(1)
    matrix = quantized(cpu, scheme, weight)
    assert all(map(torch.equal, matrix.quantized, alone.quantize(weight, False, scheme)))
    whole = cpu.linear(x, matrix)
    for count in (0, 1, 2, 3, 4, 5, 6, 7, 19, 67):
        rows = torch.randperm(len(x))[:count]
        assert torch.equal((alone if count % 2 else cpu).linear(x[rows], matrix), whole[rows])


def test_an_outlier_costs_only_its_own_group_and_little_there(cpu):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 512), torch.randn(8, 512).bfloat16()
    x[:, 70], weight[:, 70] = 100, 0
    assert error(cpu.linear(x, quantized(cpu, "int8", weight)), x.float() @ weight.T) < 0.05


def test_zeros_stay_zero_and_the_largest_codes_do_not_saturate(cpu):
    # One value in a group turns into 64 of equal size, so every code is at its limit.
    weight, x = torch.zeros(16, 128), torch.zeros(3, 128)
    weight[0, 0], weight[1, 0], x[0, 0], x[1, 0] = 3, -3, 2, -2
    torch.testing.assert_close(cpu.linear(x, quantized(cpu, "int8", weight)), x @ weight.T)

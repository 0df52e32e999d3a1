"""8-bit weights: whether their products are right, and what they gain."""

from collections.abc import Iterator

import torch

from splitserve.kernels.gpu import products
from splitserve.kernels.interface import SCALE_BLOCK, Matrix, Quantized, Scheme

from .agreement import ONE_OPERATION, PORTIONS, REFERENCE, ROWS, error, exact, streamed
from .rig import Rig, Row, Setup
from .speed import ceilings, first_token_seconds, step_seconds, weight_bytes


def schemes(rig: Rig) -> list[Scheme]:
    return ["int8"] if rig.on_gpu and torch.cuda.get_device_capability() < (8, 9) else ["int8", "fp8"]


def eight_bit_products(rig: Rig) -> Iterator[Row]:
    torch.manual_seed(0)
    fixed, inner = rig.backend(reproducible=True), rig.small.intermediate_size
    width = max(rig.small.hidden_size, 2 * SCALE_BLOCK)
    x, weight = torch.randn(ROWS, width).to(rig.device, rig.dtype), torch.randn(2 * inner, width) / width**0.5
    layers = {f"{scheme} by row": fixed.quantize(weight, True, scheme) for scheme in schemes(rig)}
    if by_row := layers.get("fp8 by row"):
        factors = 0.5 + torch.rand(len(weight), width // SCALE_BLOCK, device=rig.device)
        layers["fp8 by block"] = Quantized(by_row.codes, by_row.scales * factors)
    for name, layer in layers.items():
        wide = layer.codes.float() * layer.scales.repeat_interleave(width // layer.scales.shape[1], 1)
        expected = REFERENCE.linear(x.cpu(), Matrix(wide.cpu(), inner, True))
        matrix = Matrix(torch.empty(0), inner, True, None, layer)
        whole = fixed.linear(x, matrix)
        yield Row(f"Gated product, {name}", error(whole, expected), at_most=ONE_OPERATION)
        for how, rows, shape in streamed(rig, True):
            few = products.with_triton(x[:rows], matrix, None, rig.dtype, shape)
            yield Row(f"Gated product, {name}, {how}", error(few, expected[:rows]), at_most=ONE_OPERATION)
        fewer = torch.cat([fixed.linear(x[rows], matrix) for rows in PORTIONS])
        yield Row(f"Gated product, {name}, few rows against many", error(fewer, whole), at_most=exact(rig))


def eight_bit_speed(rig: Rig) -> Iterator[Row]:
    model = rig.large
    note = f"bandwidth allows {2 * ceilings(rig).bandwidth / weight_bytes(model):.4g}"
    for scheme in schemes(rig):
        with rig.engine(Setup(model, 0, quantization=scheme)) as client:
            step, prefill = step_seconds(rig, client, 1, rig.steps), first_token_seconds(rig, client)
        yield Row(f"{model.name} in {scheme}, one stream, tok/s", 1 / step, note=note)
        yield Row(f"{model.name} in {scheme}, prefill of {rig.prompt} tokens, ms", prefill * 1e3)

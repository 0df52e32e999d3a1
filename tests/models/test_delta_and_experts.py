"""The delta net and the experts on the CPU and Triton back ends, against the reference, at awkward shapes."""

from array import array

import pytest
import torch

from splitserve.configs.folders import cache_folder
from splitserve.kernels.batch import BatchBuffers, Sizes, Span
from splitserve.kernels.cpu.backend import CpuBackend
from splitserve.kernels.interface import DeltaNet, Experts, Matrix
from splitserve.kernels.reference import ReferenceBackend
from support.gpu import TRITON_MARKS, gpu_backend

REFERENCE = ReferenceBackend(torch.float32)


@pytest.fixture(params=["cpu", pytest.param("triton", marks=TRITON_MARKS)])
def ops(request):
    torch.manual_seed(0)
    return CpuBackend(torch.float32, 2, cache_folder(), None) if request.param == "cpu" else gpu_backend()


def test_a_state_is_saved_before_the_drafts_and_a_snapshot_is_only_read(ops):
    channels, width = 8 * 16, 2
    parameters = torch.randn(4, channels), -torch.rand(4), torch.randn(4), torch.randn(16)
    snapshot, live, other = [5, 2], [7, 0], [3, 6]
    steps = [
        [Span([0] * 2, 0, array("i", snapshot * 2), 0), Span([0] * 11, 0, array("i", other * 2), 0, drafts=10)],
        [Span([0] * 3, 2, array("i", snapshot + live), 0, drafts=3), Span([0], 1, array("i", other * 2), 0)],
        [Span([0] * 9, 2, array("i", snapshot + live), 0, drafts=2)],
        [Span([0], 9, array("i", live * 2), 0), Span([0], 2, array("i", snapshot + other), 0)],
    ]
    inputs = [torch.randn(sum(len(span.tokens) for span in spans), channels + 64 + 8) for spans in steps]

    def outputs(backend):
        device = backend.device
        net = DeltaNet(*(tensor.to(device) for tensor in parameters), 1e-6, 2, 4, width)
        pages = backend.new_pool(1, 2, 8, 16, 16)[0].fill_(torch.nan)
        buffers = BatchBuffers(16, 16, 16, backend.tile_rows, device)
        for index, (spans, x) in enumerate(zip(steps, inputs, strict=True)):
            batch = buffers.fill(spans)
            if backend.asynchronous:  # as in a graph
                batch = buffers.padded(Sizes(len(x), 3, 0, 0))
            yield backend.delta_net(x.to(device), net, pages, batch).cpu()
            assert pages[:, [1, 4, *(live if index < 2 else [])]].isnan().all()

    for ours, expected in zip(outputs(ops), outputs(REFERENCE), strict=True):
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("rows", "routed", "chosen", "shared"), [(0, 4, 2, True), (1, 33, 8, False), (70, 3, 3, True), (9, 5, 1, False)]
)
def test_experts_with_tied_scores(ops, rows, routed, chosen, shared):
    count = routed + shared
    gate_up, down = torch.randn(count * 128, 64) / 8, torch.randn(count * 64, 64) / 8
    x, residual, scores = torch.randn(rows, 64), torch.randn(rows, 64), torch.randint(-2, 2, (rows, count)).float()

    def result(backend):
        matrices = Matrix(backend.pack(gate_up, True), count * 64, True), Matrix(backend.pack(down), count * 64)
        x_, scores_, residual_ = (tensor.to(backend.device, copy=True) for tensor in (x, scores, residual))
        return backend.mix_experts(x_, scores_, Experts(*matrices, routed, chosen, shared, shared), residual_).cpu()

    torch.testing.assert_close(result(ops), result(REFERENCE), atol=1e-4, rtol=1e-4)

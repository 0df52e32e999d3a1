"""The GPU back end's forward operations against the reference."""

import random
from array import array

import pytest
import torch

from splitserve.kernels.batch import BatchBuffers, Span
from splitserve.kernels.interface import HeadNorms, Matrix
from splitserve.kernels.reference import ReferenceBackend
from support.gpu import DEVICE, DTYPES, ON_GPU, TRITON_MARKS, gpu_backend

pytest.importorskip("triton")
from splitserve.kernels.gpu.activations import Norm
from splitserve.kernels.gpu.products import streaming_shapes, with_triton
from support.gpu_drivers import even_products

pytestmark = TRITON_MARKS
reference = ReferenceBackend(torch.float32)
# TF32 would miss the first by a factor of ten.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


@pytest.fixture(params=DTYPES, ids=str)
def backend(request):
    torch.manual_seed(0)
    return gpu_backend(request.param)


def on_device(*tensors):
    return [tensor.to(DEVICE, copy=True) for tensor in tensors]


def assert_close(backend, actual, expected):
    tolerance = TOLERANCE[backend.dtype]
    torch.testing.assert_close(actual.cpu().float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True)


class Paged:
    """A batch of (start, rows) spans over shuffled blocks. Slots before each start are random, and the rest NaN."""

    def __init__(self, backend, extents, kv_heads, head_dim, block_size, window=None):
        needs = [-(-(start + rows) // block_size) for start, rows in extents]
        free = torch.randperm(sum(needs) + 2).tolist()
        self.pages = torch.full((kv_heads, len(free), 2, block_size, head_dim), torch.nan, dtype=backend.dtype)
        spans = []
        for (start, rows), need in zip(extents, needs, strict=True):
            blocks = array("i", [free.pop() for _ in range(need)])
            spans.append(Span([0] * rows, start, blocks, outputs=min(rows, 2)))
            for first, block in zip(range(0, start, block_size), blocks, strict=False):
                if window is None or first + block_size > start + 1 - window:
                    self.pages[:, block, :, : start - first].normal_()
        self.rows = sum(rows for _, rows in extents)
        self.host_batch, self.batch = (
            BatchBuffers(self.rows, sum(needs), block_size, backend.tile_rows, device).fill(spans)
            for device in (reference.device, DEVICE)
        )


def check_rotary_and_attention(
    backend, extents, kv_heads, group, head_dim, block_size, sharpness=1, window=None, width=None, normed=False
):
    paged = Paged(backend, extents, kv_heads, head_dim, block_size, window)
    host, batch, scale = paged.host_batch, paged.batch, sharpness * head_dim**-0.5
    qkv = torch.randn(paged.rows, (group + 2) * kv_heads * head_dim).to(backend.dtype)
    angles = 7 * torch.rand(max(map(sum, extents)), (width or head_dim) // 2)
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
    weights = 0.5 + torch.rand(2, head_dim)
    host_norms, norms = (HeadNorms(*both, 0.1) if normed else None for both in (weights, *on_device(weights)))

    *inputs, pages = on_device(qkv, rotary, paged.pages)
    queries = backend.rotate_and_cache(*inputs, pages, batch, norms)
    assert_close(backend, queries, reference.rotate_and_cache(qkv, rotary, paged.pages, host, host_norms))
    assert_close(backend, pages, paged.pages)

    expected = reference.attend(queries.cpu(), pages.cpu(), host.tiles, host.blocks, scale, window)
    assert expected.isfinite().all()
    assert_close(backend, backend.attend(queries, pages, batch.tiles, batch.blocks, scale, window), expected)
    selected = backend.select(queries, batch.output_rows)
    outputs = backend.attend(selected, pages, batch.output_tiles, batch.blocks, scale, window)
    assert_close(backend, outputs, expected[host.output_rows])


ATTENTION_CASES = {
    "first token": ([(0, 1)], 2, 4, 64, 16),
    "decoding, split": ([(700, 1), (3, 1)], 1, 4, 128, 16),
    "decoding, whole": ([(start, 1) for start in (0, 14, 15, 16, 62, 63, 64, 127, 128)], 1, 3, 64, 16),
    "a split that only the last token sees": ([(126, 3)], 1, 4, 64, 16),
    "a prompt's tail, split": ([(250, 13)], 1, 4, 128, 32),
    "prompts among streams": ([(0, 70), (90, 1), (61, 6), (5, 5)], 1, 3, 64, 16),
    "no grouping": ([(7, 66), (0, 16), (1, 17)], 2, 1, 32, 8),
    "a group wider than the narrow shape": ([(20, 1), (3, 7)], 1, 20, 16, 16),
    "the largest head": ([(130, 1), (10, 35)], 1, 2, 256, 128),
    "odd head and block sizes": ([(33, 1), (70, 9)], 3, 7, 80, 5),
}


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_rotary_and_attention(backend, case):
    check_rotary_and_attention(backend, *ATTENTION_CASES[case])


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(
    ("extents", "window"),
    [([(700, 1), (3, 1)], 300), ([(0, 70), (90, 1), (79, 6)], 16), ([(5, 3)], 1), ([(600, 2)], None)],
    ids=str,
)
def test_windows(extents, window, reproducible):
    torch.manual_seed(0)
    backend = gpu_backend(torch.float16, reproducible=reproducible)
    check_rotary_and_attention(backend, extents, 1, 2, 32, 16, window=window)


@pytest.mark.parametrize(("width", "normed"), [(80, True), (20, False), (48, True)])
def test_head_norms_and_partial_rotary(backend, width, normed):
    check_rotary_and_attention(backend, [(9, 3)], 2, 7, 80, 16, width=width, normed=normed)


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@even_products()
def test_reproducible_attention_gives_a_token_equal_bits_in_a_prompt_and_alone(dtype, window):
    """The first span crosses from one split to the next, and the second lies in the last, which has no end."""
    torch.manual_seed(0)
    backend = gpu_backend(dtype, reproducible=True)
    card = backend.driver.card
    extents = [(2 * card.split_keys - 30, 70), (card.most_splits * card.split_keys + 60, 30)]
    paged = Paged(backend, extents, 1, 32, 16)
    queries, pages = on_device(torch.randn(100, 128).to(dtype), torch.randn(paged.pages.shape).to(dtype))
    tiles, blocks = paged.batch.tiles, paged.batch.blocks
    # A large batch walks its splits in one program, and a lone token has a program for each.
    crowd = torch.cat([tiles, tiles.new_zeros(3 * card.processors, 4)])
    padded = torch.cat([queries, queries.new_zeros(len(crowd), 128)])  # more rows than tiles, as some tile is long
    together = backend.attend(padded, pages, crowd, blocks, 0.2, window)
    for row in (0, 29, 30, 69, 70, 99):
        tile = torch.tensor([[0, 1, paged.host_batch.positions[row], tiles[-1 if row >= 70 else 0, 3]]]).to(tiles)
        assert torch.equal(backend.attend(queries[row : row + 1], pages, tile, blocks, 0.2, window)[0], together[row])


def test_fp8_pages():
    if ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the card has no fp8")
    torch.manual_seed(0)
    backend = gpu_backend(torch.float16, kv_dtype=torch.float8_e4m3fn)
    paged, pool = Paged(backend, [(0, 20), (0, 1)], 1, 32, 16), backend.new_pool(1, 1, 5, 16, 32)
    # Values that fp8 holds exactly, and no rotation: the interpreter rounds to fp8 wrongly.
    qkv, rotary = torch.randn(21, 128).to(pool.dtype).half(), torch.tensor([[1.0] * 16 + [0.0] * 16] * 20)
    host, batch = paged.host_batch, paged.batch
    queries = reference.rotate_and_cache(qkv, rotary, paged.pages, host)
    backend.rotate_and_cache(*on_device(qkv, rotary), pool[0], batch)
    blocks = torch.arange(5)
    moved = backend.new_pool(1, 1, 5, 16, 32)
    backend.scatter(moved, blocks, backend.gather(pool, blocks))
    actual = backend.attend(*on_device(queries.half()), moved[0], batch.tiles, batch.blocks, 0.2)
    assert_close(backend, actual, reference.attend(queries, paged.pages, host.tiles, host.blocks, 0.2))


@pytest.mark.parametrize("seed", range(40 if ON_GPU else 4))
def test_rotary_and_attention_on_random_batches(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed)
    extents = [(choose.randrange(300), choose.choice([1, 1, 4, 5, 33, 65])) for _ in range(choose.randint(1, 3))]
    check_rotary_and_attention(gpu_backend(torch.float16), extents, 1, 4, 64, 16)


def test_attention_survives_scores_that_overflow_exp():
    torch.manual_seed(0)
    check_rotary_and_attention(gpu_backend(torch.float16), [(300, 1), (140, 6)], 1, 4, 64, 16, sharpness=60)


def test_a_pool_of_more_than_two_billion_elements():
    backend, blocks = gpu_backend(torch.float16), 2**20 + 1
    torch.manual_seed(0)
    try:
        pool = torch.empty(1, 2, blocks, 2, 16, 32, dtype=backend.dtype, device=DEVICE)  # the host maps it lazily
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space or GPU memory")
    last, small = torch.tensor([blocks - 1]), torch.zeros(2, 1, 2, 16, 32, dtype=backend.dtype)
    host, batch = (
        BatchBuffers(16, 1, 16, backend.tile_rows, device).fill([Span([0] * 16, 0, array("i", [block]), 0)])
        for device, block in [(reference.device, 0), (DEVICE, blocks - 1)]
    )
    qkv, rotary = torch.randn(16, 8 * 32).half(), torch.rand(16, 32)
    expected = reference.attend(
        reference.rotate_and_cache(qkv, rotary, small, host), small, host.tiles, host.blocks, 0.1
    )

    queries = backend.rotate_and_cache(*on_device(qkv, rotary), pool[0], batch)
    assert_close(backend, backend.attend(queries, pool[0], batch.tiles, batch.blocks, 0.1), expected)
    assert_close(backend, backend.gather(pool, last)[0], small)
    backend.scatter(pool, last, -small[None])
    assert torch.equal(pool[0, :, -1:].cpu(), -small)


@pytest.mark.parametrize(("block_size", "head_dim"), [(5, 16), (32, 80)])
def test_gather_and_scatter(backend, block_size, head_dim):
    pool, blocks = backend.new_pool(2, 3, 7, block_size, head_dim).normal_(), torch.tensor([6, 0, 3])
    expected = pool.cpu().clone()
    pages = backend.gather(pool, blocks)
    assert pages.is_cpu and pages.is_contiguous() and torch.equal(pages, reference.gather(expected, blocks))

    backend.scatter(pool, torch.tensor([1, 5]), pages[:, :, 1:])
    reference.scatter(expected, torch.tensor([1, 5]), pages[:, :, 1:])
    assert torch.equal(pool.cpu(), expected)


@pytest.mark.parametrize(("rows", "width"), [(0, 64), (1, 16), (5, 960), (2, 4112)])
def test_norm(backend, rows, width):
    # Squares of the first row overflow float16, and epsilon dominates the second.
    sizes = torch.tensor([1e3, 1e-3, 1, 1, 0])[:rows, None]
    hidden, weight = (sizes * torch.randn(rows, width)).to(backend.dtype), torch.randn(width)
    assert_close(backend, backend.norm(*on_device(hidden, weight), 1e-5), reference.norm(hidden, weight, 1e-5))


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("gated", "with_residual"), [(False, False), (False, True), (True, False), (True, True)])
def test_linear(backend, rows, biased, gated, with_residual):
    outputs = 1040
    x, residual = torch.randn(rows, 48).to(backend.dtype), torch.randn(rows, outputs).to(backend.dtype)
    weight = (torch.randn(outputs * (1 + gated), 48) / 14).to(backend.dtype)
    bias = torch.randn(len(weight)) / 2

    def run(ops):
        matrix = Matrix(ops.pack(weight, gated), outputs, gated, bias.to(ops.device) if biased else None)
        return ops.linear(x.to(ops.device), matrix, residual.to(ops.device, copy=True) if with_residual else None)

    assert_close(backend, run(backend), run(reference))


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(5, 272, 70), (1, 2064, 11), (1, 16, 3)])
@pytest.mark.parametrize("gated", [False, True])
def test_streaming_products_with_everything_fused(backend, gated, rows, inputs, outputs):
    x, residual = (3 * torch.randn(rows, inputs)).to(backend.dtype), torch.randn(rows, outputs).to(backend.dtype)
    weight = (torch.randn(outputs << gated, inputs) / (2 * inputs**0.5)).to(x.dtype)
    bias, scales = torch.randn(outputs << gated), torch.rand(inputs)
    expected = reference.linear(reference.norm(x, scales, 2), Matrix(weight, outputs, gated, bias), residual)
    for shape in streaming_shapes(rows, backend.dtype, gated, backend.driver.card):
        hidden, scale, packed, offsets, sums = on_device(x, scales, weight, bias, residual)
        actual = with_triton(Norm(hidden, scale, 2.0), Matrix(packed, outputs, gated, offsets), sums, x.dtype, shape)
        assert_close(backend, actual, expected)


@pytest.mark.parametrize("gated", [False, True])
@even_products()
def test_reproducible_products_give_a_row_equal_bits_in_any_batch(backend, gated):
    ops = gpu_backend(backend.dtype, reproducible=True)
    x, weight = torch.randn(520, 144).to(ops.dtype), (torch.randn(70 << gated, 144) / 20).to(ops.dtype)
    matrix = Matrix(ops.pack(weight), 70, gated)
    whole = ops.linear(*on_device(x), matrix)
    assert_close(ops, whole, reference.linear(x, Matrix(weight, 70, gated)))
    for rows in (slice(149, 150), slice(3, 40), slice(7, 150), slice(0, 0)):
        assert torch.equal(ops.linear(*on_device(x[rows]), matrix), whole[rows])


def test_a_norm_that_is_kept_is_computed_before_its_source_changes():
    backend, hidden, scales, weight = gpu_backend(), torch.randn(2, 16), torch.rand(16), torch.randn(16, 16)

    def forward(ops):
        stream, matrix = hidden.to(ops.device, copy=True), Matrix(ops.pack(weight), 16)
        normed = ops.norm(stream, scales.to(ops.device), 1e-5)
        stream = ops.linear(ops.linear(normed, matrix), matrix, stream)
        return ops.linear(normed, matrix, stream)

    assert_close(backend, backend.run(forward, backend), forward(reference))


@pytest.mark.parametrize("tokens", [[], [1002, 0, 7, 7]])
def test_logits_of_embeddings_are_not_rounded_to_the_weights_precision(backend, tokens):
    weight, bias = torch.randn(1003, 48).to(backend.dtype), torch.randn(1003)

    def run(ops):
        table = Matrix(ops.pack(weight), len(weight), bias=bias.to(ops.device))
        return ops.logits(ops.embed(torch.tensor(tokens, dtype=torch.int32, device=ops.device), table), table).cpu()

    torch.testing.assert_close(run(backend), run(reference), atol=1e-4, rtol=1e-5)


def test_attention_over_no_rows(backend):
    paged = Paged(backend, [(0, 3)], 1, 16, 16)
    queries, pages = on_device(torch.empty(0, 32, dtype=backend.dtype), paged.pages)
    assert backend.attend(queries, pages, paged.batch.tiles[:0], paged.batch.blocks, 1.0).shape == (0, 32)

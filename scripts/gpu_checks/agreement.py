"""Whether the answers are right: kernels against the reference, graphs against eager, and split against mixed."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from splitserve.engine.protocol.keys import BLOCK_SIZE
from splitserve.kernels.batch import BatchBuffers
from splitserve.kernels.gpu import products
from splitserve.kernels.gpu.activations import Norm
from splitserve.kernels.interface import Backend, Draws, HeadNorms, Matrix
from splitserve.kernels.reference import ReferenceBackend

from .rig import Model, Reply, Rig, Row, Setup, spans_over

REFERENCE = ReferenceBackend(torch.float32)
ONE_OPERATION, WHOLE_MODEL, FP8 = 0.01, 0.05, 0.07  # limits on `error`; rounding KV to fp8 alone gives up to 0.054
ROWS, PORTIONS = 520, [slice(1), slice(1, 100), slice(100, None)]  # one for each fixed shape of product


def error(actual: Tensor, expected: Tensor) -> float:
    """The largest distance between two rows, as a share of the row's length."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def exact(rig: Rig) -> float:
    """The interpreter's products round by a row's place in its tile, so only a GPU is held to equal bits."""
    return 0 if rig.on_gpu else ONE_OPERATION


def kernels(rig: Rig) -> Iterator[Row]:
    torch.manual_seed(0)
    plain, fixed, window = rig.backend(), rig.backend(reproducible=True), rig.context // 3 + 1
    for model in dict.fromkeys([rig.small, rig.large]):
        attention = partial(attention_error, rig, model)
        yield Row(f"{model.name}: rotary and attention", attention(plain), at_most=ONE_OPERATION)
        yield Row(f"{model.name}: with a window and head norms", attention(plain, window), at_most=ONE_OPERATION)
        yield Row(f"{model.name}: reproducible attention", attention(fixed), at_most=ONE_OPERATION)
        if rig.on_gpu and torch.cuda.get_device_capability() >= (8, 9):
            fp8 = rig.backend(kv_dtype=torch.float8_e4m3fn)
            yield Row(f"{model.name}: attention over fp8", attention(fp8), at_most=FP8)
    yield from product_rows(rig, rig.small, plain, fixed)
    yield from sampling_rows(rig, plain)


def attention_error(rig: Rig, model: Model, backend: Backend, window: int | None = None) -> float:
    kv_heads, head_size, errors = model.num_key_value_heads, model.head_size, []
    streams = [(start, 1) for start in range(0, rig.context, 7)]
    for extents in [(rig.prompt, 1)], [(rig.context, 13)], [*streams, (5, rig.prompt // 7)]:
        spans, blocks = spans_over(extents)
        rows = sum(rows for _, rows in extents)
        qkv = torch.randn(rows, model.hidden_size + 2 * kv_heads * head_size).to(rig.dtype)
        pages = torch.randn(kv_heads, blocks, 2, BLOCK_SIZE, head_size).to(backend.kv_dtype)
        angles, weights = 7 * torch.rand(2 * rig.prompt, head_size // 2), 0.5 + torch.rand(2, head_size)
        results = []
        for ops in (backend, REFERENCE):
            batch = BatchBuffers(rows, blocks, BLOCK_SIZE, ops.tile_rows, ops.device).fill(spans)
            own = pages.to(ops.device, copy=True) if ops is backend else pages.to(rig.dtype)
            rotary, scales = torch.cat([angles.cos(), angles.sin()], 1).to(ops.device), weights.to(ops.device)
            norms = HeadNorms(scales[0], scales[1], 1e-6) if window else None
            queries = ops.rotate_and_cache(qkv.to(ops.device), rotary, own, batch, norms)
            results.append(ops.attend(queries, own, batch.tiles, batch.blocks, head_size**-0.5, window))
        errors.append(error(*results))
    return torch.tensor(errors).max().item()


def streamed(rig: Rig, gated: bool) -> Iterator[tuple[str, int, products.Shape]]:
    for rows in (1, 5):
        for shape in products.streaming_shapes(rows, rig.dtype, gated, rig.card):
            yield f"in tiles of {shape.rows} x {shape.outputs} x {shape.inputs}", rows, shape


def product_rows(rig: Rig, model: Model, plain: Backend, fixed: Backend) -> Iterator[Row]:
    width, inner = model.hidden_size, model.intermediate_size
    for gated in (False, True):
        x, residual = torch.randn(ROWS, width).to(rig.dtype), torch.randn(ROWS, inner).to(rig.dtype)
        weight, scales = (torch.randn(inner << gated, width) / width**0.5).to(rig.dtype), 0.5 + torch.rand(width)
        expected = REFERENCE.linear(REFERENCE.norm(x, scales, 1e-5), Matrix(weight, inner, gated), residual)
        x, residual, scales = x.to(rig.device), residual.to(rig.device), scales.to(rig.device)
        matrix, name = Matrix(plain.pack(weight), inner, gated), "gated product" if gated else "product"

        normed = plain.norm(x, scales, 1e-5)
        whole = fixed.linear(normed, matrix, residual.clone())
        results = {"by cuBLAS": plain.linear(normed, matrix, residual.clone()), "in fixed order": whole}
        for how, rows, shape in streamed(rig, gated):
            few = Norm(x[:rows], scales, 1e-5)
            results[how] = products.with_triton(few, matrix, residual[:rows].clone(), rig.dtype, shape)
        for how, result in results.items():
            yield Row(f"Norm and {name} {how}", error(result, expected[: len(result)]), at_most=ONE_OPERATION)
        fewer = [fixed.linear(normed[rows], matrix, residual[rows].clone()) for rows in PORTIONS]
        yield Row(f"Fixed-order {name}, few rows against many", error(torch.cat(fewer), whole), at_most=exact(rig))


def sampling_rows(rig: Rig, backend: Backend) -> Iterator[Row]:
    settings = torch.cartesian_prod(*map(torch.tensor, [[0, 0.8], [0.0, 20], [1, 0.6], [0, 0.1]]))
    temperature, top_k, top_p, min_p = settings.T
    logits, keys = 3 * torch.randn(len(settings), rig.small.vocab_size), torch.randint(2**62, (len(settings),))
    fields = temperature, top_k.int(), top_p, min_p, keys
    tokens = backend.sample(logits.to(rig.device), Draws(*(field.to(rig.device) for field in fields)))
    wrong = tokens.cpu() != REFERENCE.sample(logits, Draws(*fields))
    yield Row("Sampled tokens that differ", wrong.sum().item(), at_most=0)
    ours, theirs = backend.score(logits.to(rig.device), tokens, 20), REFERENCE.score(logits, tokens.cpu(), 20)
    yield Row("Top log-probabilities", error(ours.top_values, theirs.top_values), at_most=1e-4)


def graphs(rig: Rig) -> Iterator[Row]:
    yield Row("Logits, graphs against eager", graph_error(rig, reproducible=False), at_most=WHOLE_MODEL)
    yield Row("Reproducible logits, graphs against eager", graph_error(rig, reproducible=True), at_most=exact(rig))


def graph_error(rig: Rig, reproducible: bool) -> float:
    """Large batches come first, so that the small ones would meet what they leave behind."""
    most, model, loaded = rig.card.graph_rows, rig.small, rig.load(Setup(rig.small, 0, reproducible))
    batches = [[(3, most)], [(rig.context, 1)] * (rig.streams // 2 + 1), [(rig.context, 2), (9, 1)], [(rig.prompt, 1)]]
    backend, blocks = loaded.backend, max(spans_over(extents)[1] for extents in batches)
    pool = backend.new_pool(model.num_hidden_layers, model.num_key_value_heads, blocks, BLOCK_SIZE, model.head_size)
    forward = partial(loaded.model.forward, pool.normal_())
    buffers = BatchBuffers(most, blocks, BLOCK_SIZE, backend.tile_rows, rig.device)
    backend.prepare(forward, buffers, most, rig.streams)
    errors = []
    for extents in batches:
        batch = buffers.fill(spans_over(extents, model.vocab_size)[0])
        errors.append(error(backend.run(forward, batch).clone(), forward(batch)))
    return torch.tensor(errors).max().item()


def split(rig: Rig) -> Iterator[Row]:
    """Reproducible, so that any difference is a fault. The split requests run together, and the mixed ones alone."""
    setup = Setup(rig.small, 4 * rig.prompt + 8 * BLOCK_SIZE, reproducible=True)
    lengths, tokens = [rig.prompt + 1, rig.context + BLOCK_SIZE, 1], min(rig.steps, 24)
    with rig.prefill_worker(setup) as ready, rig.engine(setup) as client:
        mixed = [client.finish(client.submit(length, tokens, logprobs=0))[0] for length in lengths]
        source = ready()
        together = client.finish(*(client.submit(length, tokens, source, logprobs=0) for length in lengths))
        failures, received = client.engine.receiver.failures, client.engine.receiver.bytes_received
        route = "by CUDA IPC" if client.engine.pages.neighbourhood else "through host memory"
    yield Row("Transfers that failed", failures, at_most=0)
    yield Row("KV bytes received", received, at_least=1, note=route)
    yield Row("Log-probabilities, split against mixed", error(scores(together), scores(mixed)), at_most=exact(rig))
    differing = sum(ours.tokens != theirs.tokens for ours, theirs in zip(together, mixed, strict=True))
    yield Row("Replies that differ, split against mixed", differing, at_most=0)


def scores(replies: Sequence[Reply]) -> Tensor:
    return torch.tensor([[logprob.value for logprob in reply.logprobs] for reply in replies])

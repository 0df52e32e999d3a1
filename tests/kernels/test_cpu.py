"""The CPU kernels against the reference, and the promise that batches, chunks and threads change no bit."""

import math
import random
from array import array
from functools import partial

import pytest
import torch

from splitserve.configs.folders import cache_folder
from splitserve.kernels.batch import BatchBuffers, Span
from splitserve.kernels.cpu import target
from splitserve.kernels.cpu.backend import CpuBackend
from splitserve.kernels.interface import HeadNorms, Matrix
from splitserve.kernels.reference import ReferenceBackend

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32} | ({"fp16": torch.float16} if target.CONVERTS_FP16 else {})
BLOCKS = 96


@pytest.fixture(scope="module", params=DTYPES)
def cpu(request):
    return CpuBackend(DTYPES[request.param], 2, cache_folder(), None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


def assert_near(actual, expected, rounded_to=torch.float32):
    tolerance = max(torch.finfo(actual.dtype).eps, torch.finfo(rounded_to).eps, 2e-5)
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)


def matrices(cpu, outputs, inputs, gated=False, biased=False):
    """The same random layer for the CPU back end and for the reference."""
    weight = torch.randn(outputs * (1 + gated), inputs) / math.sqrt(inputs)
    bias = torch.randn(len(weight)) if biased else None
    return [Matrix(ops.pack(weight, gated), outputs, gated, bias) for ops in (cpu, ReferenceBackend(cpu.dtype))]


def rotary_table(dim):
    angles = torch.arange(BLOCKS * 16)[:, None] * 1000 ** -torch.linspace(0, 1, dim // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def scattered_tables(lengths):
    free = random.sample(range(BLOCKS), BLOCKS)
    return [array("i", [free.pop() for _ in range(math.ceil(length / 16))]) for length in lengths]


def buffers_for(ops):
    return BatchBuffers(1200, BLOCKS, 16, ops.tile_rows, ops.device)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 67, 140])
@pytest.mark.parametrize(("outputs", "inputs"), [(16, 16), (112, 48), (208, 2576)])
def test_linear_matches_the_reference(cpu, rows, outputs, inputs):
    reference, x = ReferenceBackend(cpu.dtype), torch.randn(rows, inputs).bfloat16()
    for gated, biased, added in [(False, False, False), (False, True, True), (True, False, False), (True, True, False)]:
        ours, theirs = matrices(cpu, outputs, inputs, gated, biased)
        residual = torch.randn(rows, outputs) if added else None
        expected = reference.linear(x, theirs, residual)
        assert_near(cpu.linear(x, ours, residual), expected)


def test_gates_saturate(cpu):
    ours, theirs = matrices(cpu, 32, 16, gated=True)
    x = (300 * torch.randn(8, 16)).bfloat16()
    expected = ReferenceBackend(cpu.dtype).linear(x, theirs)
    torch.testing.assert_close(cpu.linear(x, ours).float(), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("vocabulary", [1, 63, 1001])
def test_one_packed_table_gives_embeddings_and_logits(cpu, vocabulary):
    reference, (ours, theirs) = ReferenceBackend(cpu.dtype), matrices(cpu, vocabulary, 48, biased=True)
    tokens, x = torch.arange(vocabulary, dtype=torch.int32).flip(0), torch.randn(3, 48).bfloat16()
    assert torch.equal(cpu.embed(tokens, ours), reference.embed(tokens, theirs))
    assert_near(cpu.logits(x, ours), reference.logits(x, theirs))


def test_norm_and_select_match_the_reference(cpu):
    hidden, weight = 5 * torch.randn(37, 80), torch.randn(80)
    normed = cpu.norm(hidden, weight, 0.5)
    assert_near(normed, ReferenceBackend(cpu.dtype).norm(hidden, weight, 0.5))
    for x in hidden, normed:
        for rows in [], [36, 0, 0, 5]:
            assert torch.equal(cpu.select(x, torch.tensor(rows, dtype=torch.int32)), x[rows])


@pytest.mark.parametrize(("kv_heads", "group", "dim"), [(1, 1, 16), (2, 3, 64), (3, 2, 80), (1, 7, 128)])
def test_attention_matches_the_reference_in_a_pool_of_nan(cpu, kv_heads, group, dim):
    steps = [[(0, 1), (0, 127), (0, 300), (0, 16)], [(1, 2), (127, 129), (300, 301), (16, 51)]]
    tables, rotary = scattered_tables([2, 129, 301, 51]), rotary_table(dim)
    inputs = [torch.randn(sum(b - a for a, b in step), kv_heads * (group + 2) * dim) for step in steps]

    def results(ops):
        pages = ops.new_pool(1, kv_heads, BLOCKS, 16, dim).fill_(math.nan)[0]
        for step, qkv in zip(steps, inputs, strict=True):
            batch = buffers_for(ops).fill(
                [Span([0] * (b - a), a, t, 1) for (a, b), t in zip(step, tables, strict=True)]
            )
            queries = ops.rotate_and_cache(qkv, rotary, pages, batch)
            yield queries
            yield ops.attend(queries, pages, batch.tiles, batch.blocks, dim**-0.5)
            yield ops.attend(ops.select(queries, batch.output_rows), pages, batch.output_tiles, batch.blocks, 0.1)

    for ours, theirs in zip(results(cpu), results(ReferenceBackend(cpu.dtype)), strict=True):
        assert_near(ours, theirs, cpu.dtype)


@pytest.mark.parametrize("turning", [8, 40, 48])
def test_head_norms_and_partial_rotation_match_the_reference(cpu, turning):
    qkv, norms = torch.randn(40, 8 * 48), HeadNorms(torch.rand(48), torch.rand(48), 0.1)
    spans = [Span([0] * 40, 0, scattered_tables([40])[0], 1)]

    def results(ops):
        pages, batch = ops.new_pool(1, 2, BLOCKS, 16, 48)[0], buffers_for(ops).fill(spans)
        queries = ops.rotate_and_cache(qkv, rotary_table(turning), pages, batch, norms)
        return queries, ops.attend(queries, pages, batch.tiles, batch.blocks, 0.1)

    for ours, theirs in zip(results(cpu), results(ReferenceBackend(cpu.dtype)), strict=True):
        assert_near(ours, theirs, cpu.dtype)


@pytest.mark.parametrize("window", [1, 20, 128, 200, 1000])
def test_a_window_matches_the_reference_and_ignores_the_pages_before_it(cpu, window):
    qkv, table = torch.randn(400, 4 * 32), scattered_tables([400])[0]

    def whole(ops):
        pages, batch = ops.new_pool(1, 1, BLOCKS, 16, 32)[0], buffers_for(ops).fill([Span([0] * 400, 0, table, 1)])
        queries = ops.rotate_and_cache(qkv, rotary_table(32), pages.fill_(math.nan), batch)
        return ops.attend(queries, pages, batch.tiles, batch.blocks, 0.1, window), queries, pages

    result, queries, pages = whole(cpu)
    assert_near(result, whole(ReferenceBackend(cpu.dtype))[0], cpu.dtype)
    for start, stop in (140, 141), (250, 275), (383, 384), (391, 392):
        pages[:, list(table[: max(0, start + 1 - window) // 16])] = math.nan
        batch = buffers_for(cpu).fill([Span([0] * (stop - start), start, table, 1)])
        assert torch.equal(
            cpu.attend(queries[start:stop], pages, batch.tiles, batch.blocks, 0.1, window), result[start:stop]
        )


def test_sharing_a_prefix_with_neighbours_changes_no_bit(cpu):
    pages, trunk = cpu.new_pool(1, 2, BLOCKS, 16, 64).normal_()[0], random.choices(range(BLOCKS), k=40)
    for _ in range(20):
        spans = []
        for _ in range(random.randint(2, 9)):
            table = trunk[: random.choice([0, 1, 8, 23, 40, 40])] + random.choices(range(BLOCKS), k=42)
            spans.append(Span([0] * random.choice([1, 1, 1, 3, 18]), random.randrange(600), array("i", table[:40]), 1))
        queries = [torch.randn(len(span.tokens), 6 * 64) for span in spans]

        def attend(spans, queries):
            batch = BatchBuffers(200, 400, 16, cpu.tile_rows, cpu.device).fill(spans)
            return cpu.attend(torch.cat(queries), pages, batch.tiles, batch.blocks, 0.3)

        alone = [attend([span], [own]) for span, own in zip(spans, queries, strict=True)]
        assert torch.equal(attend(spans, queries), torch.cat(alone))


def test_attention_follows_scores_that_keep_rising(cpu):
    qkv, table = torch.randn(700, 48).bfloat16().float(), scattered_tables([700])[0]
    qkv[:, 0], qkv[:, 16] = 1, torch.arange(700) // 4
    unrotated = torch.cat([torch.ones(700, 8), torch.zeros(700, 8)], 1)

    def result(ops):
        pages, batch = ops.new_pool(1, 1, BLOCKS, 16, 16)[0], buffers_for(ops).fill([Span([0] * 700, 0, table, 1)])
        return ops.attend(ops.rotate_and_cache(qkv, unrotated, pages, batch), pages, batch.tiles, batch.blocks, 1.0)

    torch.testing.assert_close(result(cpu).float(), result(ReferenceBackend(cpu.dtype)), rtol=0.02, atol=0.02)


class Decoder:
    """Two layers that use every operation, with a vocabulary and an inner width that fill no panel."""

    def __init__(self, cpu):
        self.table, self.rotary, self.gain = matrices(cpu, 101, 80)[0], rotary_table(48), 1 + torch.rand(80)
        shapes = [(480, 80), (80, 288), (1040, 80, True), (80, 1040)]
        self.layers = [[matrices(cpu, *shape)[0] for shape in shapes] for _ in range(2)]

    def forward(self, ops, pool, batch):
        hidden = ops.embed(batch.tokens, self.table)
        for (qkv, out, gate_up, down), pages in zip(self.layers, pool, strict=True):
            queries = ops.rotate_and_cache(
                ops.linear(ops.norm(hidden, self.gain, 1e-5), qkv), self.rotary, pages, batch
            )
            hidden = ops.linear(ops.attend(queries, pages, batch.tiles, batch.blocks, 0.3), out, hidden)
            hidden = ops.linear(ops.linear(ops.norm(hidden, self.gain, 1e-5), gate_up), down, hidden)
        return ops.logits(ops.norm(ops.select(hidden, batch.output_rows), self.gain, 1e-5), self.table)

    def bind(self, ops):
        return partial(self.forward, ops, ops.new_pool(2, 2, BLOCKS, 16, 48).fill_(math.nan))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_batches_chunks_blocks_threads_and_replay_change_no_bit(cpu, threads):
    model, prompts = Decoder(cpu), [random.choices(range(101), k=length) for length in (700, 257, 33, 1)]
    whole = [Span(prompt, 0, scattered_tables([len(prompt)])[0], len(prompt)) for prompt in prompts]
    alone = [model.bind(cpu)(buffers_for(cpu).fill([span])) for span in whole]
    assert all(logits.isfinite().all() for logits in alone)

    random.seed(threads)
    ops = CpuBackend(cpu.dtype, threads, cache_folder(), None)
    forward, buffers, tables = model.bind(ops), buffers_for(ops), scattered_tables(map(len, prompts))
    done = [0] * len(prompts)
    # The first batch asks for no logits, and the second outgrows the first's recording.
    plans = [[(0, 3, 0)], [(0, 600, 600)]]
    while waiting := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
        chosen = random.sample(waiting, random.randint(1, len(waiting)))
        sizes = [min(random.choice([1, 1, 1, 2, 7, 16, 45]), len(prompts[i]) - done[i]) for i in chosen]
        plan = plans.pop(0) if plans else [(i, n, random.randint(0, n)) for i, n in zip(chosen, sizes, strict=True)]
        spans = [Span(prompts[i][done[i] : done[i] + n], done[i], tables[i], outputs) for i, n, outputs in plan]
        expected = torch.cat([alone[i][done[i] + n - outputs : done[i] + n] for i, n, outputs in plan])
        assert torch.equal(ops.run(forward, buffers.fill(spans)), expected)
        for i, n, _ in plan:
            done[i] += n


def test_another_block_size_is_refused(cpu):
    with pytest.raises(ValueError, match="blocks of 16"):
        cpu.new_pool(1, 1, 4, 32, 64)

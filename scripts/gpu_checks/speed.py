"""Speed, beside the card's measured ceilings, torch's flash attention and transformers. Targets are for an H100."""

import statistics
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from splitserve.engine.protocol.keys import BLOCK_SIZE
from splitserve.engine.protocol.messages import Source
from splitserve.kernels.batch import BatchBuffers

from .rig import Client, Model, Rig, Row, Setup, spans_over

PATIENT = 8  # a stream may run this many times its measured steps


class Ceilings(NamedTuple):
    bandwidth: float  # bytes a second
    arithmetic: float  # floating-point operations a second


class Times(NamedTuple):
    """In seconds."""

    one_stream: float  # a step
    many_streams: float  # a step
    prefill: float


@cache
def ceilings(rig: Rig) -> Ceilings:
    data = torch.ones(rig.card.memory // 128, device=rig.device)
    target, size = torch.empty_like(data), 2 * rig.prompt
    bandwidth = max(data.nbytes / rig.seconds(data.sum), 2 * data.nbytes / rig.seconds(partial(target.copy_, data)))
    left, right = torch.randn(2, size, size, device=rig.device, dtype=rig.dtype)
    return Ceilings(bandwidth, 2 * size**3 / rig.seconds(partial(torch.mm, left, right.T)))


def card(rig: Rig) -> Iterator[Row]:
    yield Row("Memory bandwidth, TB/s", ceilings(rig).bandwidth / 1e12)
    yield Row("Matmul rate, TFLOP/s", ceilings(rig).arithmetic / 1e12)


def attention_seconds(rig: Rig, extents: Sequence[tuple[int, int]]) -> float:
    model, backend, (spans, blocks) = rig.large, rig.backend(), spans_over(extents)
    rows = sum(rows for _, rows in extents)
    batch = BatchBuffers(rows, blocks, BLOCK_SIZE, backend.tile_rows, rig.device).fill(spans)
    pages = backend.new_pool(1, model.num_key_value_heads, blocks, BLOCK_SIZE, model.head_size)[0].normal_()
    queries = torch.randn(rows, model.hidden_size, device=rig.device, dtype=rig.dtype)
    return rig.seconds(partial(backend.attend, queries, pages, batch.tiles, batch.blocks, model.head_size**-0.5))


def attention(rig: Rig) -> Iterator[Row]:
    model = rig.large
    read = rig.streams * rig.context * model.token_bytes / model.num_hidden_layers
    rate = read / attention_seconds(rig, [(rig.context - 1, 1)] * rig.streams)
    yield Row(
        "Decode attention, share of bandwidth", rate / ceilings(rig).bandwidth, 0.8, note=f"{rate / 1e12:.3g} TB/s"
    )

    def heads(count: int) -> Tensor:
        return torch.randn(1, count, rig.prompt, model.head_size, device=rig.device, dtype=rig.dtype)

    operands = heads(model.num_attention_heads), heads(model.num_key_value_heads), heads(model.num_key_value_heads)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = rig.seconds(lambda: scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True))
    speed = flash / attention_seconds(rig, [(0, rig.prompt)])
    yield Row("Prefill attention over torch's flash attention", speed, 1, note=f"flash takes {flash * 1e3:.3g} ms")


def step_seconds(rig: Rig, client: Client, streams: int, context: int) -> float:
    """The mean step, once every stream runs. Streams gain a token for each step that the prompts take."""
    lead = streams * context // rig.prompt // 2 + rig.steps // 2 if streams > 1 else 0
    replies = [client.submit(context - lead, min(PATIENT * rig.steps, rig.prompt)) for _ in range(streams)]
    client.until(lambda: len(replies[-1].times) > rig.steps)
    client.abort_all()
    return (replies[-1].times[rig.steps] - replies[-1].times[1]) / (rig.steps - 1)


def first_token_seconds(rig: Rig, client: Client, source: Source | None = None) -> float:
    replies = [client.finish(client.submit(rig.prompt, 1, source))[0] for _ in range(5 if rig.on_gpu else 1)]
    return statistics.median(reply.times[0] - reply.submitted for reply in replies)


def weight_bytes(model: Model) -> int:
    """What a step reads: every layer, and the output's matrix."""
    return 2 * (model.layer_weights + model.vocab_size * model.hidden_size)


def one_stream_row(rig: Rig, model: Model, step: float, required: int) -> Row:
    most = ceilings(rig).bandwidth / weight_bytes(model)
    return Row(f"{model.name}, one stream, tok/s", 1 / step, required, note=f"bandwidth allows {most:.4g}")


def small_model(rig: Rig) -> Iterator[Row]:
    with rig.engine(Setup(rig.small, 0)) as client:
        yield one_stream_row(rig, rig.small, step_seconds(rig, client, 1, rig.steps), 700)


def large_times(rig: Rig, reproducible: bool) -> Times:
    setup = Setup(rig.large, rig.streams * (rig.context + rig.steps + 2 * BLOCK_SIZE), reproducible)
    with rig.engine(setup) as client:
        one, many = step_seconds(rig, client, 1, rig.steps), step_seconds(rig, client, rig.streams, rig.context)
        return Times(one, many, first_token_seconds(rig, client))


def large_model(rig: Rig) -> Iterator[Row]:
    model, limits, times = rig.large, ceilings(rig), large_times(rig, reproducible=False)
    yield one_stream_row(rig, model, times.one_stream, 160)

    weights = max(weight_bytes(model) / limits.bandwidth, rig.streams * weight_bytes(model) / limits.arithmetic)
    roofline = weights + rig.streams * rig.context * model.token_bytes / limits.bandwidth
    name = f"{model.name}, {rig.streams} streams at {rig.context} tokens, share of the roofline"
    yield Row(name, roofline / times.many_streams, 0.7, note=f"{rig.streams / times.many_streams:.5g} tok/s")

    # The last layer needs only keys and values, but for one row.
    layers = model.num_hidden_layers
    products = 2 * rig.prompt * model.layer_weights / layers + 2 * rig.prompt**2 * model.hidden_size
    operations = (layers - 1) * products + rig.prompt * model.hidden_size * model.token_bytes / layers
    name = f"{model.name}, prefill of {rig.prompt} tokens, share of the matmul rate"
    yield Row(name, operations / times.prefill / limits.arithmetic, 0.65, note=f"{times.prefill * 1e3:.4g} ms")

    for work, plain, fixed in zip(Times._fields, times, large_times(rig, reproducible=True), strict=True):
        yield Row(f"Time with --reproducible over without, {work.replace('_', ' ')}", fixed / plain, at_most=1.2)


def interference(rig: Rig, client: Client, source: Source | None) -> tuple[float, float]:
    """While long prompts arrive one after another: the streams' longest pause, and all tokens a second."""
    streams = [client.submit(rig.steps, min(PATIENT * 4 * rig.steps, rig.prompt)) for _ in range(rig.streams // 16 + 1)]
    client.until(lambda: streams[-1].times)
    before = len(streams[-1].times) - 1
    prompts = [client.finish(client.submit(rig.prompt, 1, source))[0] for _ in range(8 if rig.on_gpu else 1)]
    client.abort_all()
    times = streams[-1].times[before:]
    tokens = len(streams) * (len(times) - 1) + len(prompts) * rig.prompt
    return max(b - a for a, b in pairwise(times)), tokens / (prompts[-1].times[0] - times[0])


def split_on_one_gpu(rig: Rig) -> Iterator[Row]:
    setup = Setup(rig.large, 16 * rig.prompt)
    with rig.prefill_worker(setup) as ready:
        source = ready()  # first, since start-up measures the card
        with rig.engine(setup) as client:
            step = step_seconds(rig, client, 1, rig.prompt - rig.steps)
            mixed, split = (first_token_seconds(rig, client, origin) for origin in (None, source))
            note = f"mixed takes {mixed * 1e3:.4g} ms, and a step {step * 1e3:.3g}"
            added = max(split - mixed, 0) * 1e3
            yield Row("First-token time that splitting adds, ms", added, at_most=(step + 0.05 * mixed) * 1e3, note=note)
            (pause, rate), (split_pause, split_rate) = (interference(rig, client, origin) for origin in (None, source))
            if failures := client.engine.receiver.failures:
                raise RuntimeError(f"{failures} transfers failed")
    yield Row("One GPU, split: a stream's longest pause, ms", split_pause * 1e3, note=f"mixed: {pause * 1e3:.4g}")
    yield Row("One GPU, split: prompt and reply tok/s", split_rate, note=f"mixed: {rate:.5g}")


MEASUREMENTS = [card, attention, small_model, large_model, split_on_one_gpu]


def peer(rig: Rig) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, LlamaConfig

    for model in dict.fromkeys([rig.small, rig.large]):
        with rig.device:
            theirs = AutoModelForCausalLM.from_config(LlamaConfig(**msgspec.structs.asdict(model)), dtype=rig.dtype)
        generation = GenerationConfig(max_new_tokens=rig.steps, do_sample=False, eos_token_id=-1)
        batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256, auto_switch_to_flash=False)
        (reply,) = theirs.generate_batch([[1] * rig.steps], generation, batching, record_timestamps=True).values()
        step = statistics.median(b - a for a, b in pairwise(reply.timestamps))
        yield Row(f"{model.name}, one stream, tok/s", 1 / step, note="transformers' continuous batching, with SDPA")

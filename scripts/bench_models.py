#!/usr/bin/env python3
"""Times each model family on the CPU beside transformers: published shapes, made-up bfloat16 weights, no speculation.

The large models keep their published widths and have two layers, as their names here say.
"""

import argparse
import copy
import gc
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.settings import EngineConfig, LinkConfig, ModelConfig, WorkerConfig
from splitserve.engine.engine import Engine
from splitserve.engine.loading.backends import open_backend
from splitserve.engine.loading.load import load
from splitserve.engine.protocol.messages import Submit
from splitserve.engine.protocol.request import Request, Sampling
from splitserve.engine.protocol.sockets import Sockets
from splitserve.engine.transfer.endpoint import Endpoint

PROMPT, SHORT_PROMPT, STEPS, STREAMS = 256, 16, 8, 8
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"]
TIED = {"tie_word_embeddings": True}
# The architecture, its `SIZES`, and whatever else differs from transformers' defaults.
MODELS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "Mistral-7B-v0.3-2-layers": ("Mistral", [32768, 4096, 2, 32, 8, 128], {"sliding_window": None}),
    "Qwen2.5-0.5B": ("Qwen2", [151936, 896, 24, 14, 2, 64], TIED | {"intermediate_size": 4864}),
    "Qwen3-0.6B": ("Qwen3", [151936, 1024, 28, 16, 8, 128], TIED | {"intermediate_size": 3072}),
    "Qwen3-30B-A3B-2-layers": ("Qwen3Moe", [151936, 2048, 2, 32, 4, 128], {"norm_topk_prob": True}),
    "gemma-3-1b": ("Gemma3", [262144, 1152, 26, 4, 1, 256], {"intermediate_size": 6912, "sliding_window": 512}),
    "Qwen3.5-0.8B": (
        "Qwen3_5",
        [248320, 1024, 24, 8, 2, 256],
        TIED | {"intermediate_size": 3584, "linear_num_value_heads": 16},
    ),
    "Qwen3.5-35B-A3B-2-layers": (
        "Qwen3_5Moe",
        [248320, 2048, 2, 16, 2, 256],
        {"layer_types": ["linear_attention", "full_attention"]},
    ),
}
# Given prompts, it yields once they have their first tokens, and again after each further token.
Generate = Callable[[list[list[int]]], Iterator[None]]


def write_model(name: str, parent: Path) -> Path:
    """A folder with everything but weights."""
    family, sizes, rest = MODELS[name]
    fields = dict(zip(SIZES, sizes, strict=True)) | copy.deepcopy(rest)
    kind = getattr(transformers, f"{family}ForCausalLM")
    kind.config_class(architectures=[kind.__name__], dtype="bfloat16", **fields).save_pretrained(parent / name)
    for file in Checkpoint.open(ModelConfig(model=TOKENIZER)).folder.glob("tokenizer*.json"):
        shutil.copy(file, parent / name)
    return parent / name


@contextmanager
def ours(folder: Path) -> Iterator[Generate]:
    settings = EngineConfig(device="cpu", load_format="dummy", prefix_caching=False, speculate="off")
    backend = open_backend(settings, torch.device("cpu"), torch.bfloat16)
    backend.weight_format = None  # made-up weights are not worth keeping on disk
    loaded = load(Checkpoint.open(ModelConfig(model=str(folder), max_model_len=1024)), settings, backend)

    def generate(prompts: list[list[int]]) -> Iterator[None]:
        for ticket, prompt in enumerate(prompts):
            engine.submit(Submit(ticket, Request("", prompt, STEPS + 1, Sampling(temperature=0))))
        while True:
            if outputs := engine.step():
                assert [len(output.tokens) for output in outputs] == [1] * len(prompts)
                yield

    with (
        closing(Sockets(LinkConfig())) as sockets,
        closing(Endpoint.open(sockets, WorkerConfig(), 5)) as endpoint,
        closing(Engine(loaded, settings, endpoint)) as engine,
    ):
        yield generate
    backend.rest()


@contextmanager
def theirs(folder: Path) -> Iterator[Generate]:
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    model.tie_weights()
    noise = torch.empty(1_000_003).uniform_(-0.03, 0.03).bfloat16()
    for name, parameter in model.named_parameters():
        for piece in parameter.data.view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)] + 1 if name.endswith("norm.weight") else noise[: len(piece)])

    def generate(prompts: list[list[int]]) -> Iterator[None]:
        tokens, cache = torch.tensor(prompts), None
        while True:
            result = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = result.logits.argmax(2), result.past_key_values
            yield

    with torch.inference_mode():
        yield generate


def rates(generate: Generate) -> list[float]:
    """Tokens a second: of a prompt, of one stream after it, and of several streams. Each is the better of two runs."""

    def run(streams: int, length: int) -> list[float]:
        steps, started = generate(torch.randint(30000, (streams, length)).tolist()), time.perf_counter()
        next(steps)
        first = time.perf_counter()
        for _ in range(STEPS):
            next(steps)
        return [streams * length / (first - started), streams * STEPS / (time.perf_counter() - first)]

    torch.manual_seed(0)
    return [*map(max, *(run(1, PROMPT) + run(STREAMS, SHORT_PROMPT)[1:] for _ in range(2)))]


def measure(side: Callable[[Path], Any], folder: Path) -> list[float]:
    gc.collect()  # the model before
    with side(folder) as generate:
        return rates(generate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--write", type=Path, help="only write the models' folders here, for --load-format dummy")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(unknown)}")
    if options.write:
        print(*(write_model(name, options.write) for name in options.models), sep="\n")
        return
    print(f"Tokens a second, ours / transformers': {PROMPT}-token prompt, 1 stream, {STREAMS} streams")
    for name in options.models:
        with tempfile.TemporaryDirectory() as parent:
            folder = write_model(name, Path(parent))
            pairs = zip(measure(ours, folder), measure(theirs, folder), strict=True)
        print(f"{name:26}", *(f"{a:7.1f} /{b:7.1f} ({a / b:.2f}x)" for a, b in pairs), flush=True)


if __name__ == "__main__":
    main()

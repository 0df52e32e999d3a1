#!/usr/bin/env python3
"""Measures what quantisation costs, on any plain text file.

    scripts/quantization_quality.py MODEL TEXT [--tokens 20000] [--schemes int8 small-copy]

Text is cut as llama.cpp's llama-perplexity cuts it, so that the figures compare: into pieces of 512 tokens, of which
the second half is scored. Agreement is how often both models draw the same token from the same noise.
"""

import argparse
import math
from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.settings import EngineConfig, ModelConfig
from splitserve.engine.loading.load import load, load_small_copy
from splitserve.engine.protocol.keys import BLOCK_SIZE
from splitserve.kernels.batch import BatchBuffers, Span
from splitserve.kernels.interface import Draws

PIECE, SCORED, TEMPERATURE = 512, 256, 0.8

Predictor = Callable[[list[int]], tuple[Tensor, Tensor]]


def predictor(checkpoint: Checkpoint, scheme: str | None) -> Predictor:
    """Gives the log-probabilities that predict a piece's scored tokens, and a draw from each."""
    small = scheme == "small-copy"
    loaded = load(checkpoint, EngineConfig.model_validate({"quantization": None if small else scheme}))
    if len(loaded.plan.groups) > 1:
        raise SystemExit("this script needs a model whose layers all attend alike")
    ops, model, blocks = loaded.backend, load_small_copy(loaded) if small else loaded.model, PIECE // BLOCK_SIZE
    pool = ops.new_pool(loaded.plan.layers, loaded.plan.kv_heads, blocks, BLOCK_SIZE, loaded.plan.head_size)
    buffers = BatchBuffers(PIECE, blocks, BLOCK_SIZE, ops.tile_rows, ops.device)
    forward, ones = partial(model.forward, pool), torch.ones(SCORED - 1, device=ops.device)
    draws = Draws(TEMPERATURE * ones, 0 * ones.int(), ones, 0 * ones, ones.cumsum(0).long())

    def predict(piece: list[int]) -> tuple[Tensor, Tensor]:
        logits = ops.run(forward, buffers.fill([Span(piece, 0, array("i", range(blocks)), SCORED)]))[:-1]
        drawn = ops.sample(logits, draws._replace(keys=draws.keys * sum(piece)))
        return logits.log_softmax(1), drawn

    return predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=20000, help="how many to read; half of them are scored")
    parser.add_argument("--schemes", nargs="+", choices=["int8", "fp8", "small-copy"], default=["int8"])
    options = parser.parse_args()

    checkpoint = Checkpoint.open(ModelConfig(model=options.model, max_model_len=PIECE))
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    tokens, pieces = tokenizer.encode(options.text.read_text()).ids, math.ceil(options.tokens / PIECE)
    if len(tokens) < pieces * PIECE:
        parser.error(f"{options.text} has {len(tokens)} tokens, and {pieces * PIECE} are needed")
    predictors = {scheme: predictor(checkpoint, scheme) for scheme in [None, *options.schemes]}
    totals = {scheme: torch.zeros(3, dtype=torch.float64) for scheme in predictors}
    for start in range(0, pieces * PIECE, PIECE):
        piece = tokens[start : start + PIECE]
        results = {scheme: predict(piece) for scheme, predict in predictors.items()}
        exact, exact_draws = results[None]
        shares = exact.exp()
        for scheme, (scores, draws) in results.items():
            surprise = -scores[range(SCORED - 1), piece[1 - SCORED :]].mean()
            divergence = (exact - scores).mul_(shares).sum(1).mean()
            totals[scheme] += torch.stack([surprise, divergence, (draws == exact_draws).float().mean()]).cpu() / pieces

    print(f"{pieces * PIECE} tokens read, {pieces * (SCORED - 1)} scored")
    print(f"{'':12}{'perplexity':>11}{'change':>9}{'mean KL':>10}{'agreement':>11}")
    for scheme, (surprise, divergence, agreement) in totals.items():
        change = (surprise - totals[None][0]).expm1()
        print(f"{scheme or 'unquantised':12}{surprise.exp():11.4f}{change:+9.2%}{divergence:10.5f}{agreement:11.1%}")


if __name__ == "__main__":
    main()

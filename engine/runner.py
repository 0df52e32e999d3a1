"""Runs a step's chunks through the model, and turns their logits into outputs."""

from functools import partial

import torch
from torch import Tensor

from ..kernels.batch import BatchBuffers, Span
from .cache.pages import Pages
from .generation import Generation
from .loading.load import Loaded
from .protocol.keys import BLOCK_SIZE, blocks_for
from .protocol.messages import Logprob, Output
from .sampling.sampler import sample, score
from .scheduler import Chunk, Scheduler


class Runner:
    def __init__(self, loaded: Loaded, pages: Pages, scheduler: Scheduler) -> None:
        self._backend, self._pages = loaded.backend, pages
        self._forward = partial(loaded.model.forward, pages.settled())
        table = min(scheduler.max_sequences, scheduler.max_tokens) * blocks_for(loaded.checkpoint.max_model_len)
        self._buffers = BatchBuffers(
            scheduler.max_tokens, table, BLOCK_SIZE, self._backend.tile_rows, self._backend.device
        )

    def run(self, chunks: list[Chunk]) -> Tensor:
        """Writes the chunks' KV, and returns the logits that they asked for."""
        self._pages.settled()
        spans = [Span(s.tokens[start:end], start, s.blocks, outputs) for s, start, end, outputs in chunks]
        return self._backend.run(self._forward, self._buffers.fill(spans))

    def emit(self, chunks: list[Chunk], logits: Tensor) -> list[Output]:
        """An output for each generation whose chunk reached its last token."""
        outputs: list[Output] = []
        sampling: dict[int, Generation] = {}
        row = 0
        for generation, _, end, count in chunks:
            row += count
            if not count or not isinstance(generation, Generation):
                continue
            if generation.prompt_logprobs is not None:
                generation.prompt_logprobs += self._score_prompt(generation, logits[row - count : row], end - count)
            if end == len(generation.tokens) and generation.reply.finish:
                outputs.append(generation.emit(None))
            elif end == len(generation.tokens):
                sampling[row - 1] = generation
        if sampling:
            outputs += self._sample(_rows(logits, list(sampling)), list(sampling.values()))
        return outputs

    def _sample(self, logits: Tensor, generations: list[Generation]) -> list[Output]:
        tokens = sample(self._backend, logits, [generation.reply for generation in generations])
        tops = {row: top for row, g in enumerate(generations) if (top := g.reply.request.logprobs) is not None}
        logprobs: dict[int, Logprob] = {}
        if tops:
            scores = score(self._backend, _rows(logits, list(tops)), [tokens[row] for row in tops], [*tops.values()])
            logprobs = dict(zip(tops, scores, strict=True))
        return [generation.emit(tokens[row], logprobs.get(row)) for row, generation in enumerate(generations)]

    def _score_prompt(self, generation: Generation, logits: Tensor, position: int) -> list[Logprob]:
        following = generation.tokens[position + 1 : position + 1 + len(logits)]
        tops = [generation.reply.request.prompt_logprobs or 0] * len(following)
        return score(self._backend, logits[: len(following)], following, tops) if following else []


def _rows(logits: Tensor, rows: list[int]) -> Tensor:
    return logits if len(rows) == len(logits) else logits.index_select(0, torch.tensor(rows, device=logits.device))

"""Launches a step's forward pass and its sampling, and collects the tokens, on a GPU one step later."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from ..kernels.batch import BatchBuffers, side_by_side
from ..kernels.interface import Download
from .cache.pages import Pages
from .generation import Generation
from .loading.load import Loaded
from .protocol.keys import BLOCK_SIZE, blocks_for
from .protocol.messages import Logprob, Output
from .sampling.sampler import logprobs, sample
from .scheduler import Chunk, Scheduler


@dataclass
class Flight:
    """A step whose tokens the host has not seen yet."""

    generations: list[Generation]
    tokens: Tensor | None  # on the device, where the next step can use them at once
    tops: dict[int, int]  # the rows that want log-probabilities, and how many alternatives
    results: Download  # the tokens, then the scores of those rows


class Runner:
    def __init__(self, loaded: Loaded, pages: Pages, scheduler: Scheduler) -> None:
        self._backend, self._pages = loaded.backend, pages
        self._forward = partial(loaded.model.forward, pages.settled())
        groups = loaded.plan.groups
        longest = max(blocks_for(loaded.checkpoint.max_model_len), *(2 * group.width for group in groups))
        table = min(scheduler.max_sequences, scheduler.max_tokens) * longest
        self.buffers = BatchBuffers(
            scheduler.max_tokens, table, BLOCK_SIZE, self._backend.tile_rows, self._backend.device, len(groups)
        )
        self.flight: Flight | None = None
        self._groups = range(len(groups))

    def prepare(self, scheduler: Scheduler) -> None:
        """A back end makes ready for one model only, so a drafter's runner goes without."""
        self._backend.prepare(self._forward, self.buffers, scheduler.max_tokens, scheduler.max_sequences)

    def run(self, chunks: list[Chunk]) -> Tensor:
        """Writes the chunks' KV, and returns the logits that they asked for."""
        self._pages.settled()
        by_group = [[chunk.sequence.tables[group].blocks for chunk in chunks] for group in self._groups]
        tables = by_group[0] if len(by_group) == 1 else map(side_by_side, zip(*by_group, strict=True))
        spans = [
            (c.sequence.tokens[c.start : c.end] + c.drafts, c.start, blocks, c.outputs, len(c.drafts))
            for c, blocks in zip(chunks, tables, strict=True)
        ]
        return self._backend.run(self._forward, self.buffers.fill(spans, self.flight.tokens if self.flight else None))

    def draw(self, chunks: list[Chunk], logits: Tensor) -> list[Output]:
        """Starts a token for each generation whose chunk reached its end. Returns the outputs that need none."""
        outputs: list[Output] = []
        rows: list[int] = []
        generations: list[Generation] = []
        row = 0
        for chunk in chunks:
            generation, row = chunk.sequence, row + chunk.outputs
            if not isinstance(generation, Generation) or generation.ended:
                continue
            if generation.streaming or self._is_due(generation, chunk, logits[row - chunk.outputs : row], outputs):
                generation.expect(len(rows))
                rows.append(row - 1)
                generations.append(generation)
        self.flight = self._launch(self.rows(logits, rows), generations)
        return outputs

    def collect(self) -> list[Output]:
        """Waits for the step in flight, if there is one."""
        flight, self.flight = self.flight, None
        if flight is None or not (results := flight.results.wait()):
            return []
        scores: list[Logprob | None] = [None] * len(flight.generations)
        for row, score in zip(flight.tops, logprobs(results[1:], [*flight.tops.values()]), strict=True):
            scores[row] = score
        drawn = zip(flight.generations, results[0].tolist(), scores, strict=True)
        return [generation.emit(token, score) for generation, token, score in drawn if not generation.ended]

    def score_known(self, logits: Tensor, tokens: list[int], top: int) -> list[Logprob]:
        """Scores each token against its row, and waits for the result."""
        scores = self._score(logits[: len(tokens)], self._backend.upload(np.array(tokens)), top)
        return logprobs(self._backend.download(scores).wait(), [top] * len(tokens))

    def _is_due(self, generation: Generation, chunk: Chunk, logits: Tensor, outputs: list[Output]) -> bool:
        """Takes a prompt's scores, and says whether its first token comes next."""
        if not chunk.outputs:
            return False
        if generation.unscored:
            generation.add_scores(self._score_prompt(generation, logits, chunk.end))
        if chunk.end < len(generation.tokens):
            return False
        if generation.reply.finish:
            outputs.append(generation.close())
        return not generation.reply.finish

    def _launch(self, logits: Tensor, generations: list[Generation]) -> Flight:
        if not generations:
            return Flight([], None, {}, self._backend.download([]))
        replies = [generation.reply for generation in generations]
        tokens = sample(self._backend, logits, replies)
        tops = {row: top for row, reply in enumerate(replies) if (top := reply.request.logprobs) is not None}
        rows = list(tops)
        scores = self._score(self.rows(logits, rows), self.rows(tokens, rows), max(tops.values())) if tops else []
        return Flight(generations, tokens, tops, self._backend.download([tokens, *scores]))

    def _score_prompt(self, generation: Generation, logits: Tensor, end: int) -> list[Logprob]:
        following = generation.tokens[end - len(logits) + 1 : end + 1]
        return self.score_known(logits, following, generation.reply.request.prompt_logprobs or 0)

    def _score(self, logits: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
        return list(self._backend.score(logits, tokens, min(top, logits.shape[1])))

    def rows(self, tensor: Tensor, rows: list[int]) -> Tensor:
        if len(rows) == len(tensor):
            return tensor
        return tensor.index_select(0, self._backend.upload(np.array(rows, np.int64)))

"""Drafts with a cheaper model. It draws with the target's own noise, so the two agree at any temperature."""

import time
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ...kernels.interface import Backend
from ..generation import Generation
from ..runner import Runner
from ..sampling.sampler import sample
from ..scheduler import Chunk, Scheduler
from ..sequence import Sequence
from .costs import Costs
from .proposer import HitRate

LONGEST_DRAFT = 8
HANDICAP = 0.3  # a draft is firm if it still wins with its logit this much lower


@dataclass
class Record:
    """How one stream's drafts have fared."""

    overall: HitRate = field(default_factory=lambda: HitRate(0.85))
    by_firmness: tuple[HitRate, HitRate] = field(default_factory=lambda: (HitRate(0.55), HitRate(0.96)))
    start: int = 0  # the position of the latest drafts
    drafts: list[int] = field(default_factory=list)
    firm: list[bool] = field(default_factory=list)

    def settle(self, tokens: list[int]) -> None:
        if not self.drafts:
            self.overall.fade()  # so that a drafter that was given up on is tried again
        for draft, firm, token in zip(self.drafts, self.firm, tokens[self.start :], strict=False):
            self.overall.record(draft == token)
            self.by_firmness[firm].record(draft == token)
            if draft != token:
                break
        self.start, self.drafts, self.firm = len(tokens), [], []


class Drafter:
    """As it is, it runs on the target's own KV, and writes only positions that verification writes again."""

    def __init__(self, backend: Backend, runner: Runner) -> None:
        self._backend, self._runner = backend, runner
        self._costs = Costs()
        self._records: dict[Generation, Record] = {}

    def chances(self, stream: Generation, most: int) -> list[float]:
        if stream not in self._records:
            self._records[stream] = Record()
        self._records[stream].settle(stream.tokens)
        rate = self._records[stream].overall.value
        return [rate ** (place + 1) for place in range(min(most, LONGEST_DRAFT))]

    def seconds(self, streams: int) -> float:
        self._costs.tick()
        known = self._costs.estimate(streams, np.array([streams]))
        return 0 if known is None else known[0]

    def propose(self, rooms: dict[Generation, int], least: float) -> dict[Generation, list[int]]:
        chunks = self._openings(rooms)
        records = {stream: self._records[stream] for stream in chunks}
        reached = dict.fromkeys(chunks, 1.0)  # the chance that all of a stream's drafts so far are right
        while chunks:
            started = time.perf_counter()
            drawn = self._draw(self._runner.run([*chunks.values()]), [*chunks])
            self._costs.record(len(rooms), len(rooms), time.perf_counter() - started)
            for (stream, chunk), (token, firm) in zip([*chunks.items()], drawn, strict=True):
                record = records[stream]
                position = record.start + len(record.drafts)
                record.drafts.append(token)
                record.firm.append(firm)
                reached[stream] *= record.by_firmness[firm].value
                chunks[stream] = Chunk(chunk.sequence, position, position, 1, [token])
                if len(record.drafts) >= min(rooms[stream], LONGEST_DRAFT):
                    del chunks[stream]
            if sum(reached[stream] * records[stream].overall.value for stream in chunks) < least * len(records):
                break
        return {stream: record.drafts for stream, record in records.items()}

    def forget(self, stream: Generation) -> None:
        self._records.pop(stream, None)

    def _openings(self, rooms: dict[Generation, int]) -> dict[Generation, Chunk]:
        """For the streams that can draft now, the chunks whose logits give the first draft."""
        return {stream: Chunk(stream, stream.computed, len(stream.tokens), 1) for stream in rooms}

    def _draw(self, logits: Tensor, streams: list[Generation]) -> list[tuple[int, bool]]:
        backend, replies = self._backend, [stream.reply for stream in streams]
        ahead = [len(self._records[stream].drafts) for stream in streams]
        tokens = sample(backend, logits, replies, ahead)
        logits.scatter_add_(1, tokens[:, None], logits.new_full((len(streams), 1), -HANDICAP))
        firm = sample(backend, logits, replies, ahead) == tokens
        return list(zip(*(column.tolist() for column in backend.download([tokens, firm]).wait()), strict=True))


def warm(runner: Runner, scheduler: Scheduler, length: int) -> None:
    """Runs so many tokens, in blocks that it gives back, so that no stream pays for a first call."""
    sequence = Sequence([0] * length, b"")
    scheduler.cache.open(sequence)
    scheduler.grow(sequence, length)
    runner.run([Chunk(sequence, 0, length, 1)])
    scheduler.cache.release(sequence)

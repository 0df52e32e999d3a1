"""Decides whether a step is worth drafting for, and with what, and then runs that step."""

import time
from typing import NamedTuple

import numpy as np

from ...configs.settings import EngineConfig
from ...kernels.interface import Backend
from ..generation import Generation
from ..loading.load import Loaded
from ..protocol.keys import BLOCK_SIZE
from ..protocol.messages import Output
from ..runner import Runner
from ..scheduler import Chunk, Scheduler
from .costs import Costs
from .draft_model import DraftModel
from .proposer import Proposer
from .suffix import SuffixProposer
from .verify import Trial, verify

MOST_STREAMS = 8
MOST_DRAFTS = 47  # for one stream in one step
LEAST_GAIN = 1.05  # over a plain step, since estimates are rough
CALM_STEPS = 24  # after streams have had to share the device, since one prompt tends to follow another


class Choice(NamedTuple):
    gain: float  # tokens a second, over a plain step's
    proposer: Proposer
    least: float  # the chance below which a draft costs more than it brings


class Speculator:
    def __init__(self, backend: Backend, scheduler: Scheduler, runner: Runner, proposers: list[Proposer]) -> None:
        self.proposers = proposers
        self.costs = Costs()
        self.drafted = self.accepted = 0
        self._backend, self._scheduler, self._runner = backend, scheduler, runner
        self._calm_in = 0
        self._streams = 0  # in the latest step, if it was one that might have drafted

    def choose(self, chunks: list[Chunk]) -> Choice | None:
        """What to draft with, if that promises more tokens a second than running `chunks` as they are."""
        self._streams = len(chunks) if self.proposers and self._is_calm(chunks) else 0
        if not self._streams:
            return None
        self.costs.tick()
        rows, rooms = _rows(chunks), self._rooms(chunks)
        choices = [choice for proposer in self.proposers if (choice := self._weigh(proposer, rooms, rows))]
        return max(choices, key=lambda choice: choice.gain, default=None)

    def record(self, rows: int, seconds: float) -> None:
        """Takes the time of a plain step."""
        if self._streams and not self._backend.crowded:
            self.costs.record(self._streams, rows, seconds)

    def step(self, chunks: list[Chunk], choice: Choice) -> tuple[list[Output], int]:
        """Returns the outputs, and how many tokens the model ran. No step may be in flight."""
        chunks = [chunk for chunk in chunks if not _stream(chunk).ended]
        if not chunks:
            return [], 0
        proposed = choice.proposer.propose(self._reserve(self._rooms(chunks)), choice.least)
        started, trials, carrying, row = time.perf_counter(), [], [], 0
        for chunk in chunks:
            drafts = proposed.get(_stream(chunk), [])
            trials.append(Trial(_stream(chunk), drafts, row))
            carrying.append(Chunk(chunk.sequence, chunk.start, chunk.end, 1 + len(drafts), drafts))
            row += 1 + len(drafts)
        logits = self._runner.run(carrying)
        self._scheduler.commit(chunks)
        outputs = verify(self._backend, self._runner, logits, trials)
        for trial in trials:
            self._keep(trial)
        rows = _rows(chunks) + row - len(chunks)
        self.record(rows, time.perf_counter() - started)
        return outputs, rows

    def forget(self, stream: Generation) -> None:
        for proposer in self.proposers:
            proposer.forget(stream)

    def _is_calm(self, chunks: list[Chunk]) -> bool:
        """Whether a few streams have the device to themselves. Otherwise its spare capacity has better uses."""
        if len(chunks) > MOST_STREAMS:
            return False
        streams, scheduler = sum(map(_is_stream, chunks)), self._scheduler
        if not streams:
            self._calm_in = 0
            return False
        # One whose last token is in flight has nothing left to compute.
        active = sum([sequence.computed < len(sequence.tokens) for sequence in scheduler.running])
        busy = streams < active or scheduler.waiting or self._backend.crowded
        self._calm_in = CALM_STEPS if busy else max(0, self._calm_in - 1)
        return not self._calm_in

    def _rooms(self, chunks: list[Chunk]) -> dict[Generation, int]:
        """The most drafts that each stream may have."""
        scheduler, rooms = self._scheduler, {}
        spare = min(scheduler.max_tokens - _rows(chunks), scheduler.max_sequences - len(chunks))
        for stream in map(_stream, chunks):
            remaining = stream.reply.request.max_tokens - stream.reply.length
            room = min(spare // len(chunks), MOST_DRAFTS, remaining - 1)
            if scheduler.cache.stateful:  # a state must stop at each block's boundary to leave a snapshot there
                room = min(room, ~len(stream.tokens) % BLOCK_SIZE)
            if room > 0:
                rooms[stream] = room
        return rooms

    def _weigh(self, proposer: Proposer, rooms: dict[Generation, int], rows: int) -> Choice | None:
        """Adds drafts likeliest first, and finds where tokens a second peak."""
        offers = [(c, place + 1) for s, room in rooms.items() for place, c in enumerate(proposer.chances(s, room))]
        seconds = self.costs.estimate(self._streams, rows + np.arange(len(offers) + 1)) if offers else None
        if seconds is None:
            return None
        chances, lengths = np.array(sorted(offers, key=lambda offer: -offer[0])).T
        drafting = np.maximum.accumulate(lengths) * proposer.seconds(len(rooms))
        gains = (1 + chances.cumsum() / self._streams) * seconds[0] / (seconds[1:] + drafting)
        best = gains.argmax()
        least = np.append(chances, 0.8 * chances[-1])[best : best + 2].mean()  # between the last taken and the next
        return Choice(gains[best], proposer, least) if gains[best] >= LEAST_GAIN else None

    def _reserve(self, rooms: dict[Generation, int]) -> dict[Generation, int]:
        """Takes blocks for the drafts, but only while every stream's next block is sure to be left."""
        cache, reserved = self._scheduler.cache, {}
        headroom = len(self._scheduler.running) * sum(group.width for group in cache.groups)
        for stream, room in rooms.items():
            end = len(stream.tokens) + room
            lacking = sum([table.lacking(end) for table in stream.tables])
            if not lacking or lacking + headroom <= cache.pool.available:
                self._scheduler.grow(stream, end)
                reserved[stream] = room
        return reserved

    def _keep(self, trial: Trial) -> None:
        stream, cache = trial.stream, self._scheduler.cache
        self.drafted, self.accepted = self.drafted + len(trial.drafts), self.accepted + trial.accepted
        if not cache.stateful:
            cache.advance(stream, stream.computed + trial.accepted)
        elif trial.accepted:
            # The state stopped before the drafts, so the next step runs them again, as it would a prompt's tail.
            stream.streaming = False


def first_proposers(settings: EngineConfig, draft: Loaded | None) -> list[Proposer]:
    """Those that are ready at start-up."""
    if settings.speculate == "off":
        return []
    return [SuffixProposer(), DraftModel(draft, settings)] if draft else [SuffixProposer()]


def _is_stream(chunk: Chunk) -> bool:
    sequence = chunk.sequence
    # No part of a prompt counts: it may hold an image, whose rows the drafts of another stream would move.
    resumes = isinstance(sequence, Generation) and chunk.start >= len(sequence.reply.request.prompt)
    return sequence.streaming or (resumes and chunk.outputs == 1 and chunk.end - chunk.start <= BLOCK_SIZE)


def _stream(chunk: Chunk) -> Generation:
    assert isinstance(chunk.sequence, Generation)
    return chunk.sequence


def _rows(chunks: list[Chunk]) -> int:
    return sum([chunk.end - chunk.start for chunk in chunks])

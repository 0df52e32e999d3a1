"""A job while it runs: its deltas as they come, and what it has used."""

from dataclasses import dataclass

from ...router.stream import Stream
from ..processing.processor import DataProcessor, Job
from .choice import ChoiceReader
from .deltas import Delta


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    truncated_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Generation:
    def __init__(self, processor: DataProcessor, job: Job, stream: Stream) -> None:
        self.job = job
        self.vocabulary = processor.vocabulary
        self._stream = stream
        self._readers = [
            ChoiceReader(processor, job.task.inputs[index // job.task.n], job.task.options, request)
            for index, request in enumerate(job.requests)
        ]
        self._cached_tokens = 0

    @property
    def usage(self) -> Usage:
        """Counts each prompt once, however many choices share it."""
        return Usage(
            prompt_tokens=self.job.prompt_tokens,
            cached_tokens=self._cached_tokens,
            truncated_tokens=self.job.truncated_tokens,
            completion_tokens=sum(reader.generated for reader in self._readers),
            reasoning_tokens=sum(reader.reasoning_tokens for reader in self._readers),
        )

    async def read(self) -> list[Delta]:
        deltas = []
        for update in await self._stream.read():
            delta = Delta(update.index, [], update.tokens, update.logprobs, ending=update.finish)
            if start := update.start:
                delta.prompt_logprobs = start.prompt_logprobs
                self._cached_tokens += start.cached_tokens if update.index % self.job.task.n == 0 else 0
            self._readers[update.index].read(delta)
            if delta.ending and not update.finish:
                self._stream.stop(update.index)
            deltas.append(delta)
        return deltas

    async def collect(self) -> list[Delta]:
        """One delta for each choice, holding all of it."""
        choices = [Delta(index, [], []) for index in range(len(self._readers))]
        while not self._stream.done:
            for delta in await self.read():
                choices[delta.index].extend(delta)
        return choices

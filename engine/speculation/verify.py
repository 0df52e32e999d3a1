"""Draws the model's own tokens from a pass that carried drafts, for as long as the drafts were right."""

from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from ...kernels.interface import Backend
from ..generation import Generation
from ..protocol.messages import Output
from ..runner import Runner
from ..sampling.sampler import sample


@dataclass
class Trial:
    stream: Generation
    drafts: list[int]
    first_row: int  # of the logits; each draft has one more
    outputs: list[Output] = field(default_factory=list)
    open: bool = True  # whether the next row follows from tokens that were all really drawn

    @property
    def accepted(self) -> int:
        return len(self.outputs) - 1

    def due(self) -> range:
        """The rows that can be sampled now. Under rules, a row must wait for the token before it."""
        row = self.first_row + len(self.outputs)
        return range(row, row + 1 if self.stream.reply.has_rules else self.first_row + len(self.drafts) + 1)

    def take(self, token: int) -> None:
        place = len(self.outputs)
        self.stream.expect(0)
        self.outputs.append(self.stream.emit(token))
        self.open = not self.stream.ended and self.drafts[place : place + 1] == [token]


def verify(backend: Backend, runner: Runner, logits: Tensor, trials: list[Trial]) -> list[Output]:
    """One output for each trial, of at least one token."""
    while due := [(t, row, ahead) for t in trials if t.open for ahead, row in enumerate(t.due())]:
        owners, rows, aheads = map(list, zip(*due, strict=True))
        tokens = sample(backend, runner.rows(logits, rows), [trial.stream.reply for trial in owners], aheads)
        for trial, token in zip(owners, backend.download([tokens]).wait()[0].tolist(), strict=True):
            if trial.open:
                trial.take(token)
    return [_output(runner, logits, trial) for trial in trials]


def _output(runner: Runner, logits: Tensor, trial: Trial) -> Output:
    first, tokens = trial.outputs[0], [output.tokens[0] for output in trial.outputs]
    top, own = trial.stream.reply.request.logprobs, logits[trial.first_row :]
    scores = None if top is None else runner.score_known(own, tokens, top)
    return replace(trial.outputs[-1], position=first.position, tokens=tokens, logprobs=scores, start=first.start)

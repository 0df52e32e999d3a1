"""What the speculator asks of a source of drafts. A proposer can waste time, but it cannot change an answer."""

from dataclasses import dataclass
from typing import Protocol

from ..generation import Generation

PRIOR_TRIALS = 4
MEMORY = 0.98  # the weight that a trial keeps at each later one


class Proposer(Protocol):
    def chances(self, stream: Generation, most: int) -> list[float]:
        """For up to `most` drafts in a row, the chance that each is accepted along with all before it.

        It is asked at every step, so it must be cheap. The stream's last token may still be a stand-in.
        """
        ...

    def seconds(self, streams: int) -> float:
        """What it takes to make the drafts of this many streams one token longer."""
        ...

    def propose(self, rooms: dict[Generation, int], least: float) -> dict[Generation, list[int]]:
        """Drafts that have at least this chance. Each stream has the blocks for as many as its room says."""
        ...

    def forget(self, stream: Generation) -> None:
        """Says that a stream has ended, whether or not this proposer has seen it."""
        ...


@dataclass
class HitRate:
    """Recent trials, beside a guess that counts as a few."""

    prior: float
    hits: float = 0
    trials: float = 0

    @property
    def value(self) -> float:
        return (self.hits + self.prior * PRIOR_TRIALS) / (self.trials + PRIOR_TRIALS)

    def record(self, hit: bool) -> None:
        self.fade()
        self.hits, self.trials = self.hits + hit, self.trials + 1

    def fade(self) -> None:
        self.hits, self.trials = self.hits * MEMORY, self.trials * MEMORY

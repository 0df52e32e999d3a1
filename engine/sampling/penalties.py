"""The three penalties and `logit_bias`, as a sparse edit of a row of logits."""

from array import array
from collections import Counter

from ..protocol.request import Sampling


class Penalties:
    """For each of `ids`, the logit is divided by its scale (multiplied, if negative) and then gets its shift.

    The repetition penalty counts the prompt's tokens too; presence and frequency count only the reply's.
    """

    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self.ids, self.scales, self.shifts = array("q"), array("f"), array("f")
        self._sampling = sampling
        self._places: dict[int, int] = {}
        self._counts: Counter[int] = Counter()
        self.counting = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        for token, bias in sampling.logit_bias.items():
            self.shifts[self._place(token)] = bias
        if sampling.repetition_penalty != 1:
            for token in set(prompt):
                self.scales[self._place(token)] = sampling.repetition_penalty

    def accept(self, token: int) -> None:
        if not self.counting:
            return
        sampling, place = self._sampling, self._place(token)
        self._counts[token] += 1
        penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
        self.scales[place] = sampling.repetition_penalty
        self.shifts[place] = sampling.logit_bias.get(token, 0) - penalty

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.ids)
            self.ids.append(token)
            self.scales.append(1)
            self.shifts.append(0)
        return self._places[token]

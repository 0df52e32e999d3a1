"""What passes have cost lately. What is not known is taken to be cheap, so it gets tried, and then it is known."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLES = 4  # kept for each size; the quickest counts, since noise only ever adds time
TRUSTED = 2  # the first pass of its kind may be slow for reasons that do not recur
LIFETIME = 256  # steps after which a measurement is dropped, so that a bad one is not believed for good
FREE_GROWTH = 2  # a pass up to this many times the largest known is taken to cost no more


class Sample(NamedTuple):
    seconds: float
    rows: int
    step: int


class Costs:
    def __init__(self) -> None:
        self._step = 0
        self._samples: defaultdict[int, dict[int, deque[Sample]]] = defaultdict(dict)  # by streams, then by rows

    def tick(self) -> None:
        self._step += 1

    def record(self, streams: int, rows: int, seconds: float) -> None:
        samples = self._samples[_size(streams)].setdefault(_size(rows), deque(maxlen=SAMPLES))
        samples.append(Sample(seconds, rows, self._step))

    def estimate(self, streams: int, rows: NDArray[np.int64]) -> NDArray[np.float64] | None:
        """Seconds for each of `rows`, which ascend. None until a pass as small as the first has been measured."""
        known = [
            min(samples)
            for _, samples in sorted(self._samples[_size(streams)].items())
            if len(samples) >= TRUSTED and self._step - samples[-TRUSTED].step < LIFETIME
        ]
        if not known or _size(known[0].rows) > _size(rows[0]):
            return None
        seconds, sizes, _ = np.array(known).T
        seconds = np.minimum.accumulate(seconds[::-1])[::-1]  # fewer rows never cost more
        return np.interp(rows, sizes, seconds) * np.maximum(1, rows / (FREE_GROWTH * sizes[-1]))


def _size(count: int) -> int:
    """Two classes to a doubling."""
    return round(2 * math.log2(count))

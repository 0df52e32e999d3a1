"""Drafts what followed the last time that a request's own tokens ended as they do now."""

from ..generation import Generation
from .proposer import HitRate

GRAMS = 2, 4  # the lengths of the runs that are indexed
LONG_MATCH = 32  # longer ones count as this
SURE_MATCH = 8  # one this long is followed without looking for a better
REACH = 32768  # how much of a prompt is indexed, counted from its end
SLICE = 1024  # tokens indexed at a time, so that a long prompt holds up no step
FOLLOWED = 64  # a history that lags by more tokens skips them, and learns nothing from them


class History:
    """One stream's index, its present match, and how often matches of each length have held."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._seen = max(0, len(tokens) - REACH)
        self._latest: dict[int, int] = {}  # a run's hash, and the position after it
        self._source = self._matched = 0  # the `matched` tokens before `source` equal those before `seen`
        self._rates = [HitRate(1 - 2.5 / (2.5 + 0.7 * 2**size)) for size in range(LONG_MATCH.bit_length() + 1)]

    def update(self) -> None:
        tokens = self._tokens
        known = len(tokens) - (tokens[-1] < 0)
        if known - self._seen > FOLLOWED:
            self._skip(min(self._seen + SLICE, known - 1))
            if self._seen < known - 1:
                return
        while self._seen < known:
            self._follow(tokens[self._seen])

    def chances(self, most: int) -> list[float]:
        chances, chance = [], 1.0
        rates = [rate.value for rate in self._rates] if self._matched else []
        for matched in range(self._matched, self._matched + most if rates else 0):
            chance *= rates[min(matched, LONG_MATCH).bit_length()]
            chances.append(chance)
        return chances

    def continuation(self, count: int) -> list[int]:
        """A match that runs into the present repeats."""
        period = self._tokens[self._source : min(self._source + count, self._seen)]
        return [period[index % len(period)] for index in range(count)]

    def _skip(self, end: int) -> None:
        for gram in GRAMS:
            first = max(self._seen + 1, gram)
            runs = zip(*(self._tokens[first - back : end + 1 - back] for back in range(gram, 0, -1)), strict=True)
            self._latest.update(zip(map(hash, runs), range(first, end + 1), strict=True))
        self._seen, self._matched = end, 0

    def _follow(self, token: int) -> None:
        """Every token tests the match, drafted or not, so measuring costs no step."""
        if self._matched:
            hit = self._tokens[self._source] == token
            self._rates[self._matched.bit_length()].record(hit)
            self._source, self._matched = self._source + 1, min(self._matched + 1, LONG_MATCH) if hit else 0
        self._seen = end = self._seen + 1
        for gram in GRAMS:
            run = hash(tuple(self._tokens[max(0, end - gram) : end]))
            source, self._latest[run] = self._latest.get(run, end), end
            if source < end and self._matched < SURE_MATCH and (matched := self._common(source)) > self._matched:
                self._source, self._matched = source, matched

    def _common(self, source: int) -> int:
        tokens, most = self._tokens, min(source, LONG_MATCH)
        return next((back for back in range(most) if tokens[source - 1 - back] != tokens[self._seen - 1 - back]), most)


class SuffixProposer:
    def __init__(self) -> None:
        self._histories: dict[Generation, History] = {}

    def chances(self, stream: Generation, most: int) -> list[float]:
        if stream not in self._histories:
            self._histories[stream] = History(stream.tokens)
        self._histories[stream].update()
        return self._histories[stream].chances(most)

    def seconds(self, streams: int) -> float:
        return 0

    def propose(self, rooms: dict[Generation, int], least: float) -> dict[Generation, list[int]]:
        counts = {stream: sum(c >= least for c in self.chances(stream, room)) for stream, room in rooms.items()}
        return {stream: self._histories[stream].continuation(count) for stream, count in counts.items()}

    def forget(self, stream: Generation) -> None:
        self._histories.pop(stream, None)

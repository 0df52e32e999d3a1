"""What steps have cost on this worker, for `--disaggregate auto`."""

NEWEST_WEIGHT = 0.2


class StepTimes:
    """Recent averages of tokens and seconds, for steps of each power-of-two size."""

    def __init__(self) -> None:
        self._averages: dict[int, tuple[float, float]] = {}

    def record(self, tokens: int, seconds: float) -> None:
        size = tokens.bit_length()
        old_tokens, old_seconds = self._averages.get(size, (tokens, seconds))
        self._averages[size] = (
            old_tokens + NEWEST_WEIGHT * (tokens - old_tokens),
            old_seconds + NEWEST_WEIGHT * (seconds - old_seconds),
        )

    def beats_fetching(self, tokens: int, extra: int) -> bool:
        """Whether to add `extra` tokens to a step of `tokens`, when a peer could compute them.

        A fetch takes at least a step there before the step here. So if the larger step takes no longer than two of
        the smaller, it is quicker, and no stream waits more than one step longer.
        """
        return bool(self._averages) and self._estimate(tokens + extra) <= 2 * self._estimate(tokens)

    def _estimate(self, tokens: int) -> float:
        """Cost grows at most in proportion to size, so each measurement gives a bound; this is the tightest."""
        return min(seconds * max(1, tokens / size) for size, seconds in self._averages.values())

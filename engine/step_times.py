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

    def spare(self, tokens: int) -> int:
        """How many tokens a step of `tokens` can gain before it takes twice as long; none until a step is measured.

        Cost grows at most in proportion to size, so each measurement bounds the cost of every size.
        """
        known = self._averages.values()
        limit = 2 * min((seconds * max(1, tokens / size) for size, seconds in known), default=0)
        return (
            max((round(size * limit / seconds) for size, seconds in known if seconds <= limit), default=tokens) - tokens
        )

"""Finds strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class Markers:
    def __init__(self, markers: Iterable[str]) -> None:
        self._sorted = sorted({marker for marker in markers if marker})
        self._initials = {marker[0] for marker in self._sorted}

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def find(self, text: str) -> tuple[int, str] | None:
        """The marker that is complete first, which does not depend on how the text was cut, and where it starts."""
        found = [(start + len(marker), start, marker) for marker in self._sorted if (start := text.find(marker)) >= 0]
        return min(found)[1:] if found else None

    def safe_length(self, text: str) -> int:
        """How much of `text` cannot turn out to be part of a marker."""
        for start, character in enumerate(text):
            if character in self._initials:
                rest = text[start:]
                nearest = bisect_left(self._sorted, rest)
                if nearest < len(self._sorted) and self._sorted[nearest].startswith(rest):
                    return start
        return len(text)

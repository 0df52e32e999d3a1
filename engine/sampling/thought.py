"""Follows a reply into and out of its thought, and closes the thought when its budget is spent."""

from ..protocol.request import Thinking


class Thought:
    def __init__(self, thinking: Thinking | None) -> None:
        self._thinking = thinking
        self.inside = thinking is not None and thinking.open
        self.opener = thinking.start if thinking is not None and not thinking.open else None  # only as first token
        self._length = 0

    @property
    def forced(self) -> int | None:
        """The token that must come next, if the thought is being closed."""
        thinking = self._thinking
        if not self.inside or thinking is None or thinking.budget is None or self._length < thinking.budget:
            return None
        return thinking.closing[self._length - thinking.budget]

    def accept(self, token: int) -> bool:
        """Returns whether the token is part of the answer."""
        opener, self.opener = self.opener, None
        if self._thinking is None or not self.inside:
            self.inside = token == opener
            return not self.inside
        if self.forced is None:
            self.inside = token != self._thinking.end
        else:
            self.inside = self._length + 1 < (self._thinking.budget or 0) + len(self._thinking.closing)
        self._length += 1
        return False

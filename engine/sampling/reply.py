"""What may come next in one reply, and when it is over."""

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ..protocol.messages import Finish
from ..protocol.request import Request
from .penalties import Penalties
from .thought import Thought


class Reply:
    def __init__(self, request: Request, matcher: LLMatcher | None = None) -> None:
        self.request = request
        self.penalties = Penalties(request.sampling, request.prompt)
        self.thought = Thought(request.thinking)
        self.length = 0
        self._answer_length = 0
        self._matcher = matcher
        self._stop_ids = frozenset(request.stop_ids)
        self.finish: Finish | None = self._finish()

    @property
    def error(self) -> str | None:
        if self._matcher is None or not self._matcher.is_error():
            return None
        return "The grammar cannot be followed: " + self._matcher.get_error().partition("\n")[0]

    @property
    def restricted(self) -> bool:
        return self._matcher is not None or (self.length < self.request.min_tokens and bool(self._stop_ids))

    def restrict(self, allowed: NDArray[np.uint32]) -> None:
        """Clears the bits of the tokens that may not come next, in a mask that starts full."""
        may_stop = self.length >= self.request.min_tokens
        if self._matcher is not None and self.thought.inside:
            may_stop = False  # the answer that the grammar promises is still to come
        elif self._matcher is not None:
            self._matcher.unsafe_compute_mask_ptr(allowed.ctypes.data, allowed.nbytes)
            if self._matcher.is_accepting():
                _set_bits(allowed, self._stop_ids, True)
            if self.thought.opener is not None:
                _set_bits(allowed, frozenset([self.thought.opener]), True)
        if not may_stop:
            _set_bits(allowed, self._stop_ids, False)

    def accept(self, token: int) -> None:
        forced = self.thought.forced is not None
        self.length += 1
        self.penalties.accept(token)
        answering = self.thought.accept(token)
        self._answer_length += answering
        if token in self._stop_ids and not forced:
            self.finish = "stop"
            return
        if answering and self._matcher is not None:
            self._matcher.consume_token(token)
        self.finish = self._finish()

    def _finish(self) -> Finish | None:
        if self._matcher is not None and self._matcher.is_stopped():
            return "error" if self._matcher.is_error() else "stop"
        budget = self.request.response_max_tokens
        answered = budget is not None and self._answer_length >= budget and not self.thought.inside
        return "length" if answered or self.length >= self.request.max_tokens else None


def _set_bits(mask: NDArray[np.uint32], tokens: frozenset[int], value: bool) -> None:
    for token in tokens:
        word, bit = int(mask[token // 32]), 1 << token % 32
        mask[token // 32] = word | bit if value else word & ~bit

"""What may come next in one reply, and when it is over."""

import hashlib
import struct

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ..protocol.messages import Finish
from ..protocol.request import Request, Sampling
from .penalties import Penalties
from .thought import Thought

COLDEST = 1e-5  # below this, dividing by the temperature could overflow, and the draw is greedy anyway


class Reply:
    def __init__(self, request: Request, matcher: LLMatcher | None = None) -> None:
        self.request = request
        self.settings = _pack(request.sampling)
        self.penalties = Penalties(request.sampling, request.prompt)
        self.thought = Thought(request.thinking)
        self.length = 0
        self._answer_length = 0
        budget = None if request.thinking else request.response_max_tokens  # with no thought, all is answer
        self.longest = request.max_tokens if budget is None else min(request.max_tokens, budget)
        self._matcher = matcher
        self._stop_ids = frozenset(request.stop_ids)
        self.finish: Finish | None = self._finish()
        # Most replies have none, and skip all of this on every token.
        self.has_rules = bool(
            matcher or request.thinking or request.min_tokens or self.penalties.ids or self.penalties.counting
        )

    @property
    def error(self) -> str | None:
        if self._matcher is None or not self._matcher.is_error():
            return None
        return "The grammar cannot be followed: " + self._matcher.get_error().partition("\n")[0]

    @property
    def restricted(self) -> bool:
        too_short = self.length < self.request.min_tokens and bool(self._stop_ids)
        return too_short or self._matcher is not None or self.thought.forced is not None

    def restrict(self, allowed: NDArray[np.uint32]) -> None:
        """Clears the bits of the tokens that may not come next, in a mask that starts full."""
        if (forced := self.thought.forced) is not None:
            allowed[:] = 0
            _set_bits(allowed, frozenset([forced]), True)
            return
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
        self.length += 1
        if not self.has_rules:
            self.finish = "stop" if token in self._stop_ids else "length" if self.length >= self.longest else None
            return
        forced = self.thought.forced is not None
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
        return "length" if answered or self.length >= self.longest else None


def _pack(sampling: Sampling) -> bytes:
    """Six 32-bit words: the noise stream's two, top-k, temperature, top-p and min-p."""
    stream = hashlib.blake2b(struct.pack("<QI", sampling.seed, sampling.choice), digest_size=8).digest()
    temperature = sampling.temperature if sampling.temperature >= COLDEST else 0
    return stream + struct.pack("=ifff", sampling.top_k, temperature, sampling.top_p, sampling.min_p)


def _set_bits(mask: NDArray[np.uint32], tokens: frozenset[int], value: bool) -> None:
    for token in tokens:
        word, bit = int(mask[token // 32]), 1 << token % 32
        mask[token // 32] = word | bit if value else word & ~bit

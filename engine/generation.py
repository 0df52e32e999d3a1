"""A sequence that samples: one attempt at one request."""

import time

from llguidance import LLMatcher

from .protocol.messages import Logprob, Output, Start, Submit
from .sampling.reply import Reply
from .sequence import Sequence


class Generation(Sequence):
    def __init__(self, submit: Submit, matcher: LLMatcher | None = None) -> None:
        request = submit.request
        super().__init__(request.prompt + submit.generated, request.cache_scope, request.priority, submit.source)
        self.ticket, self.images = submit.ticket, request.images
        self.reply = Reply(request, matcher)
        for token in submit.generated:
            self.reply.accept(token)
        self.ended = False  # a token that is still in flight is then dropped
        scoring = request.prompt_logprobs is not None and not submit.generated
        self.unscored = len(request.prompt) - 1 if scoring else 0
        self._prompt_logprobs: list[Logprob] | None = [] if scoring else None
        self._submitted_at = time.monotonic()
        self._started = False

    @property
    def logits_from(self) -> int:
        return len(self.tokens) - 1 - self.unscored

    def add_scores(self, logprobs: list[Logprob]) -> None:
        if self._prompt_logprobs is not None:
            self._prompt_logprobs += logprobs
            self.unscored -= len(logprobs)

    def expect(self, row: int) -> None:
        """Notes that a token is being drawn. Unless it is the last, a stand-in lets the next step be planned."""
        reply = self.reply
        self.streaming = streaming = reply.length + 1 < reply.longest
        if streaming:
            self.tokens.append(~row)

    def emit(self, token: int, logprob: Logprob | None = None) -> Output:
        """Takes the expected token."""
        reply, tokens = self.reply, self.tokens
        position, start = reply.length, None if self._started else self._start()
        reply.accept(token)
        if tokens[-1] < 0:
            tokens[-1] = token
        logprobs = None if logprob is None else [logprob]
        if reply.finish is None:
            return Output(self.ticket, position, [token], logprobs, None, start)
        self.ended = True
        return Output(self.ticket, position, [token], logprobs, reply.finish, start, reply.error)

    def close(self) -> Output:
        """Ends a reply that was over before it began."""
        self.ended = True
        return Output(self.ticket, self.reply.length, [], None, self.reply.finish, self._start(), self.reply.error)

    def _start(self) -> Start:
        now = time.monotonic()
        admitted_at = self.admitted_at or now
        start = Start(
            cached_tokens=max(0, len(self.reply.request.prompt) - self.work) if self.admitted_at else 0,
            queue_seconds=admitted_at - self._submitted_at,
            transfer_seconds=self.transfer_seconds,
            prefill_seconds=now - admitted_at - self.transfer_seconds,
            prompt_logprobs=self._prompt_logprobs,
        )
        self._started, self._prompt_logprobs = True, None
        return start

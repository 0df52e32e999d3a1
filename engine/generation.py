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
        self.ticket = submit.ticket
        self.reply = Reply(request, matcher)
        for token in submit.generated:
            self.reply.accept(token)
        scoring = request.prompt_logprobs is not None and not submit.generated
        self.prompt_logprobs: list[Logprob] | None = [] if scoring else None
        self._submitted_at = time.monotonic()
        self._started = False

    @property
    def logits_from(self) -> int:
        return len(self.tokens) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)

    def emit(self, token: int | None, logprob: Logprob | None = None) -> Output:
        """Takes the next token, or None for a reply that was over before it began."""
        start = None if self._started else self._start()
        position = self.reply.length
        if token is not None:
            self.tokens.append(token)
            self.reply.accept(token)
            self.streaming = True
        finish = self.reply.finish
        error = self.reply.error if finish == "error" else None
        tokens, logprobs = [] if token is None else [token], None if logprob is None else [logprob]
        return Output(self.ticket, position, tokens, logprobs, finish, start, error)

    def _start(self) -> Start:
        now = time.monotonic()
        admitted_at = self.admitted_at or now
        start = Start(
            cached_tokens=min(max(0, self.computed - self.work), len(self.reply.request.prompt)),
            queue_seconds=admitted_at - self._submitted_at,
            transfer_seconds=self.transfer_seconds,
            prefill_seconds=now - admitted_at - self.transfer_seconds,
            prompt_logprobs=self.prompt_logprobs,
        )
        self._started, self.prompt_logprobs = True, None
        return start

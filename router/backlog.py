"""The bound on work that has been accepted but has produced nothing yet, wherever it waits."""

from collections.abc import Sequence

from ..configs.router import RouterConfig
from ..engine.protocol.request import Request
from .errors import Overloaded


class Backlog:
    def __init__(self, settings: RouterConfig) -> None:
        self._settings = settings
        self.requests = 0
        self._tokens = 0

    def admit(self, requests: Sequence[Request]) -> None:
        """An empty backlog admits anything, since retrying would never help a batch that exceeds it alone."""
        count = self.requests + len(requests)
        tokens = self._tokens + sum(len(request.prompt) for request in requests)
        if self.requests and (count > self._settings.max_queued_requests or tokens > self._settings.max_queued_tokens):
            raise Overloaded(f"The queue is full: {self.requests} requests are waiting. Try again shortly.")
        self.requests, self._tokens = count, tokens

    def release(self, request: Request) -> None:
        self.requests -= 1
        self._tokens -= len(request.prompt)

"""What a client reads: the accepted output of the requests that it submitted together."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..engine.protocol.messages import Logprob, Start


@dataclass(slots=True)
class Update:
    index: int  # of the request, as submitted
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    finish: Literal["stop", "length"] | None = None
    start: Start | None = None  # on a request's first update only

    def extend(self, later: "Update") -> None:
        self.tokens += later.tokens
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        self.finish = later.finish


class Stream:
    """Has one reader. Unread updates merge, so a slow reader holds up nobody and buffers one reply at most."""

    def __init__(self) -> None:
        self._aborts: dict[int, Callable[[], None]] = {}  # of the requests that are still running
        self._unread: dict[int, Update] = {}
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def done(self) -> bool:
        """Whether everything has ended and has been read."""
        return not (self._aborts or self._unread or self._error)

    async def read(self) -> list[Update]:
        """Waits for news, and returns at most one update per request; nothing after `nudge` or once done."""
        if self._aborts and not self._unread:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error and not self._unread:
            raise self._error
        updates = list(self._unread.values())
        self._unread.clear()
        return updates

    def nudge(self) -> None:
        """Makes a waiting `read` return."""
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def stop(self, index: int) -> None:
        """Aborts one request, and drops what is unread of it."""
        self._unread.pop(index, None)
        if abort := self._aborts.pop(index, None):
            abort()
        if self.done:
            self.nudge()

    def close(self) -> None:
        self._unread.clear()
        self._end(None)

    # The router's side.

    def expect(self, index: int, abort: Callable[[], None]) -> None:
        self._aborts[index] = abort

    def put(self, update: Update) -> None:
        if (unread := self._unread.setdefault(update.index, update)) is not update:
            unread.extend(update)
        if update.finish:
            del self._aborts[update.index]
        self.nudge()

    def fail(self, error: Exception) -> None:
        """Aborts every request. The reader gets `error` after what it has not read yet."""
        self._end(error)

    def _end(self, error: Exception | None) -> None:
        self._error = error
        while self._aborts:
            self._aborts.popitem()[1]()
        self.nudge()

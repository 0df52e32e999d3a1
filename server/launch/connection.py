"""uvicorn's HTTP/1.1 connection, with the two limits that it lacks: on the size of a request's head, and its time."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 60


class Connection(HttpToolsProtocol):
    _allowance = MAX_HEAD_BYTES  # bytes that may still arrive before a head ends or a body grows
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            allowed, data = data[: self._allowance], data[self._allowance :]
            self._allowance -= len(allowed)
            super().data_received(allowed)
            if self._allowance == 0:
                self.send_400_response(f"The URL and headers are larger than the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._await_head()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._allowance = MAX_HEAD_BYTES
        self._stop_head_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._allowance = MAX_HEAD_BYTES
        super().on_body(body)

    def _await_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _stop_head_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

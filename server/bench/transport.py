"""A lean HTTP/1.1 transport for httpx, with one connection for each request.

The benchmark often shares its cores with the server. httpx's own transport parses in Python and arms
a timer for every read, which costs enough per token to slow the server that it measures.
"""

import asyncio
from collections.abc import AsyncIterator

import httptools
import httpx


class Connection(asyncio.Protocol, httpx.AsyncByteStream):
    """One response. httptools calls the `on_` methods, and httpx iterates over the body."""

    def __init__(self, timeout: float) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.headers: list[tuple[bytes, bytes]] = []
        # The status, then pieces of the body, then None; or at any point an error.
        self.events: asyncio.Queue[int | bytes | httpx.TransportError | None] = asyncio.Queue()
        self.loop = asyncio.get_running_loop()
        self.timeout = timeout
        self.last_heard = self.loop.time()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = transport
        self.watchdog = self.loop.call_later(self.timeout, self.watch)

    def watch(self) -> None:
        patience = self.last_heard + self.timeout - self.loop.time()
        if patience > 0:
            self.watchdog = self.loop.call_later(patience, self.watch)
        else:
            self.events.put_nowait(httpx.ReadTimeout("no data"))

    def data_received(self, data: bytes) -> None:
        self.last_heard = self.loop.time()
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.events.put_nowait(httpx.RemoteProtocolError(f"not an HTTP response: {error}"))

    def connection_lost(self, exc: Exception | None) -> None:
        self.watchdog.cancel()
        headers = httpx.Headers(self.headers)
        ends_by_closing = headers and "content-length" not in headers and "transfer-encoding" not in headers
        self.events.put_nowait(None if ends_by_closing and not exc else httpx.ReadError("the server hung up early"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        self.events.put_nowait(self.parser.get_status_code())

    def on_body(self, body: bytes) -> None:
        self.events.put_nowait(body)

    def on_message_complete(self) -> None:
        self.events.put_nowait(None)

    async def response(self) -> httpx.Response:
        status = await self.events.get()
        if not isinstance(status, int):
            raise status if isinstance(status, Exception) else httpx.ReadError("the server hung up early")
        return httpx.Response(status, headers=self.headers, stream=self)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.events.get(), bytes):
            yield event
        if isinstance(event, Exception):
            raise event

    async def aclose(self) -> None:
        self.socket.close()


class LeanTransport(httpx.AsyncBaseTransport):
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.tls = httpx.create_ssl_context()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, secure = request.url, request.url.scheme == "https"
        opening = asyncio.get_running_loop().create_connection(
            lambda: Connection(self.timeout),
            url.host,
            url.port or (443 if secure else 80),
            ssl=self.tls if secure else None,
        )
        try:
            socket, connection = await asyncio.wait_for(opening, self.timeout)
        except TimeoutError as error:
            raise httpx.ConnectTimeout("no connection") from error
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        head = [b"%s %s HTTP/1.1" % (request.method.encode(), url.raw_path), *map(b": ".join, request.headers.raw)]
        try:
            socket.write(b"\r\n".join([*head, b"", request.content]))
            return await connection.response()
        except BaseException:
            socket.abort()
            raise

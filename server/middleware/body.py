"""Limits on a request's body, enforced before any parser sees it."""

import asyncio
from array import array
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...configs.http import HttpConfig
from ..errors import ApiError
from .journal import refuse

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000  # arrays and objects
UPLOAD_SECONDS = 60

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes


class BodyLimits:
    def __init__(self, app: ASGIApp, settings: HttpConfig) -> None:
        self._app = app
        self._settings = settings
        self._held = 0  # bytes in the bodies of open requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):  # no such route reads a body
            return await self._app(scope, receive, send)
        body = bytearray()
        try:
            await self._read(scope, receive, body)
            check_shape(body)
        except ApiError as error:
            await refuse(error, scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._app(scope, _replaying(bytes(body), receive), send)
        finally:
            self._held -= len(body)

    async def _read(self, scope: Scope, receive: Receive, body: bytearray) -> None:
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in Request(scope, receive).stream():
                    self._check_size(len(body) + len(chunk))
                    if self._held + len(chunk) > self._settings.max_total_body_size:
                        message = "The server holds too many request bodies. Try again shortly."
                        raise ApiError(429, message, "overloaded", headers={"Retry-After": "1"})
                    body += chunk
                    self._held += len(chunk)
        except TimeoutError:
            message = f"The body did not arrive within {UPLOAD_SECONDS} seconds."
            raise ApiError(408, message, "upload_timeout", headers={"Connection": "close"}) from None

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_size):
            raise ApiError(
                413, f"The body is larger than the limit of {limit} bytes (--max-body-size).", "body_too_large"
            )


def check_shape(body: bytes | bytearray) -> None:
    """Measures JSON without building it, in a few passes that all run in C."""
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping two adjacent quotes moves no bracket into or out of a string, and leaves one outside after each string.
    marks = unescaped.translate(_AS_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    most = 2 * MAX_CONTAINERS
    if marks.count(b'"') > 2 * most + 2 or len(steps := b"".join(marks.split(b'"')[::2])) > most:
        raise ApiError(400, f"The body has more than {MAX_CONTAINERS} arrays and objects.", "body_too_complex")
    if max(accumulate(array("b", steps)), default=0) > MAX_DEPTH:
        raise ApiError(400, f"The body is nested more than {MAX_DEPTH} levels deep.", "body_too_deep")


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay

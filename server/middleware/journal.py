"""Names each request, and records how it ended."""

import logging
import re
import secrets
import time
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...router.metrics import Metrics
from ..errors import ApiError, error_response

log = logging.getLogger(__name__)
SAFE_ID = re.compile(r"[A-Za-z0-9._:-]{1,64}")
POLLED = ("/health", "/live", "/metrics", "/status", "/workers")


class Journal:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        offered = Headers(scope=scope).get("x-request-id", "")
        request_id = offered if SAFE_ID.fullmatch(offered) else secrets.token_hex(12)
        scope.setdefault("state", {})["request_id"] = request_id
        began, status = time.monotonic(), 499  # the custom for a client that left before any answer

        def stamp(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            return send(message)

        try:
            await self._app(scope, receive, stamp)
        finally:
            self._record(scope, status, time.monotonic() - began)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        state, path = scope["state"], scope["path"]
        self._metrics.responses.labels(status).inc()
        if code := state.get("error_code"):
            self._metrics.refusals.labels(code).inc()
        level = logging.DEBUG if path in POLLED else logging.INFO
        outcome = f"{status} {code}" if code else status
        log.log(level, "%s: %s %a %s in %.3f s", state["request_id"], scope["method"], path[:100], outcome, seconds)


async def refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    scope["state"]["error_code"] = error.code
    await error_response(scope["path"], error)(scope, receive, send)

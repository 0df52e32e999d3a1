"""Runs a job for as long as its client is there, and sends the reply."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...router.errors import Overloaded, Rejected, Unavailable
from ...router.stream import Stream
from ..errors import ApiError
from .writer import Writer, encode

ROUTER_ERRORS = (Overloaded, Rejected, Unavailable)
CLIENT_LEFT = 499  # nginx's status for it; nobody receives it, but logs and metrics do
STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


class Reply(Response):
    def __init__(self, writer: Writer, stream: Stream, keepalive: float) -> None:
        truncated = writer.generation.job.truncated_tokens
        self.background = None
        self._extra_headers = {"x-truncated-tokens": str(truncated)} if truncated else {}
        self._writer = writer
        self._stream = stream
        self._keepalive = keepalive
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._close_when_client_leaves(receive))
        try:
            if self._writer.body.stream:
                await self._send_events(scope, send)
            else:
                await (await self._whole(watcher))(scope, receive, send)
        finally:
            self._stream.close()
            watcher.cancel()
            if self._timer:
                self._timer.cancel()

    async def _close_when_client_leaves(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stream.close()

    async def _whole(self, watcher: asyncio.Task[None]) -> Response:
        choices = await self._writer.generation.collect()
        if watcher.done():
            return Response(status_code=CLIENT_LEFT)
        # Spelling out many logprobs takes long enough to hold up other streams.
        scored = self._writer.generation.job.task.logprobs is not None
        whole = await asyncio.to_thread(self._writer.whole, choices) if scored else self._writer.whole(choices)
        return Response(encode(whole), headers=self._extra_headers, media_type="application/json")

    async def _send_events(self, scope: Scope, send: Send) -> None:
        writer, generation = self._writer, self._writer.generation
        self._nudge_later()
        # The status waits for the first token or the first comment, so that a refusal until then is an HTTP error.
        deltas = await generation.read()
        headers = [(name.encode(), value.encode()) for name, value in (STREAM_HEADERS | self._extra_headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        events = writer.opening()
        try:
            while True:
                if not deltas:
                    events += b": keep-alive\n\n"
                for delta in deltas:
                    events += (
                        await asyncio.to_thread(writer.chunk, delta) if delta.prompt_logprobs else writer.chunk(delta)
                    )
                if self._stream.done:
                    break
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                events = b""
                deltas = await generation.read()
            events += writer.closing()
        except ROUTER_ERRORS as error:
            events += writer.failure(note_error(scope, error))
        await send({"type": "http.response.body", "body": events})

    def _nudge_later(self) -> None:
        def nudge() -> None:
            self._stream.nudge()
            self._nudge_later()

        self._timer = asyncio.get_running_loop().call_later(self._keepalive, nudge)


def note_error(scope: Scope, error: Exception) -> ApiError:
    """The error as the client will see it. Its code is left in the scope, for the metrics."""
    match error:
        case ApiError():
            shown = error
        case Overloaded():
            shown = ApiError(429, str(error), "overloaded", headers={"retry-after": str(error.retry_after)})
        case Rejected():
            shown = ApiError(400, str(error), "invalid_value")
        case _:
            shown = ApiError(503, str(error), "unavailable")
    scope.setdefault("state", {})["error_code"] = shown.code
    return shown

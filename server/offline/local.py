"""A router, its workers and the HTTP application, called in this process instead of through a port."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import httpx
import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from starlette.types import ASGIApp

from ...configs.api import ApiConfig
from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError
from ...configs.folders import runtime_folder
from ...configs.http import HttpConfig
from ...configs.launch import LaunchConfig
from ...configs.limits import ServingLimitsConfig
from ...configs.router import RouterConfig
from ...configs.settings import EngineConfig, LinkConfig, ModelConfig
from ...configs.sources import Sources
from ...engine.protocol.sockets import MALFORMED
from ...router.router import Router
from ..app import build_app
from ..errors import ApiError, unsupported
from ..launch.supervisor import Supervisor

log = logging.getLogger(__name__)
POLL_SECONDS = 0.05
MAX_FAILED_STARTS = 3  # in a row, of a worker that had been serving
MAX_OUTAGES = 2  # that a request waits out; it may be their cause
WAITING_PER_RUNNING = 8  # results that may wait for a slow one before them, for each request that runs
Item = TypeVar("Item")
Result = TypeVar("Result")


class Answer(NamedTuple):
    status: int
    body: bytes
    error: ApiError | None = None

    @classmethod
    def refusal(cls, error: ApiError) -> Self:
        return cls(error.status, msgspec.json.encode(error.for_openai()), error)


class Streaming(msgspec.Struct):
    stream: bool | None = None


class LocalServer:
    def __init__(self, app: ASGIApp, is_ready: Callable[[], bool], width: int) -> None:
        self._transport = httpx.ASGITransport(app)
        self._is_ready = is_ready
        self._width = width
        self._second_tries = asyncio.Lock()

    async def post(self, path: str, body: bytes) -> Answer:
        """Does what a client would: waits for a worker or for room in the queue, and tries again after an outage."""
        with suppress(*MALFORMED):  # the endpoint says what is wrong
            if msgspec.json.decode(body, type=Streaming).stream:
                return Answer.refusal(unsupported("Without a server, `stream`", "stream"))
        answer = await self._try(path, body)
        for _ in range(MAX_OUTAGES):
            if answer.status == 503:
                async with self._second_tries:  # one that kills workers must not fail its neighbours again
                    answer = await self._try(path, body)
        return answer

    async def _try(self, path: str, body: bytes) -> Answer:
        while True:
            while not self._is_ready():
                await asyncio.sleep(POLL_SECONDS)
            try:
                response = await self._transport.handle_async_request(httpx.Request("POST", path, content=body))
            except Exception:
                log.exception("a request to %s failed", path)
                return Answer.refusal(ApiError(500, "The server failed; its log has the cause.", "server_error"))
            if response.status_code != 429:
                return _answer(response.status_code, await response.aread())
            await asyncio.sleep(float(response.headers["retry-after"]))

    async def map(
        self, work: Callable[[Item], Coroutine[Any, Any, Result]], items: Iterable[Item], keep: Callable[[Result], None]
    ) -> None:
        """Works on enough items at once to fill the workers, and keeps the results in order. An error ends all."""
        slots = asyncio.Semaphore(self._width)
        started: asyncio.Queue[asyncio.Task[Result] | None] = asyncio.Queue(WAITING_PER_RUNNING * self._width)

        async def start_all() -> None:
            for item in items:
                await slots.acquire()
                task = group.create_task(work(item))
                task.add_done_callback(lambda _: slots.release())
                await started.put(task)
            await started.put(None)

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(start_all())
                while task := await started.get():
                    keep(await task)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


@asynccontextmanager
async def local_server(sources: Sources) -> AsyncIterator[LocalServer]:
    """Enters once the workers are ready, and stops them on leaving."""
    # Nobody is reading a stream, so nothing is gained by keeping prompts away from it.
    if not sources.build(LaunchConfig).model_fields_set & {"prefill", "decode", "mixed"}:
        sources = sources.with_defaults(mixed=1)
    checkpoint = Checkpoint.open(sources.build(ModelConfig))
    socket = runtime_folder() / f"offline-{secrets.token_hex(4)}"
    router = Router(checkpoint, RouterConfig.model_validate({"listen": f"ipc://{socket}"}), sources.build(LinkConfig))
    sizes = sources.build(HttpConfig).model_dump(include={"max_body_size", "max_total_body_size"})
    try:
        with Supervisor(sources, router.address) as supervisor:
            limits, api = sources.build(ServingLimitsConfig), sources.build(ApiConfig)
            app = build_app(checkpoint, router, HttpConfig(**sizes), limits, api)
            async with router:
                await _tend(supervisor, router, until=lambda: supervisor.all_were_ready)
                tending = asyncio.create_task(_tend(supervisor, router, until=lambda: False))
                try:
                    # Twice what the workers run, so that a request is always waiting to take a free place.
                    width = 2 * len(router.workers) * sources.build(EngineConfig).max_num_seqs
                    yield LocalServer(app, partial(_is_ready, router, supervisor), width)
                finally:
                    tending.cancel()
    finally:
        socket.unlink(missing_ok=True)


@contextmanager
def progress_bar(total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Gives the function that counts one more. Shows only on a terminal, and for more than one request."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = total < 2 or not console.is_terminal
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=hidden) as progress:
        task = progress.add_task("Requests", total=total, completed=done)
        yield lambda: progress.advance(task)


def _is_ready(router: Router, supervisor: Supervisor) -> bool:
    if not router.ready and supervisor.failed_starts >= MAX_FAILED_STARTS:
        raise StartupError(f"a worker died, and then failed to start {MAX_FAILED_STARTS} times; the log has the cause")
    return router.ready


async def _tend(supervisor: Supervisor, router: Router, until: Callable[[], bool]) -> None:
    while not until():
        await asyncio.sleep(POLL_SECONDS)
        supervisor.tend(worker.info for worker in router.workers)


def _answer(status: int, body: bytes) -> Answer:
    if status == 200:
        return Answer(status, body)
    error = msgspec.json.decode(body)["error"]  # Anthropic's envelope has only a type, where OpenAI's has a code
    return Answer(
        status, body, ApiError(status, error["message"], error.get("code") or error["type"], error.get("param"))
    )

"""Runs the router and its HTTP server until a signal stops them."""

import asyncio
import gc
import json
import logging
import math
import shlex
import signal
import socket
import time
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import uvicorn
import uvloop

from ...configs.api import ApiConfig
from ...configs.checkpoint import Checkpoint
from ...configs.http import HttpConfig
from ...configs.limits import ServingLimitsConfig
from ...configs.router import RouterConfig
from ...configs.settings import LinkConfig
from ...configs.sources import Sources
from ...router.router import Router
from ..app import build_app
from .connection import Connection
from .listener import BACKLOG, url_of
from .supervisor import Supervisor

if TYPE_CHECKING:
    from .on_ray import RaySupervisor

log = logging.getLogger(__name__)
POLL_SECONDS = 0.1
# Longer than clients and proxies keep an idle connection, so that they never send on one that is closing.
KEEP_ALIVE_SECONDS = 75


class HttpServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return nullcontext()  # uvicorn would raise SIGTERM again at the end, and a drain must exit with 0


class Service:
    def __init__(
        self,
        sources: Sources,
        checkpoint: Checkpoint,
        http: HttpConfig,
        routing: RouterConfig,
        supervisor: "Supervisor | RaySupervisor | None",
    ) -> None:
        api = sources.build(ApiConfig)
        self._http, self._supervisor = http, supervisor
        self._model_name = api.served_model_name or checkpoint.settings.model
        self._router = Router(checkpoint, routing, sources.build(LinkConfig))
        self._deadline = math.inf  # for open requests, once a signal has come
        config = uvicorn.Config(
            build_app(checkpoint, self._router, http, sources.build(ServingLimitsConfig), api),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ssl_certfile=http.ssl_certfile,
            ssl_keyfile=http.ssl_keyfile,
        )
        self._server = HttpServer(config)

    def run(self, listener: socket.socket) -> None:
        gc.freeze()  # full collections, which stall every stream, then skip what start-up made
        uvloop.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop, self._http.drain_timeout)
        loop.add_signal_handler(signal.SIGINT, self._stop, 0)
        async with self._router:
            serving = asyncio.create_task(self._server.serve([listener]))
            log.info("listening on %s, and for workers on %s", url_of(self._http), self._router.address)
            await self._watch(serving)
        # Leaving the router has failed what was still open. Clients get a moment to read why.
        await asyncio.wait([serving], timeout=1)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([serving], timeout=1)
        if serving.done():
            serving.result()

    async def _watch(self, serving: asyncio.Task[None]) -> None:
        announced, supervisor = False, self._supervisor
        while not serving.done() and time.monotonic() < self._deadline:
            if supervisor and not self._server.should_exit:
                supervisor.tend(worker.info for worker in self._router.workers)
            if not announced and self._router.ready and (supervisor is None or supervisor.all_were_ready):
                announced = True
                url, example = url_of(self._http), self._example()
                print(f"splitserve is ready at {url}. Open that in a browser, or try:\n\n{example}\n", flush=True)
            await asyncio.sleep(POLL_SECONDS)

    def _stop(self, patience: float) -> None:
        log.info("stopping; open requests have %g s to finish", patience)
        self._server.should_exit = True
        self._deadline = min(self._deadline, time.monotonic() + patience)

    def _example(self) -> str:
        body = json.dumps({"model": self._model_name, "messages": [{"role": "user", "content": "Say hello."}]})
        key = ' -H "Authorization: Bearer $API_KEY"' if self._http.api_key else ""
        url = shlex.quote(f"{url_of(self._http)}/v1/chat/completions")
        return f"  curl {url} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}"

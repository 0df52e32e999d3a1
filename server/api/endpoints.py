"""What each route does. Reading a body and preparing its job happen off the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from ...configs.api import ApiConfig
from ...router.router import Router
from ..errors import ApiError
from ..output.generation import Generation
from ..processing.processor import DataProcessor, Job
from ..processing.task import Json
from .bodies import Body, decode
from .messages import MessagesBody
from .reply import Reply
from .tokenize import DetokenizeBody, TokenizeBody
from .writer import Writer

IMAGE_THREADS = 8
T = TypeVar("T")
B = TypeVar("B", bound=Body)
Named = TypeVar("Named", bound=Body | DetokenizeBody)


class Endpoints:
    def __init__(self, processor: DataProcessor, router: Router, name: str, settings: ApiConfig) -> None:
        self._processor = processor
        self._router = router
        self._name = name
        self._settings = settings
        self._created = int(time.time())
        self._image_threads = ThreadPoolExecutor(IMAGE_THREADS, "images") if processor.tiling else None

    async def off_loop(self, work: Callable[[bytes], T], request: Request) -> T:
        """Bodies that look as if they hold images have threads of their own, so that text never waits for a fetch."""
        raw = await request.body()
        slow = self._image_threads is not None and (b'"image_url"' in raw or b'"image"' in raw)
        return await asyncio.get_running_loop().run_in_executor(self._image_threads if slow else None, work, raw)

    async def generate(self, kind: type[B], writer: type[Writer[B]], request: Request) -> Response:
        state, context = request.scope.get("state", {}), self._router.max_model_len

        def prepare(raw: bytes) -> tuple[B, Job]:
            body = self._read(raw, kind)
            request_id, tenant = state.get("request_id", ""), state.get("tenant", "")
            return body, self._processor.prepare(body.task(), context, request_id, tenant)

        body, job = await self.off_loop(prepare, request)
        stream = self._router.submit(job.requests)
        generation = Generation(self._processor, job, stream)
        return Reply(writer(body, generation, self._name), stream, self._settings.stream_keepalive)

    def tokenize(self, raw: bytes) -> Json:
        context = self._router.max_model_len
        tokens = self._processor.tokenize(self._read(raw, TokenizeBody).given(), context)
        return {"count": len(tokens), "max_model_len": context, "tokens": tokens}

    def detokenize(self, raw: bytes) -> Json:
        tokens = self._read(raw, DetokenizeBody).tokens
        self._processor.check_ids(tokens, "tokens")
        return {"prompt": self._processor.vocabulary.decode(tokens)}

    def count_tokens(self, raw: bytes) -> Json:
        (chat,) = self._read(raw, MessagesBody).task().inputs
        return {"input_tokens": len(self._processor.tokenize(chat, self._router.max_model_len))}

    async def list_models(self) -> Json:
        return {"object": "list", "data": [await self.get_model(self._name)]}

    async def get_model(self, model: str) -> Json:
        self._check_name(model)
        facts = {"created": self._created, "owned_by": "splitserve", "max_model_len": self._router.max_model_len}
        return {"id": self._name, "object": "model", **facts}

    def _read(self, raw: bytes, kind: type[Named]) -> Named:
        body = decode(raw, kind)
        self._check_name(body.model or self._name)
        return body

    def _check_name(self, model: str) -> None:
        if model != self._name:
            message = f"This server has the model `{self._name}`, not `{model}`; --served-model-name renames it"
            raise ApiError(404, message, "model_not_found", "model")

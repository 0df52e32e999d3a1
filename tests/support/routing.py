"""A router on the test's own event loop, with fake workers."""

import asyncio
import functools
import tempfile
from contextlib import AsyncExitStack

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.router import RouterConfig
from splitserve.configs.settings import LinkConfig, ModelConfig
from splitserve.engine.protocol.request import Request
from splitserve.router.router import Router
from support.checkpoints import SMALL_MODEL
from support.fake_worker import FakeWorker


@functools.cache
def small_checkpoint():
    return Checkpoint.open(ModelConfig(model=SMALL_MODEL))


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


def request(max_tokens=8, prompt=range(40), **fields):
    return Request("test", list(prompt), max_tokens, **fields)


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


async def read_tokens(stream, count=None):
    """To the end of the stream, or until there are `count`."""
    tokens = []
    while not stream.done and len(tokens) != count:
        tokens += [token for update in await stream.read() for token in update.tokens]
    return tokens


class Rig(AsyncExitStack):
    def __init__(self, link=None, **settings):
        super().__init__()
        self.link, self._settings = link or LinkConfig(), settings

    async def __aenter__(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        settings = RouterConfig(**{"listen": f"ipc://{folder}/router"} | self._settings)
        self.router = await self.enter_async_context(Router(small_checkpoint(), settings, self.link))
        return self

    def start(self, role="mixed", **options):
        options = {"link": self.link} | options
        return self.enter_context(FakeWorker(self.router.address, small_checkpoint(), role, **options))

    async def join(self, role="mixed", **options):
        worker = self.start(role, **options)
        await until(worker.joined.is_set)
        return worker

    def metric(self, name, **labels):
        return self.router.metrics.registry.get_sample_value(f"splitserve_{name}", labels)

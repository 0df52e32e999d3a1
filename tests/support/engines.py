"""Engines in the test's own process, stepped by hand. KV still crosses real ZMQ sockets."""

import itertools
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import zmq

from splitserve.configs.checkpoint import Checkpoint
from splitserve.configs.settings import EngineConfig, LinkConfig, ModelConfig, WorkerConfig
from splitserve.engine.engine import Engine
from splitserve.engine.loading.load import load
from splitserve.engine.parallel.leader import load_ranks
from splitserve.engine.parallel.processes import Followers
from splitserve.engine.protocol.messages import Source, Start, Submit
from splitserve.engine.protocol.sockets import Sockets
from splitserve.engine.transfer.endpoint import Endpoint


@dataclass
class Result:
    """Compares by what the promise covers."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish: str | None = None
    start: Start | None = field(default=None, compare=False)
    error: str | None = field(default=None, compare=False)


class Engines(ExitStack):
    """One sampling engine, and a prefill engine for it if `split`.

    `backend` is a function that makes one, by default the CPU's; `blocks` sizes the pools; `settings` are
    EngineConfig's.
    """

    def __init__(self, model, split=False, backend=None, blocks=None, max_model_len=512, timeout=5.0, **settings):
        super().__init__()
        checkpoint = Checkpoint.open(ModelConfig(model=str(model), max_model_len=max_model_len))
        config = EngineConfig(**{"device": "cpu", "disaggregate": "always", "kv_cache_memory": "256MiB"} | settings)
        self.sockets = self.enter_context(closing(Sockets(LinkConfig())))
        self.all = []
        for _ in range(2 if split else 1):
            followers = self.enter_context(Followers())
            loaded = load(checkpoint, config, backend()) if backend else load_ranks(checkpoint, config, followers)
            object.__setattr__(loaded, "blocks", blocks or loaded.blocks)
            endpoint = self.enter_context(closing(Endpoint.open(self.sockets, WorkerConfig(), timeout)))
            self.all.append(self.enter_context(closing(Engine(loaded, config, endpoint))))
            self.callback(loaded.backend.rest)
        self.decode, self.prefill = self.all[0], self.all[-1]
        self.source = Source(self.prefill.info.id, self.prefill.info.kv_address) if split else None
        self.results = {}
        self._tickets = itertools.count()

    def submit(self, request, generated=()):
        ticket = next(self._tickets)
        self.results[ticket] = Result(list(generated))
        self.decode.submit(Submit(ticket, request, list(generated), self.source))
        return ticket

    def step(self):
        steps = sum(engine.steps for engine in self.all)
        for engine in self.all:
            for output in engine.step():
                result = self.results[output.ticket]
                assert output.position == len(result.tokens) and result.finish is None
                result.tokens += output.tokens
                result.logprobs += output.logprobs or []
                result.finish, result.error = output.finish, output.error
                if output.start:
                    result.start, result.prompt_logprobs = output.start, output.start.prompt_logprobs
            engine.sender.beat()
            engine.receiver.beat()
        if steps == sum(engine.steps for engine in self.all):
            zmq.select([socket for engine in self.all for socket in engine.sockets], [], [], 0.001)

    def until(self, done, seconds=120):
        deadline = time.monotonic() + seconds
        while not (result := done()):
            assert time.monotonic() < deadline, "the engines made no progress"
            self.step()
        return result

    def finish(self, tickets):
        self.until(lambda: all(self.results[ticket].finish for ticket in tickets))
        return [self.results[ticket] for ticket in tickets]

    def run(self, *requests):
        """Submits the requests at once, and returns their results."""
        return self.finish([self.submit(request) for request in requests])

    def wait_clean(self):
        self.until(lambda: not any(engine.scheduler.cache.pool.in_use for engine in self.all), seconds=10)

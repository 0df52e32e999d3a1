"""One worker's requests, from submission to last token. Every role runs this same engine."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext

import zmq
from llguidance import LLMatcher

from ..configs.settings import EngineConfig
from .cache.cache import Cache
from .cache.pages import Pages
from .generation import Generation
from .loading.load import Loaded
from .protocol.messages import Output, Role, Status, Submit, WorkerInfo
from .runner import Runner
from .sampling.grammar import Grammars
from .scheduler import Chunk, Scheduler
from .step_times import StepTimes
from .transfer.endpoint import Endpoint
from .transfer.receiver import Receiver
from .transfer.sender import Sender

log = logging.getLogger(__name__)
STEP_TOKENS = {"cpu": 256, "cuda": 4096}


class Engine:
    def __init__(self, loaded: Loaded, settings: EngineConfig, endpoint: Endpoint) -> None:
        backend, checkpoint = loaded.backend, loaded.checkpoint
        self.info = WorkerInfo(
            id=secrets.token_hex(6),
            host=socket.gethostname(),
            pid=os.getpid(),
            kv_address=endpoint.address,
            max_model_len=checkpoint.max_model_len,
            blocks_total=loaded.blocks,
            layout=loaded.layout,
            arithmetic=backend.arithmetic,
        )
        host_blocks = settings.kv_offload_memory // loaded.group.block_bytes(backend.dtype.itemsize)
        cache = Cache(loaded.blocks, host_blocks, settings.prefix_caching)
        self.pages = pages = Pages(backend, loaded.group, cache)
        step_tokens = settings.max_num_batched_tokens or STEP_TOKENS[backend.device.type]
        self.scheduler = Scheduler(cache, settings.max_num_seqs, step_tokens)
        self.runner = Runner(loaded, pages, self.scheduler)
        self.sender = Sender(endpoint.socket, self.info, checkpoint.vocab_size, self.scheduler, pages, endpoint.timeout)
        self.receiver = Receiver(endpoint.dial, loaded.layout, self.scheduler, pages, endpoint.timeout)
        self.steps = self.tokens_computed = 0
        self._vocab_size = checkpoint.vocab_size
        self._grammars = Grammars(checkpoint)
        self._times = StepTimes() if settings.disaggregate == "auto" else None
        self._generations: dict[int, Generation] = {}
        self._compiling: dict[int, tuple[Submit, Future[LLMatcher]]] = {}
        self._outputs: list[Output] = []

    @property
    def sockets(self) -> list[zmq.Socket]:
        """What to wait on when a step had nothing to compute."""
        return [self.sender.socket, *self.receiver.sockets]

    @property
    def compiling(self) -> bool:
        return bool(self._compiling)

    def submit(self, submit: Submit) -> None:
        self.abort(submit.ticket)
        request = submit.request
        log.debug("Request %r starts at token %d", request.id, len(submit.generated))
        if reason := submit.objection(self._vocab_size, self.info.max_model_len):
            self._outputs.append(Output(submit.ticket, len(submit.generated), [], finish="error", error=reason))
        elif request.grammar is None:
            self._begin(Generation(submit))
        else:
            self._compiling[submit.ticket] = submit, self._grammars.matcher(request.grammar, request.cache_scope)

    def abort(self, ticket: int) -> None:
        if compiling := self._compiling.pop(ticket, None):
            compiling[1].cancel()
        if generation := self._generations.pop(ticket, None):
            self.receiver.cancel(generation)
            self.scheduler.remove(generation)

    def step(self, computing: Callable[[], AbstractContextManager[object]] = nullcontext) -> list[Output]:
        """Never waits. No socket is touched inside `computing`."""
        self._begin_compiled()
        self.sender.poll()
        self.receiver.poll()
        self.scheduler.admit()
        self._start_fetches()
        if chunks := self.scheduler.plan():
            with computing():
                self._outputs += self._compute(chunks)
        self.sender.flush()
        outputs, self._outputs = self._outputs, []
        for output in outputs:
            if output.finish:
                self.abort(output.ticket)
        return outputs

    def status(self, role: Role, draining: bool) -> Status:
        running, waiting, pool = self.scheduler.running, self.scheduler.waiting, self.scheduler.cache.pool
        return Status(
            role=role,
            draining=draining,
            running=len(running),
            waiting=len(waiting) + len(self._compiling),
            pending_tokens=sum(len(s.tokens) - s.computed for s in running + waiting if not s.streaming),
            blocks_in_use=pool.in_use,
            blocks_cached=len(pool.cached),
            steps=self.steps,
            tokens_computed=self.tokens_computed,
            preemptions=self.scheduler.preemptions,
            kv_bytes_sent=self.sender.bytes_sent,
            kv_bytes_received=self.receiver.bytes_received,
            transfers_failed=self.receiver.failures,
        )

    def close(self) -> None:
        self._grammars.close()

    def _begin(self, generation: Generation) -> None:
        if generation.reply.finish and generation.prompt_logprobs is None:
            self._outputs.append(generation.emit(None))
        else:
            self._generations[generation.ticket] = generation
            self.scheduler.add(generation)

    def _begin_compiled(self) -> None:
        for ticket, (submit, matcher) in list(self._compiling.items()):
            if not matcher.done():
                break  # they finish in order
            del self._compiling[ticket]
            if error := matcher.exception():
                reason = f"The grammar cannot be compiled for this model: {error}"
                self._outputs.append(Output(ticket, len(submit.generated), [], finish="error", error=reason))
            else:
                self._begin(Generation(submit, matcher.result()))

    def _start_fetches(self) -> None:
        """Asks its source for what each sequence still lacks, unless computing that here is better."""
        running = self.scheduler.running
        undecided = [s for s in running if s.source is not None and not self.receiver.is_fetching(s)]
        local = sum(len(s.tokens) - s.computed for s in running if s.source is None) if undecided else 0
        for sequence in undecided:
            if sequence.source is None or not self.scheduler.is_next(sequence):
                continue
            missing, tail = sequence.reusable - sequence.computed, len(sequence.tokens) - sequence.reusable
            if missing <= 0 or (self._times is not None and self._times.beats_fetching(local + tail, missing)):
                sequence.source = None
                local += missing + tail
            else:
                self.receiver.fetch(sequence, sequence.source)

    def _compute(self, chunks: list[Chunk]) -> list[Output]:
        started = time.perf_counter()
        logits = self.runner.run(chunks)
        for chunk in chunks:
            self.scheduler.commit(chunk)
        outputs = self.runner.emit(chunks, logits)
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        self.steps, self.tokens_computed = self.steps + 1, self.tokens_computed + tokens
        if self._times is not None and outputs:  # without an output, a GPU has not been waited for
            self._times.record(tokens, time.perf_counter() - started)
        return outputs

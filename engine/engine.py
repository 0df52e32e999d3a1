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
from .fetching import start_fetches
from .generation import Generation
from .loading.load import Loaded
from .protocol.keys import BLOCK_SIZE
from .protocol.messages import Output, Role, Status, Submit, WorkerInfo
from .runner import Runner
from .sampling.grammar import Grammars
from .scheduler import Chunk, Scheduler
from .speculation.draft_model import load_draft
from .speculation.speculator import Choice, Speculator, first_proposers
from .step_times import StepTimes
from .transfer.endpoint import Endpoint
from .transfer.receiver import Receiver
from .transfer.sender import Sender
from .vision.encoder import Encoder

log = logging.getLogger(__name__)
STAGING_POLL_SECONDS = 0.0002
Computing = Callable[[], AbstractContextManager[object]]


class Engine:
    def __init__(self, loaded: Loaded, settings: EngineConfig, endpoint: Endpoint) -> None:
        loaded, draft = load_draft(loaded, settings)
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
        host_blocks = settings.kv_offload_memory // loaded.plan.block_bytes
        cache = Cache(loaded.plan.groups, loaded.blocks, host_blocks, settings.prefix_caching)
        self.pages = pages = Pages(backend, loaded.plan, cache)
        self.scheduler = Scheduler(cache, settings.max_num_seqs, settings.step_tokens(backend.device.type))
        self.encoder = encoder = Encoder.open(loaded, self.scheduler.max_tokens)
        if encoder:
            self.scheduler.reach = encoder.reach
        self.runner = Runner(loaded, pages, self.scheduler)
        self.runner.prepare(self.scheduler)
        self.speculator = Speculator(backend, self.scheduler, self.runner, first_proposers(settings, draft))
        self.sender = Sender(endpoint.socket, self.info, checkpoint.vocab_size, self.scheduler, pages, endpoint.timeout)
        self.receiver = Receiver(endpoint.dial, loaded.layout, self.scheduler, pages, endpoint.timeout)
        self.sender.encoder = self.receiver.encoder = encoder
        self.steps = self.tokens_computed = 0
        self.step_seconds = 0.0  # what the latest plain step took to compute
        self._vocab_size = checkpoint.vocab_size
        self.grammars = Grammars(checkpoint)
        self._times = StepTimes() if settings.disaggregate == "auto" else None
        if self._times is not None:
            self.scheduler.spare = self._times.spare
        self._overlap = backend.asynchronous
        self._launched = 0, 0.0  # the size of the step in flight, and when the device could start it
        self._collected_at = 0.0
        self._generations: dict[int, Generation] = {}
        self._compiling: dict[int, tuple[Submit, Future[LLMatcher]]] = {}
        self._outputs: list[Output] = []

    @property
    def sockets(self) -> list[zmq.Socket]:
        """What to wait on when a step had nothing to compute."""
        return [self.sender.socket, *self.receiver.sockets]

    @property
    def expecting(self) -> bool:
        """Whether something will soon be ready that no socket announces."""
        sending = self.sender.staging or self.sender.behind
        return sending or bool(self._compiling) or bool(self.encoder and self.encoder.waiting)

    def submit(self, submit: Submit) -> None:
        self.abort(submit.ticket)
        request = submit.request
        log.debug("Request %r starts at token %d", request.id, len(submit.generated))
        if reason := submit.objection(self._vocab_size, self.info.max_model_len):
            self._outputs.append(Output(submit.ticket, len(submit.generated), [], finish="error", error=reason))
        elif request.grammar is None:
            self._begin(Generation(submit))
        else:
            self._compiling[submit.ticket] = submit, self.grammars.matcher(request.grammar, request.cache_scope)

    def abort(self, ticket: int) -> None:
        if compiling := self._compiling.pop(ticket, None):
            compiling[1].cancel()
        if generation := self._generations.pop(ticket, None):
            generation.ended = True
            self.receiver.cancel(generation)
            if self._times is not None and generation.reply.length >= BLOCK_SIZE:
                self.scheduler.cache.note_reply(generation, len(generation.reply.request.prompt))
            self.scheduler.remove(generation)
            self.speculator.forget(generation)

    def step(self, computing: Computing = nullcontext) -> list[Output]:
        """Never waits on the network. No socket is touched inside `computing`."""
        self._begin_compiled()
        self.sender.poll()
        self.receiver.poll()
        self.scheduler.admit()
        if self.sender.serving:  # or two workers that swapped roles could wait for each other for good
            self.receiver.stop_fetching()
        start_fetches(self.scheduler, self.receiver, self._times)
        chunks = self.scheduler.plan()
        if self.encoder:
            self._encode(self.encoder, chunks, computing)
        if choice := self.speculator.choose(chunks):
            self._speculate(chunks, choice, computing)
        else:
            self._compute(chunks, computing)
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
            tiles_encoded=self.encoder.tiles_encoded if self.encoder else 0,
            preemptions=self.scheduler.preemptions,
            kv_bytes_sent=self.sender.bytes_sent,
            kv_bytes_received=self.receiver.bytes_received,
            transfers_failed=self.receiver.failures,
            tokens_drafted=self.speculator.drafted,
            drafts_accepted=self.speculator.accepted,
        )

    def close(self) -> None:
        self.grammars.close()
        if self.encoder:
            self.encoder.close()

    def _begin(self, generation: Generation) -> None:
        if generation.reply.finish and not generation.unscored:
            self._outputs.append(generation.close())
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

    def _encode(self, encoder: Encoder, chunks: list[Chunk], computing: Computing) -> None:
        with computing():
            encoder.fill(chunks)
        for broken in [generation for generation in self._generations.values() if generation.fault]:
            self._outputs.append(Output(broken.ticket, broken.reply.length, [], finish="error", error=broken.fault))

    def _compute(self, chunks: list[Chunk], computing: Computing) -> None:
        """On a GPU, this step's forward pass is queued before the last step's tokens are waited for."""
        started, runner = time.perf_counter(), self.runner
        with computing():
            logits = runner.run(chunks) if chunks else None
        while self.sender.staging and runner.flight and not runner.flight.results.ready():
            self.sender.flush()
            time.sleep(STAGING_POLL_SECONDS)
        with computing():
            self._collect()
            if logits is not None:
                self.scheduler.commit(chunks)
                self._outputs += runner.draw(chunks, logits)
                self._launched = sum([chunk.end - chunk.start for chunk in chunks]), max(started, self._collected_at)
                self.steps, self.tokens_computed = self.steps + 1, self.tokens_computed + self._launched[0]
            if not self._overlap:
                self._collect()

    def _speculate(self, chunks: list[Chunk], choice: Choice, computing: Computing) -> None:
        """Drafts follow from the latest token, so this kind of step overlaps no other."""
        with computing():
            self._collect()
            outputs, tokens = self.speculator.step(chunks, choice)
        self._outputs += outputs
        self.steps, self.tokens_computed = self.steps + 1, self.tokens_computed + tokens

    def _collect(self) -> None:
        if self.runner.flight:
            self._outputs += self.runner.collect()
            self._collected_at, (tokens, started) = time.perf_counter(), self._launched
            self.step_seconds = self._collected_at - started
            self.speculator.record(tokens, self.step_seconds)
            if self._times is not None:
                self._times.record(tokens, self.step_seconds)

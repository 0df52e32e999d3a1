"""A scripted worker that speaks the real protocol over real ZMQ, from a thread."""

import os
import queue
import secrets
import threading
import time

import msgspec
import zmq

from splitserve.configs.settings import LinkConfig
from splitserve.engine.protocol import messages as wire
from splitserve.engine.protocol.keys import BLOCK_SIZE
from splitserve.engine.protocol.sockets import Sockets


def count_up(request):
    return range(100, 100 + request.max_tokens)


def logprob(token, alternatives):
    """The token itself is the likeliest, and its neighbours follow."""
    return wire.Logprob(-0.5, [token + rank for rank in range(alternatives)], [-0.5 - r for r in range(alternatives)])


class FakeWorker:
    """Sends `reply(request)` one token per step, up to a stop id or `max_tokens`. A reply that runs out ends in "stop".

    A `reply` that raises ValueError rejects the request. Attributes that a test may set while it runs:
    `hold_at` (requests wait once they have this many tokens), `frozen` (reads and says nothing), `step_seconds`,
    `role` and `draining`. It records `submits`, `aborts` (tickets) and `refusal`; `live` holds what it is running.
    """

    def __init__(
        self,
        router_address,
        checkpoint,
        role="mixed",
        reply=count_up,
        *,
        step_seconds=0.0,
        hold_at=None,
        link=None,
        max_model_len=None,
        arithmetic="fake",
        cached_tokens=0,
        **layout,
    ):
        self.id = secrets.token_hex(4)
        self.role, self.reply, self.step_seconds, self.hold_at = role, reply, step_seconds, hold_at
        self.cached_tokens = cached_tokens
        self.frozen = self.draining = False
        self.submits, self.aborts, self.refusal = [], [], None
        self.live = {}  # ticket: [request, the whole reply, tokens sent, whether Start was sent]
        self.joined = threading.Event()
        usual = wire.Layout(
            checkpoint.config_digest, checkpoint.tokenizer_digest, "fake", "float32", BLOCK_SIZE, "fake"
        )
        self.info = wire.WorkerInfo(
            id=self.id,
            host="localhost",
            pid=os.getpid(),
            kv_address=f"ipc:///nowhere/{self.id}",
            max_model_len=max_model_len or checkpoint.max_model_len,
            blocks_total=4096,
            layout=msgspec.structs.replace(usual, **layout),
            arithmetic=arithmetic,
        )
        self._address, self._sockets = router_address, Sockets(link or LinkConfig())
        self._actions, self._stopping = queue.SimpleQueue(), False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        """Closes the connection without a word, as a crash would."""
        self._stopping = True
        self._thread.join()

    def send(self, message):
        """Sends a message, or raw bytes, out of turn."""
        self._actions.put(lambda: self._send(message))

    def reconnect(self):
        self._actions.put(self._redial)

    def _redial(self):
        self._socket.close()
        self._socket = self._sockets.dial(self._address)
        self._heartbeat()

    def _run(self):
        self._socket, self._next_heartbeat = self._sockets.dial(self._address), 0.0
        decode = msgspec.msgpack.Decoder(wire.ToWorker).decode
        while not self._stopping:
            if self.frozen:
                time.sleep(0.01)
                continue
            while not self._actions.empty():
                self._actions.get()()
            if time.monotonic() >= self._next_heartbeat:
                self._heartbeat()
            stepped = self._step()
            time.sleep(self.step_seconds if stepped else 0)
            while self._socket.poll(0 if stepped else 5):
                self._handle(decode(self._socket.recv()))
        self._sockets.close()

    def _send(self, message):
        self._socket.send(message if isinstance(message, bytes) else msgspec.msgpack.encode(message), zmq.DONTWAIT)

    def _status(self):
        return wire.Status(self.role, self.draining, running=len(self.live), blocks_in_use=len(self.live))

    def _heartbeat(self):
        self._send(wire.Heartbeat(self.info, self._status()))
        self._next_heartbeat = time.monotonic() + wire.HEARTBEAT_SECONDS

    def _handle(self, message):
        match message:
            case wire.Submit(ticket, request, generated):
                self.submits.append(message)
                try:
                    self.live[ticket] = [request, list(self.reply(request)), len(generated), False]
                except ValueError as error:
                    self._send(wire.Report([wire.Output(ticket, len(generated), [], finish="error", error=str(error))]))
            case wire.Abort(ticket):
                self.aborts.append(ticket)
                self.live.pop(ticket, None)
            case wire.Acknowledge():
                self.joined.set()
            case wire.Refuse(reason):
                self.refusal, self._stopping = reason, True
            case wire.SetRole(role):
                self.role, self.draining = role, False
            case wire.Drain():
                self.draining = True

    def _step(self):
        hold_at = self.hold_at
        ready = [ticket for ticket, (_, _, sent, _) in self.live.items() if hold_at is None or sent < hold_at]
        if outputs := [self._advance(ticket) for ticket in ready]:
            self._send(wire.Report(outputs, self._status() if any(output.finish for output in outputs) else None))
        return bool(outputs)

    def _advance(self, ticket):
        request, reply, position, started = self.live[ticket]
        tokens = reply[position : min(position + 1, request.max_tokens)]
        sent = position + len(tokens)
        self.live[ticket][2:] = sent, True
        if tokens and tokens[0] in request.stop_ids:
            finish = "stop"
        else:
            finish = "length" if sent >= request.max_tokens else "stop" if sent >= len(reply) else None
        if finish:
            del self.live[ticket]
        logprobs = None if request.logprobs is None else [logprob(token, request.logprobs) for token in tokens]
        return wire.Output(ticket, position, tokens, logprobs, finish, None if started else self._start(request))

    def _start(self, request):
        wanted = request.prompt_logprobs
        scores = None if wanted is None else [logprob(token, wanted) for token in request.prompt[1:]]
        return wire.Start(self.cached_tokens, 1e-4, 1e-4, 1e-4, scores)

"""Messages between a router and a worker. Each is one msgpack frame.

A router binds a ROUTER socket, and each worker connects a DEALER with no fixed identity. There is no handshake:
every heartbeat describes its worker in full, so either side may start or restart at any time. A heartbeat under a
new routing id means that the connection was remade, and that messages in either direction may have been lost.
"""

from typing import Literal

from msgspec import Struct

from .request import Request, TokenId

HEARTBEAT_SECONDS = 0.25
MAX_FRAME_BYTES = 64 << 20
Role = Literal["prefill", "decode", "mixed"]

# "lost" asks the router to resume the request: the worker gave it up, through no fault of the request's.
Finish = Literal["stop", "length", "error", "lost"]


class Layout(Struct, frozen=True):
    """What workers must have in common to exchange KV, and to stand in for each other."""

    config: str  # Checkpoint.config_digest
    tokenizer: str  # Checkpoint.tokenizer_digest
    weights: str
    dtype: str
    block_size: int
    kv_format: str
    quantization: str | None = None

    def difference(self, other: "Layout") -> str | None:
        """The first field that differs, with both values."""
        pairs = ((field, getattr(self, field), getattr(other, field)) for field in self.__struct_fields__)
        return next((f"{field} ({ours!r} and {theirs!r})" for field, ours, theirs in pairs if ours != theirs), None)


class WorkerInfo(Struct, frozen=True):
    id: str  # new at each boot, so it is also the worker's epoch
    host: str
    pid: int
    kv_address: str
    max_model_len: int
    blocks_total: int
    layout: Layout
    arithmetic: str  # workers with equal layout and arithmetic give equal bits


class Status(Struct, frozen=True):
    role: Role
    draining: bool = False
    running: int = 0
    waiting: int = 0
    pending_tokens: int = 0  # prompt tokens still to compute or fetch
    blocks_in_use: int = 0
    blocks_cached: int = 0
    # Totals since boot.
    steps: int = 0
    tokens_computed: int = 0
    tiles_encoded: int = 0
    preemptions: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    transfers_failed: int = 0
    tokens_drafted: int = 0
    drafts_accepted: int = 0


class Logprob(Struct, frozen=True, array_like=True):
    """From the model's own distribution, before temperature, penalties and grammar."""

    value: float
    top_ids: list[int]
    top_values: list[float]


class Start(Struct, frozen=True):
    """How an attempt came to its first output."""

    cached_tokens: int  # prompt tokens that nobody had to compute for it
    queue_seconds: float
    transfer_seconds: float
    prefill_seconds: float  # computing on the sampling worker
    prompt_logprobs: list[Logprob] | None = None  # for prompt[1:], if asked for and nothing was generated before


class Output(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    ticket: int
    position: int  # how many tokens were generated before these
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    finish: Finish | None = None
    start: Start | None = None
    error: str | None = None  # with finish "error": what is wrong with the request, for the client


class Report(Struct, frozen=True, tag=True, array_like=True):
    """A step's outputs. A status comes along whenever a request has ended."""

    outputs: list[Output]
    status: Status | None = None


class Heartbeat(Struct, frozen=True, tag=True, array_like=True):
    info: WorkerInfo
    status: Status


class Source(Struct, frozen=True):
    """A worker to ask for a prompt's KV."""

    id: str
    kv_address: str


class Submit(Struct, frozen=True, tag=True):
    ticket: int  # random, and new for each attempt, so that a stale output matches nothing
    request: Request
    generated: list[TokenId] = []
    source: Source | None = None

    def objection(self, vocab_size: int, max_model_len: int) -> str | None:
        """Why a worker with these limits cannot run this, if it cannot. Kernels trust what passes."""
        request, thinking = self.request, self.request.thinking
        markers = [thinking.start, thinking.end, *thinking.closing] if thinking else []
        lists = (request.prompt, self.generated, request.stop_ids, request.sampling.logit_bias, markers)
        if (largest := max(max(ids, default=0) for ids in lists)) >= vocab_size:
            return f"Token id {largest} is outside the vocabulary of {vocab_size}."
        if (length := len(request.prompt) + max(request.max_tokens, len(self.generated))) > max_model_len:
            return f"This model's maximum context length is {max_model_len} tokens, but the request needs {length}."
        return None


class Abort(Struct, frozen=True, tag=True):
    ticket: int


class Acknowledge(Struct, frozen=True, tag=True):
    """The answer to each heartbeat. A worker drops the requests of a router that is silent or has a new epoch."""

    epoch: str


class Refuse(Struct, frozen=True, tag=True):
    """The answer to the heartbeat of a worker that does not match. The worker exits with this reason."""

    reason: str


class SetRole(Struct, frozen=True, tag=True):
    """Also ends a drain."""

    role: Role


class Drain(Struct, frozen=True, tag=True):
    """Makes the worker report `draining`, so that every router stops sending it work."""


ToRouter = Report | Heartbeat
ToWorker = Submit | Abort | Acknowledge | Refuse | SetRole | Drain

"""The workers that are alive, and which of them can do what."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..configs.checkpoint import Checkpoint
from ..engine.protocol.keys import BLOCK_SIZE
from ..engine.protocol.messages import Status, WorkerInfo
from .affinity import PrefixMemory
from .job import Job


@dataclass(slots=True, eq=False)
class Worker:
    peer: bytes  # its connection's routing id
    info: WorkerInfo
    status: Status
    jobs: dict[int, Job] = field(default_factory=dict)  # by ticket
    fills: int = 0  # jobs elsewhere that may be waiting for its KV
    foreign: int = 0  # requests from other routers
    silence: float = 0.0  # seconds for which the router has listened and heard nothing
    turn: int = 0  # when placement last chose it
    prefixes: PrefixMemory = field(default_factory=PrefixMemory)

    @property
    def load(self) -> int:
        return len(self.jobs) + self.fills + self.foreign


class Registry:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._own_max_model_len = self.max_model_len = checkpoint.max_model_len
        self._own_layout = dict(
            config=checkpoint.config_digest, tokenizer=checkpoint.tokenizer_digest, block_size=BLOCK_SIZE
        )
        self._workers: dict[bytes, Worker] = {}
        # Workers that take new work. A role is a preference: with nobody else left, any worker does anything.
        self.generators: list[Worker] = []
        self.scorers: list[Worker] = []
        self.sources: list[Worker] = []

    def __iter__(self) -> Iterator[Worker]:
        return iter(list(self._workers.values()))

    def __len__(self) -> int:
        return len(self._workers)

    def at(self, peer: bytes) -> Worker | None:
        return self._workers.get(peer)

    def named(self, worker_id: str) -> Worker | None:
        return next((worker for worker in self if worker.info.id == worker_id), None)

    @property
    def same_arithmetic(self) -> bool:
        """Whether every worker gives the same bits."""
        return len({worker.info.arithmetic for worker in self}) <= 1

    def mismatch(self, info: WorkerInfo) -> str | None:
        """Why a worker may not join."""
        standards = {"the router": replace(info.layout, **self._own_layout)}
        if live := next(iter(self), None):
            standards[f"worker {live.info.id}"] = live.info.layout
        for owner, standard in standards.items():
            if difference := info.layout.difference(standard):
                return f"it and {owner} differ in {difference}"
        return None

    def add(self, worker: Worker) -> None:
        self._workers[worker.peer] = worker
        self._regroup()

    def remove(self, worker: Worker) -> None:
        del self._workers[worker.peer]
        self._regroup()

    def update(self, worker: Worker, status: Status) -> None:
        before, worker.status = worker.status, status
        worker.foreign = max(0, status.running + status.waiting - len(worker.jobs) - worker.fills)
        if (before.role, before.draining) != (status.role, status.draining):
            self._regroup()

    def _regroup(self) -> None:
        serving = [worker for worker in self if not worker.status.draining]
        self.generators = [worker for worker in serving if worker.status.role != "prefill"] or serving
        self.scorers = [worker for worker in serving if worker.status.role != "decode"] or serving
        self.sources = [worker for worker in serving if worker.status.role == "prefill"]
        self.max_model_len = min([self._own_max_model_len, *(worker.info.max_model_len for worker in serving)])

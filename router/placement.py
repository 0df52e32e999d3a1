"""Chooses the worker that runs a request, and the worker that it may ask for the prompt's KV."""

from itertools import count
from typing import NamedTuple

from ..configs.router import RouterConfig
from ..engine.protocol.keys import BLOCK_SIZE, chain
from ..engine.protocol.request import Request
from .registry import Registry, Worker

# A worker that alone holds a whole prompt is preferred until it has this many requests more than the least loaded
# one, plus this share of that one's load.
AFFINITY_REQUESTS = 10
AFFINITY_SHARE = 0.25


class Place(NamedTuple):
    worker: Worker
    source: Worker | None


class Placement:
    def __init__(self, registry: Registry, settings: RouterConfig) -> None:
        self._registry = registry
        self._settings = settings
        self._turns = count(1)
        self._last_hashed: tuple[object, list[bytes]] = (None, [])

    def choose(self, request: Request) -> Place | None:
        registry, scores_only = self._registry, request.max_tokens <= 1
        candidates = registry.scorers if scores_only else registry.generators
        # A request that is being moved may be older than the worker that lowered the limit.
        if (length := len(request.prompt) + request.max_tokens) > registry.max_model_len:
            candidates = [worker for worker in candidates if worker.info.max_model_len >= length] or candidates
        if not candidates:
            return None
        worker = self._pick(candidates, request)
        whole = scores_only or request.prompt_logprobs is not None or worker.status.role == "prefill"
        if whole or len(request.prompt) <= BLOCK_SIZE or not registry.sources:
            return Place(worker, None)
        return Place(worker, self._pick(registry.sources, request))

    def _pick(self, candidates: list[Worker], request: Request) -> Worker:
        """Ties go to the worker that has waited longest for its turn."""
        match self._settings.policy:
            case "round_robin":
                worker = min(candidates, key=lambda worker: worker.turn)
            case "least_loaded":
                worker = min(candidates, key=lambda worker: (worker.load, worker.turn))
            case "cache_aware":
                keys = self._keys(request)
                worker = _by_affinity(candidates, keys)
                share = self._settings.affinity_blocks // len(self._registry)
                worker.prefixes.remember(keys, min(worker.info.blocks_total, share))
        worker.turn = next(self._turns)
        return worker

    def _keys(self, request: Request) -> list[bytes]:
        """Hashes a prompt once for both picks, and for all of a client's `n` choices."""
        content = request.cache_scope, request.prompt, request.images
        if content != self._last_hashed[0]:
            self._last_hashed = content, list(chain(*content))
        return self._last_hashed[1]


def _by_affinity(candidates: list[Worker], keys: list[bytes]) -> Worker:
    loads = [worker.load for worker in candidates]
    matches = [worker.prefixes.match(keys) for worker in candidates]
    # Blocks that every candidate holds, such as a common system prompt, favour none of them.
    contested = max(1, len(keys) - min(matches))
    block_worth = (AFFINITY_REQUESTS + AFFINITY_SHARE * min(loads)) / contested
    ranks = [
        (load - block_worth * matched, worker.turn)
        for worker, load, matched in zip(candidates, loads, matches, strict=True)
    ]
    return candidates[ranks.index(min(ranks))]

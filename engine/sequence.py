"""Tokens, and how many of them have KV."""

from array import array

from .protocol.keys import BLOCK_SIZE, chain
from .protocol.messages import Source


class Sequence:
    """On its own, a sequence yields only KV: this is what a prefill worker runs. See `Generation` for the rest."""

    def __init__(self, tokens: list[int], scope: bytes, priority: int = 0, source: Source | None = None) -> None:
        self.tokens = tokens
        self.priority = priority
        self.source = source  # while there is one, missing KV comes from that worker and is not computed here
        self.arrival = 0  # set by the scheduler
        self.admitted_at: float | None = None  # when it first left the queue
        self.transfer_seconds = 0.0
        self.streaming = False  # whether it has sampled a token since it last left the queue
        self.computed = 0
        self.work = 0  # tokens that any worker has computed for it
        self.blocks = array("i")
        self.keys: list[bytes] = []
        self.scope = scope

    @property
    def logits_from(self) -> int:
        """The first position whose logits are still needed."""
        return len(self.tokens)

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache or a peer. Logits are not cached, so the rest must run here."""
        return self.logits_from // BLOCK_SIZE * BLOCK_SIZE

    def key(self, index: int) -> bytes:
        if index >= len(self.keys):
            parent = self.keys[-1] if self.keys else self.scope
            self.keys += chain(parent, self.tokens[len(self.keys) * BLOCK_SIZE :])
        return self.keys[index]

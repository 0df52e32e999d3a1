"""Tokens, and how many of them have KV."""

from .cache.tables import Table
from .protocol.images import Image
from .protocol.keys import BLOCK_SIZE, chain
from .protocol.messages import Source


class Sequence:
    """On its own, a sequence yields only KV: this is what a prefill worker runs. See `Generation` for the rest."""

    def __init__(self, tokens: list[int], scope: bytes, priority: int = 0, source: Source | None = None) -> None:
        self.tokens, self.scope, self.priority = tokens, scope, priority
        self.source = source  # while there is one, missing KV comes from that worker and is not computed here
        self.images: list[Image] = []
        self.fault: str | None = None  # why it cannot be computed
        self.paced = False  # whether its prompt may use only the time that streams can spare
        self.work = 0  # tokens that any worker has computed for it
        self.transfer_seconds = 0.0

        # The scheduler's.
        self.arrival = 0
        self.admitted_at: float | None = None  # when it first left the queue
        self.streaming = False  # whether it has sampled a token since it last left the queue

        # The cache's.
        self.computed = 0
        self.keys: list[bytes] = []
        self.tables: list[Table] = []  # one for each cache group
        self.received: list[int] = []  # blocks held for a transfer that is under way
        self.landmarks: set[int] = set()  # positions at which a snapshot of recurrent state is worth keeping
        self.claimed = False  # whether it is the producer of what it lacks
        self.awaited: bytes | None = None  # if not, the last block that another is producing for it

    @property
    def logits_from(self) -> int:
        """The first position whose logits are still needed."""
        return len(self.tokens)

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache or a peer. Logits are not cached, so the rest must run here."""
        return self.logits_from // BLOCK_SIZE * BLOCK_SIZE

    @property
    def blocks_held(self) -> int:
        return len(self.received) + sum(len(table.held) for table in self.tables)

    def key(self, index: int) -> bytes:
        if index >= len(self.keys):
            parent = self.keys[-1] if self.keys else self.scope
            self.keys += chain(parent, self.tokens[len(self.keys) * BLOCK_SIZE :], self.images, len(self.keys))
        return self.keys[index]

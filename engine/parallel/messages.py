"""What a leader and its followers say over their socket pairs, in msgpack. A follower obeys orders in turn."""

from msgspec import Struct


class Load(Struct, frozen=True):
    """The first order. It is answered by `Ready` or `Failed`."""

    rank: int
    model: str  # a ModelConfig, as JSON
    folder: str
    settings: str  # an EngineConfig, as JSON
    meeting: str  # for `Group.connect`


class Ready(Struct, frozen=True, tag=True):
    blocks: int  # that it has room for
    kv_heads: int
    arithmetic: str


class Failed(Struct, frozen=True, tag=True):
    reason: str


class Prepare(Struct, frozen=True):
    """The second order."""

    blocks: int
    table_entries: int
    rows: int
    outputs: int


class Run(Struct, frozen=True, tag=True):
    spans: list[tuple[int, int, bytes, int, int]]  # `Span`s, with a count in place of the tokens


class Gather(Struct, frozen=True, tag=True):
    """Answered by the pages of the follower's heads."""

    layers: tuple[int, int]  # start and stop
    blocks: list[int]


class Scatter(Gather, frozen=True, tag=True):
    """Followed by the pages of the follower's heads."""


Order = Run | Gather | Scatter

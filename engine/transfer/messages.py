"""Messages between the worker that wants KV and the one that computes it.

They name a cache group's slots in a sequence, never a place in a pool, so late data has nowhere to land.
"""

from typing import Annotated

from msgspec import Meta, Struct

from ..protocol.images import Image
from ..protocol.messages import Layout
from ..protocol.request import Count, Priority, TokenId

TransferId = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Fetch(Struct, frozen=True, tag=True):
    transfer: TransferId
    epoch: str  # the id of the worker that is being asked
    layout: Layout
    tokens: list[TokenId]  # whole blocks
    firsts: list[Count]  # for each cache group, the first that is wanted of the slots it needs after `tokens`
    scope: bytes
    priority: Priority
    neighbourhood: str | None = None  # the asker's, if it can take pages by handle
    images: list[Image] = []


class Credit(Struct, frozen=True, tag=True):
    """Confirms blocks, and renews the lease on the rest."""

    transfer: TransferId
    received: Count  # blocks, over all groups


class Cancel(Struct, frozen=True, tag=True):
    transfer: TransferId


class Blocks(Struct, frozen=True, tag=True):
    """Followed by a frame with some layers of `count` slots. All their layers come, in order, before other slots."""

    transfer: TransferId
    epoch: str
    group: Count
    first: Count
    count: Count
    first_layer: Count
    layers: Count
    work: Count  # tokens computed for this transfer so far
    by_handle: bool = False


class Embeddings(Struct, frozen=True, tag=True):
    """Followed by a frame with `Encoder.last_tile`. It comes before the last blocks, if at all."""

    transfer: TransferId


class Alive(Struct, frozen=True, tag=True):
    """Shows that a fetch has not been forgotten, however long it is in the queue."""

    transfer: TransferId


class Failure(Struct, frozen=True, tag=True):
    transfer: TransferId
    reason: str


ToSender = Fetch | Credit | Cancel
ToReceiver = Blocks | Embeddings | Alive | Failure

"""Messages between the worker that wants KV and the one that computes it.

They count blocks from the start of the sequence and never name a place in a pool, so late data has nowhere to land.
"""

from typing import Annotated

from msgspec import Meta, Struct

from ..protocol.messages import Layout
from ..protocol.request import Count, Priority, TokenId

WINDOW_BYTES = 128 << 20  # most data of one transfer that is sent but not yet confirmed
MESSAGE_BYTES = 4 << 20  # a message holds as many whole blocks as fit this, and at least one
TransferId = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Fetch(Struct, frozen=True, tag=True):
    transfer: TransferId
    epoch: str  # the id of the worker that is being asked
    layout: Layout
    tokens: list[TokenId]  # whole blocks
    first: Count  # the first block that is wanted
    scope: bytes
    priority: Priority


class Credit(Struct, frozen=True, tag=True):
    """Confirms blocks, and renews the lease on the rest."""

    transfer: TransferId
    received: Count


class Cancel(Struct, frozen=True, tag=True):
    transfer: TransferId


class Blocks(Struct, frozen=True, tag=True):
    """Followed by a frame with the pages of `count` blocks. With a count of 0, it only shows that work goes on."""

    transfer: TransferId
    epoch: str
    first: Count
    count: Count
    work: Count  # tokens computed for this transfer so far


class Failure(Struct, frozen=True, tag=True):
    transfer: TransferId
    reason: str


ToSender = Fetch | Credit | Cancel
ToReceiver = Blocks | Failure

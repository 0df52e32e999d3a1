"""Pages passed by handle: the sender gathers into a ring in its GPU's memory, which its neighbours map once and read.

The ring starts with a ledger of int64 words. Readers note there which parcels they have taken. The sender notes the
oldest parcel that is still intact, since it must take back the room of those that nobody came for.
"""

import time
from collections import deque
from typing import Annotated, NamedTuple

import msgspec
import torch
from torch import Tensor

from .driver import Driver, Shared

MOST_PARCELS = 4094
LEDGER_BYTES = 8 * (MOST_PARCELS + 2)
OLDEST = MOST_PARCELS  # the word after those for taken parcels
LEASE_SECONDS = 2.0
IDLE_SECONDS = 60.0  # a mapping keeps even a dead neighbour's ring allocated
Natural = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Ticket(msgspec.Struct, array_like=True):
    ring: Shared
    serial: Natural
    start: Natural
    size: Natural


class Parcel(NamedTuple):
    serial: int
    start: int
    end: int
    expires: float


def _ledger(ring: Tensor) -> Tensor:
    return ring[:LEDGER_BYTES].view(torch.int64)


class Outbox:
    def __init__(self, driver: Driver, size: int) -> None:
        """Raises RuntimeError where device memory cannot be shared."""
        self._driver = driver
        self._ring = torch.zeros(LEDGER_BYTES + size, dtype=torch.uint8, device=driver.device)
        self._shared = driver.share(self._ring)
        self._parcels: deque[Parcel] = deque()
        self._serial = 1
        driver.mark().synchronize()

    def reserve(self, size: int) -> tuple[Tensor, Tensor] | None:
        """Room for the current stream to fill, and the bytes of its ticket. None if the ring is too full."""
        if self._find_room(size) is None:
            self._reclaim()
        if (start := self._find_room(size)) is None:
            return None
        ticket = msgspec.msgpack.encode(Ticket(self._shared, self._serial, start, size))
        self._parcels.append(Parcel(self._serial, start, start + size, time.monotonic() + LEASE_SECONDS))
        self._serial += 1
        return self._ring[start : start + size], torch.frombuffer(bytearray(ticket), dtype=torch.uint8)

    def _find_room(self, size: int) -> int | None:
        gaps = [(LEDGER_BYTES, len(self._ring))]
        if self._parcels:
            tail, head = self._parcels[0].start, self._parcels[-1].end
            gaps = [(head, len(self._ring)), (LEDGER_BYTES, tail)] if tail < head else [(head, tail)]
        fitting = (start for start, end in gaps if size <= end - start)
        return next(fitting, None) if len(self._parcels) < MOST_PARCELS else None

    def _reclaim(self) -> None:
        with self._driver.on("incoming"):  # which never waits for a forward pass
            taken = self._driver.fetch(_ledger(self._ring))
            self._driver.mark().synchronize()
        parcels, now, serials = self._parcels, time.monotonic(), taken.numpy()
        while parcels and (serials[parcels[0].serial % MOST_PARCELS] == parcels[0].serial or parcels[0].expires < now):
            parcels.popleft()
        oldest = parcels[0].serial if parcels else self._serial
        self._driver.send(_ledger(self._ring)[OLDEST], torch.tensor(oldest))


class Inbox:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._rings: dict[Shared, tuple[Tensor, float]] = {}

    def take(self, data: Tensor) -> Tensor:
        """A copy of the parcel that a ticket names, made on the current stream and waited for. Raises ValueError."""
        try:
            ticket = msgspec.msgpack.decode(data.numpy().data, type=Ticket)
            ring = self._rings[ticket.ring][0] if ticket.ring in self._rings else self._driver.open(ticket.ring)
        except (msgspec.DecodeError, RuntimeError, OverflowError) as error:
            raise ValueError(f"a handle to its pages did not open: {str(error).splitlines()[0]}") from None
        self._rings[ticket.ring] = ring, time.monotonic()
        if not LEDGER_BYTES <= ticket.start <= len(ring) - ticket.size:
            raise ValueError("a handle to its pages is out of range")

        parcel = ring[ticket.start : ticket.start + ticket.size].clone()
        # Read after the copy, so a parcel that is intact now was intact throughout.
        oldest = self._driver.fetch(_ledger(ring)[OLDEST])
        self._driver.send(_ledger(ring)[ticket.serial % MOST_PARCELS], torch.tensor(ticket.serial))
        self._driver.mark().synchronize()
        if ticket.serial < oldest.item():
            raise ValueError("its pages were overwritten before they were read")
        return parcel

    def close_idle(self) -> None:
        now = time.monotonic()
        self._rings = {shared: kept for shared, kept in self._rings.items() if now - kept[1] < IDLE_SECONDS}

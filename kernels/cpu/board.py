"""Lends cores between the workers on a host: those that are busy split them evenly.

The board is a small shared file with a word for each worker: when it was last seen busy, or 0. A worker that dies
or freezes stops renewing its word, and so stops counting.
"""

import fcntl
import hashlib
import math
import os
import time
import weakref
from pathlib import Path

import numpy as np

from .language import Pointer, inline
from .system import atomic_read, atomic_write

SEATS = 64  # further workers use every core, as if they were alone
LEASE_NS = 100_000_000


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this process may run on, or fewer if a control group's quota would throttle that many."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    sources = [[cgroup / group / "cpu.max"] for group in (own, *own.parents)]
    sources.append([cgroup / "cpu" / "cpu.cfs_quota_us", cgroup / "cpu" / "cpu.cfs_period_us"])
    cores = len(allowed_cores())
    for files in sources:
        if all(file.exists() for file in files):
            quota, period = (word for file in files for word in file.read_text().split())
            if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


class Board:
    """A worker's seat. Without a folder, the board is private."""

    def __init__(self, folder: Path | None) -> None:
        self.seat, self.stamps = 0, np.zeros(SEATS, np.int64)
        if folder is None:
            return
        # Workers that are confined to different cores have nothing to lend each other.
        name = "cores-" + hashlib.sha256(str(allowed_cores()).encode()).hexdigest()[:12]
        for seat in range(SEATS):
            lock = os.open(folder / f"{name}.{seat}", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                continue
            weakref.finalize(self, os.close, lock)
            with open(folder / name, "a+b") as file:
                file.truncate(self.stamps.nbytes)
                self.seat, self.stamps = seat, np.memmap(file, np.int64, "r+").view(np.ndarray)
            return

    @property
    def quiet(self) -> bool:
        return not (abs(time.monotonic_ns() - self.stamps) < LEASE_NS).any()

    def rest(self) -> None:
        self.stamps[self.seat] = 0


@inline
def claim_share(stamps: Pointer, seat: int, cores: int, now: int) -> int:
    """Marks the seat busy, and returns how many threads it may use."""
    atomic_write(stamps + seat, now)
    busy = before = 0
    for other in range(SEATS):
        if abs(now - atomic_read(stamps + other)) < LEASE_NS:
            busy += 1
            before += other < seat
    busy = max(busy, 1)
    return max(1, cores // busy + (before < cores % busy))

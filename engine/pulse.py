"""Heartbeats that stop when the step loop does, but not for a long step."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..configs.folders import runtime_folder
from .protocol.messages import HEARTBEAT_SECONDS

LONGEST_STEP_SECONDS = 300


class Pulse:
    """The step loop beats. While it is `computing`, it leaves its sockets alone, and a side thread beats for it."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat = beat
        self._file = runtime_folder() / "heartbeat"  # a container's probes read its age
        self._beaten_at = self._step_began = 0.0
        self._sockets = threading.Lock()
        self._sockets.acquire()
        threading.Thread(target=self._stand_in, name="pulse", daemon=True).start()

    def beat_if_due(self) -> float:
        """Returns the seconds until the next is due."""
        now = time.monotonic()
        if now - self._beaten_at >= HEARTBEAT_SECONDS:
            self._beaten_at = now
            self._beat()
            with suppress(OSError):
                self._file.touch()
        return self._beaten_at + HEARTBEAT_SECONDS - now

    @contextmanager
    def computing(self) -> Iterator[None]:
        self._step_began = time.monotonic()
        self._sockets.release()
        try:
            yield
        finally:
            self._sockets.acquire()

    def _stand_in(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            if HEARTBEAT_SECONDS < time.monotonic() - self._step_began < LONGEST_STEP_SECONDS and self._sockets.acquire(
                blocking=False
            ):
                try:
                    self.beat_if_due()
                finally:
                    self._sockets.release()

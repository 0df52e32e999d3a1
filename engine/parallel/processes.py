"""A leader's side of its followers' lives: it starts them, and ends as soon as one of them does."""

import logging
import math
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

from ..protocol.messages import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)
COMMAND = [sys.executable, "-P", "-m", f"{__package__}"]


class Followers(ExitStack):
    """Each has a link for orders, and as its standard input a tether on which it shows life."""

    def __init__(self) -> None:
        super().__init__()
        self.links: list[Connection] = []
        self.patience = math.inf  # seconds of silence that count as death; a rank that compiles may be silent for long
        self._processes: list[tuple[subprocess.Popen[bytes], socket.socket]] = []
        self._ending = threading.Lock()
        self.callback(self._dismiss)

    def start(self) -> Connection:
        (link, their_link), (tether, their_tether) = socket.socketpair(), socket.socketpair()
        with their_link, their_tether:
            passed = their_link.fileno()
            process = subprocess.Popen([*COMMAND, str(passed)], stdin=their_tether.fileno(), pass_fds=[passed])
        self._processes.append((process, tether))
        self.links.append(Connection(link.detach()))  # for its framing of bytes; its `send` would pickle
        return self.links[-1]

    def watch(self) -> None:
        """From now on a lost follower ends this process, which may be stuck in a collective that nothing can break."""
        for rank, (_, tether) in enumerate(self._processes, 1):
            threading.Thread(target=self._watch, args=(rank, tether), name=f"rank-{rank}", daemon=True).start()

    def _watch(self, rank: int, tether: socket.socket) -> None:
        silence = 0.0  # counted, not timed, so that a pause of the whole worker is no death
        with suppress(OSError):
            tether.settimeout(HEARTBEAT_SECONDS)
            while silence < self.patience:
                try:
                    if not tether.recv(4096):
                        break
                    silence = 0
                except TimeoutError:
                    silence += HEARTBEAT_SECONDS
        if self._ending.acquire(blocking=False):
            log.error("Rank %d %s, so this worker ends", rank, "died" if silence < self.patience else "is silent")
            for process, _ in self._processes:
                process.kill()
            os._exit(1)

    def _dismiss(self) -> None:
        self._ending.acquire()
        for process, tether in self._processes:
            with process, tether:
                process.kill()
        for link in self.links:
            link.close()

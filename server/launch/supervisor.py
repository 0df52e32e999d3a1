"""Starts the workers of `splitserve up`, and starts them again when they die."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from ...configs.errors import StartupError
from ...configs.launch import LaunchConfig, LogConfig
from ...configs.settings import EngineConfig, LinkConfig, ModelConfig
from ...configs.sources import Sources, environment_for
from .devices import share_out, visible_gpus

if TYPE_CHECKING:  # workers start sooner for every import that waits
    from ...engine.protocol.messages import WorkerInfo

log = logging.getLogger(__name__)
FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 30.0
STABLE_SECONDS = 60.0  # a worker that served this long starts again without the delay that it had earned
HUNG_SECONDS = 60.0  # a worker that the router has missed for this long is killed
EXIT_SECONDS = 5.0


class Child:
    """One worker's slot, which outlives the processes that fill it."""

    def __init__(self, role: str, router_address: str, environment: dict[str, str]) -> None:
        self.role = role
        self.was_ready = False
        self.failed_starts = 0  # since it last joined the router
        self._command = [sys.executable, "-P", "-m", "splitserve.server", "worker", "--supervised"]
        self._command += ["--role", role, "--router", router_address]
        self._environment = environment
        self._backoff = FIRST_BACKOFF
        self._start()

    def tend(self, joined: Collection[int], now: float) -> None:
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._start()
        elif self.process.poll() is not None:
            self._bury(now)
        elif self.process.pid in joined:
            self.was_ready, self.failed_starts, self._seen_at = True, 0, now
            self._joined_at = self._joined_at or now
        elif self._seen_at is not None and now - self._seen_at > HUNG_SECONDS:
            log.warning("the %s worker has been silent for %d s; killing it", self.role, HUNG_SECONDS)
            self.process.kill()

    def _start(self) -> None:
        self._tether, theirs = socket.socketpair()
        self._tether.setblocking(False)
        with theirs:  # in a session of its own, the worker does not see the terminal's Ctrl-C
            self.process = subprocess.Popen(
                self._command, stdin=theirs.fileno(), env=self._environment, start_new_session=True
            )
        self._restart_at: float | None = None
        self._joined_at: float | None = None
        self._seen_at: float | None = None

    def _bury(self, now: float) -> None:
        complaint = ""
        with self._tether, suppress(OSError):
            complaint = self._tether.recv(1 << 16).decode(errors="replace")
        code = self.process.returncode
        ending = f"the {self.role} worker " + (f"exited with status {code}" if code >= 0 else f"died of signal {-code}")
        if not self.was_ready:
            hint = "; the host may be out of memory" if code == -signal.SIGKILL else ""
            raise StartupError(complaint or f"{ending} before it was ready{hint}")
        if self._joined_at is None:
            self.failed_starts += 1
        elif now - self._joined_at > STABLE_SECONDS:
            self._backoff = FIRST_BACKOFF
        log.warning("%s%s; restarting it in %g s", ending, complaint and f" ({complaint})", self._backoff)
        self._restart_at = now + self._backoff
        self._backoff = min(2 * self._backoff, LONGEST_BACKOFF)


class Supervisor:
    def __init__(self, sources: Sources, router_address: str) -> None:
        roles, engine = sources.build(LaunchConfig).roles, sources.build(EngineConfig)
        common = [sources.build(section) for section in (ModelConfig, LinkConfig, LogConfig)]
        shares = share_out(engine, len(roles), [] if engine.device == "cpu" else visible_gpus())
        self._children: list[Child] = []
        for role, share in zip(roles, shares, strict=True):
            environment = environment_for([*common, share.engine], os.environ)
            if share.gpu is not None:
                environment["CUDA_VISIBLE_DEVICES"] = share.gpu
            self._children.append(Child(role, router_address, environment))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The router has already finished or failed its requests, so the workers have little to drain."""
        processes = [child.process for child in self._children]
        deadline = time.monotonic() + EXIT_SECONDS
        try:
            for process in processes:
                process.terminate()
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        finally:
            for process in processes:
                process.kill()
                process.wait()

    @property
    def all_were_ready(self) -> bool:
        return all(child.was_ready for child in self._children)

    @property
    def failed_starts(self) -> int:
        return max(child.failed_starts for child in self._children)

    def tend(self, workers: Iterable["WorkerInfo"]) -> None:
        """`workers` are those that the router hears from. Raises if one of ours ends before it was ever ready."""
        joined, now = {worker.pid for worker in workers}, time.monotonic()
        for child in self._children:
            child.tend(joined, now)

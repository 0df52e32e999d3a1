"""The restart policy, on a stand-in process and a clock of the test's own."""

import sys

import pytest

from splitserve.configs.errors import StartupError
from splitserve.server.launch.supervisor import HUNG_SECONDS, STABLE_SECONDS, Child


@pytest.fixture
def child(tmp_path, monkeypatch):
    program = tmp_path / "worker"
    program.write_text("#!/bin/sh\nread line\n")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(program))
    child = Child("decode", "unused", {})
    yield child
    child.process.kill()
    child.process.wait()


def restart_delay(child, now):
    dead = child.process
    dead.kill()
    dead.wait()
    for halves in range(200):
        child.tend([], now + halves / 2)
        if child.process is not dead:
            return halves / 2


def test_the_delay_doubles_until_a_worker_has_been_stable(child):
    child.tend([child.process.pid], 1)
    assert [restart_delay(child, 2) for _ in range(8)] == [0.5, 1, 2, 4, 8, 16, 30, 30]
    child.tend([child.process.pid], 100)
    assert restart_delay(child, 101 + STABLE_SECONDS) == 0.5


def test_only_a_worker_that_has_joined_is_killed_for_silence(child):
    child.tend([], 1000)  # still loading
    child.tend([child.process.pid], 1001)
    child.tend([], 1000 + HUNG_SECONDS)
    assert child.process.poll() is None
    child.tend([], 1002 + HUNG_SECONDS)
    assert child.process.wait(5) == -9


def test_a_worker_that_was_never_ready_is_not_restarted(child):
    with pytest.raises(StartupError, match="before it was ready"):
        restart_delay(child, 1)

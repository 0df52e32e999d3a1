"""How workers count and share cores."""

import gc
import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from splitserve.configs.folders import cache_folder
from splitserve.kernels.cpu import board
from splitserve.kernels.cpu.backend import CpuBackend


@pytest.fixture
def five_cores(monkeypatch):
    monkeypatch.setattr(board, "allowed_cores", lambda: list(range(5)))
    monkeypatch.setattr("splitserve.kernels.cpu.backend.usable_cores", lambda: 5)


def worker(folder, threads=None):
    return CpuBackend(torch.float32, threads, cache_folder(), folder)


def share_of(ops, *busy):
    """A claim expires if this test is descheduled for long, so an attempt that took that long is repeated."""
    while True:
        start = time.monotonic_ns()
        for each in (*busy, ops):
            each.norm(torch.ones(1, 16), torch.ones(16), 0.0)
        if time.monotonic_ns() - start < board.LEASE_NS:
            return ops.crew.threads_in_use


def test_busy_workers_split_the_cores_and_resting_ones_lend_theirs(five_cores, tmp_path):
    first, second, third = (worker(tmp_path) for _ in range(3))
    assert share_of(second) == 5
    assert [share_of(first, second), share_of(second, first)] == [3, 2]
    assert [share_of(ops, first, second, third) for ops in (first, second, third)] == [2, 2, 1]
    first.rest()
    second.rest()
    assert share_of(third) == 5


def test_a_host_is_quiet_once_every_worker_rests(five_cores, tmp_path, monkeypatch):
    idle, busy = worker(tmp_path), worker(tmp_path)
    share_of(busy)
    monkeypatch.setattr(board, "LEASE_NS", 60 * 10**9)
    assert not idle.quiet
    busy.rest()
    assert idle.quiet


def test_a_silent_workers_claim_expires(five_cores, tmp_path):
    frozen, running = worker(tmp_path), worker(tmp_path)
    assert share_of(running, frozen) == 2
    time.sleep(1.1 * board.LEASE_NS / 1e9)
    assert share_of(running) == 5


def test_a_fixed_thread_count_ignores_the_board(five_cores, tmp_path):
    fixed, flexible = worker(tmp_path, 3), worker(tmp_path)
    assert [share_of(fixed, flexible), share_of(flexible, fixed)] == [3, 5]


def test_results_hold_while_cores_come_and_go(five_cores, tmp_path):
    ops, neighbour, stop = worker(tmp_path), worker(tmp_path), threading.Event()
    hidden, weight = torch.randn(4000, 256), torch.randn(256)
    expected, shares = ops.norm(hidden, weight, 0.1), set()

    def come_and_go():
        while not stop.wait(0.001):
            share_of(neighbour)
            time.sleep(0.001)
            neighbour.rest()

    thread = threading.Thread(target=come_and_go)
    thread.start()
    try:
        runs = 0
        while runs < 100 or shares != {3, 5}:
            assert ops.norm(hidden, weight, 0.1).numpy().tobytes() == expected.numpy().tobytes()
            shares.add(ops.crew.threads_in_use)
            runs += 1
    finally:
        stop.set()
        thread.join()


def test_a_killed_workers_seat_is_free_again(tmp_path):
    script = "import sys, pathlib; from splitserve.kernels.cpu.board import Board"
    script += "; board = Board(pathlib.Path(sys.argv[1])); print(board.seat, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as peer:
        assert peer.stdout.readline() == b"0\n"
        assert board.Board(tmp_path).seat == 1
        peer.kill()
    assert board.Board(tmp_path).seat == 0


def test_helpers_end_with_their_back_end():
    before = set(threading.enumerate())
    ops = worker(None, 4)
    helpers = set(threading.enumerate()) - before
    ops.norm(torch.ones(200, 16), torch.ones(16), 0.0)
    del ops
    gc.collect()
    assert [helper.is_alive() for helper in helpers] == [False] * 3


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 5),
        ({"cpu.max": "max 100000"}, 5),
        ({"cpu.max": "900000 100000"}, 5),
        ({"cpu.max": "150000 100000"}, 2),
        ({"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 5),
    ],
)
def test_control_group_quotas_limit_the_cores(five_cores, tmp_path, files, cores):
    for name, text in (files | {"membership": "0::/a/b"}).items():
        os.makedirs((tmp_path / name).parent, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert board.usable_cores(tmp_path, tmp_path / "membership") == cores

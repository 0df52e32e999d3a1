"""The threads that run steps: the caller leads, and helpers join in.

The leader deals each step's tasks into a range for every thread. A thread takes from the front of its own range,
then from the back of the others'. A step ends when its tasks are done, not when every thread has shown up, so a
helper that is asleep or descheduled delays nobody unless it holds a task.
"""

import ctypes
import threading
import weakref
from typing import NamedTuple

import torch

from .board import Board, claim_share
from .compiler import Compiler, pack_fields
from .language import Floats, Pointer, Words, address_of, inline, pointer_like
from .memory import huge_empty
from .system import (
    acquire,
    atomic_add,
    atomic_read,
    atomic_replace,
    atomic_write,
    call_kernel,
    nanoseconds,
    pause,
    pointer_at,
    release,
    yield_core,
)
from .task import SCRATCH_FLOATS, Step, Task

YIELD_AFTER_NS = 5_000  # of waiting, before a thread offers its core to other processes
SLEEP_AFTER_NS = 200_000
RECHECK_AFTER_NS = 50_000  # between looks at the board

# Shared words. Those that change at different times lie `SPACING` apart, on separate cache lines.
SPACING = 16
PROGRAM, STEP, NEXT_STREAMING_STEP = 0, 1, 2  # the address of the steps, and two indexes into them
DEALT = 3  # among how many threads
DONE = SPACING
ALLOWED, CLOSED = 2 * SPACING, 2 * SPACING + 1  # how many threads may work now; whether helpers should exit
CHECKED = 3 * SPACING
SHARED_WORDS = 4 * SPACING
# Each thread's words. A range is its first task plus, in the high half, the task that it stops before.
RANGE, ASLEEP, LOCK = 0, 1, 2
LOW_HALF = 0xFFFFFFFF


class Team(NamedTuple):
    shared: Words
    members: Words  # [threads, SPACING]
    scratch: Floats  # [threads, SCRATCH_FLOATS]
    stamps: Words
    seat: int
    threads: int


class Crew:
    def __init__(self, threads: int, board: Board, compiler: Compiler) -> None:
        self.board = board
        lead_at, help_at = (compiler.compile(role, Team, Step, int).address for role in (lead, assist))
        # ctypes releases the GIL for the length of a call.
        entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        self._lead = entry(lead_at)
        self._shared = torch.zeros(SHARED_WORDS, dtype=torch.int64)
        members = torch.zeros(threads, SPACING, dtype=torch.int64)
        members[1:, LOCK] = torch.tensor([_new_held_lock() for _ in range(1, threads)], dtype=torch.int64)
        scratch = huge_empty((threads, SCRATCH_FLOATS), torch.float32)
        team = Team(self._shared, members, scratch, torch.from_numpy(board.stamps), board.seat, threads)
        packed = pack_fields(team)
        self._team = packed.buffer_info()[0]
        helpers = [
            threading.Thread(target=entry(help_at), args=(self._team, None, i), name=f"kernels-{i}", daemon=True)
            for i in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _dismiss, team, helpers, packed)

    @property
    def threads_in_use(self) -> int:
        """As of the last step."""
        return int(self._shared[ALLOWED])

    def run(self, steps: int, count: int) -> None:
        """Runs `count` packed steps at the address `steps`, one after another."""
        self._lead(self._team, steps, count)


def _new_held_lock() -> int:
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
    return lock


def _dismiss(team: Team, helpers: list[threading.Thread], _memory_in_use: object) -> None:
    team.shared[CLOSED] = 1
    for helper, lock in zip(helpers, team.members[1:, LOCK].tolist(), strict=True):
        ctypes.pythonapi.PyThread_release_lock(ctypes.c_void_p(lock))
        helper.join()


def lead(arguments: Pointer, steps: Pointer, count: int) -> None:
    team = arguments[0]
    team.shared[CHECKED] = streaming = 0
    for index in range(count):
        while streaming < count and (streaming <= index or not steps[streaming].stream):
            streaming += 1
        tasks = _blocks(steps[index]) * steps[index].columns
        _check_board(team)
        threads = max(1, min(team.shared[ALLOWED], tasks))
        team.shared[STEP], team.shared[DEALT], team.shared[DONE] = index, threads, 0
        team.shared[NEXT_STREAMING_STEP] = streaming if streaming < count else index
        team.shared[PROGRAM] = address_of(steps)
        for thread in range(threads):
            member = team.members + thread * SPACING
            atomic_write(member + RANGE, tasks * thread // threads | tasks * (thread + 1) // threads << 32)
            if atomic_read(member + ASLEEP) and atomic_replace(member + ASLEEP, 1, 0):
                release(member[LOCK])
        _work(team, steps, 0)
        since = nanoseconds()
        while atomic_read(team.shared + DONE) < tasks:
            _wait(since)


def assist(arguments: Pointer, no_steps: Pointer, thread: int) -> None:
    team = arguments[0]
    member, since = team.members + thread * SPACING, 0
    while not atomic_read(team.shared + CLOSED):
        tasks, allowed = atomic_read(member + RANGE), thread < atomic_read(team.shared + ALLOWED)
        if allowed and tasks & LOW_HALF < tasks >> 32:
            _work(team, no_steps, thread)
            since = nanoseconds()
        elif not allowed or _wait(since) > SLEEP_AFTER_NS:
            # A step that is dealt just now misses this helper. The next one wakes it.
            atomic_write(member + ASLEEP, 1)
            acquire(member[LOCK])
            since = nanoseconds()


@inline
def _wait(since: int) -> int:
    waited = nanoseconds() - since
    if waited > YIELD_AFTER_NS:
        yield_core()
    else:
        pause()
    return waited


@inline
def _check_board(team: Team) -> None:
    now = nanoseconds()
    if now - team.shared[CHECKED] > RECHECK_AFTER_NS:
        team.shared[CHECKED] = now
        allowed = claim_share(team.stamps, team.seat, team.threads, now)
        if allowed != team.shared[ALLOWED]:
            atomic_write(team.shared + ALLOWED, allowed)


@inline
def _blocks(step: Step) -> int:
    return (step.rows + step.block_rows - 1) // step.block_rows


@inline
def _work(team: Team, model: Pointer, thread: int) -> None:
    """Takes tasks until none is left. The step cannot end, or change, while this thread has any unreported."""
    done = visited = 0
    while visited < atomic_read(team.shared + DEALT) and thread < atomic_read(team.shared + ALLOWED):
        owner = (thread + visited) % atomic_read(team.shared + DEALT)
        tasks = atomic_read(team.members + owner * SPACING + RANGE)
        first, stop = tasks & LOW_HALF, tasks >> 32
        if first >= stop:
            visited += 1
        elif atomic_replace(team.members + owner * SPACING + RANGE, tasks, tasks - (1 << 32) if visited else tasks + 1):
            task, direction = (stop - 1, -1) if visited else (first, 1)
            steps = pointer_like(pointer_at(team.shared[PROGRAM]), model)
            _perform(team, steps, thread, task, task + direction if stop - first > 1 else task)
            done += 1
            if thread == 0:
                _check_board(team)
    if done:
        atomic_add(team.shared + DONE, done)


@inline
def _perform(team: Team, steps: Pointer, thread: int, task: int, next_task: int) -> None:
    step, later = steps[team.shared[STEP]], steps[team.shared[NEXT_STREAMING_STEP]]
    blocks = _blocks(step)
    block, next_block, next_column = task % blocks, next_task % blocks, next_task // blocks
    stream = step.stream + next_column * step.column_bytes
    if next_task == task:
        stream = later.stream + later.columns * thread // team.shared[DEALT] * later.column_bytes
    first, stop = step.rows * block // blocks, step.rows * (block + 1) // blocks
    scratch = team.scratch + thread * SCRATCH_FLOATS
    next_first = step.rows * next_block // blocks
    work = Task(first, stop, step.rows, task // blocks, next_first, next_column, pointer_at(stream), scratch)
    call_kernel(step.kernel, step.arguments, work)

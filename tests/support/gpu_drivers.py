"""Stand-ins for CUDA that keep its rules: a graph repeats launches and not Python, and streams lag behind the host."""

import itertools
from collections import defaultdict, deque
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from splitserve.kernels.gpu.driver import Driver, Shared

interpret, call_from_kernel = InterpretedFunction.run, InterpretedFunction.__call__
patched_modules = set()


def call_quickly(function, *arguments, **named):
    """The interpreter patches Triton's language again at every call within a kernel, which takes most of its time."""
    if function.fn.__module__ in patched_modules:
        return function.rewrite()(*arguments, **named)
    patched_modules.add(function.fn.__module__)
    return call_from_kernel(function, *arguments, **named)


InterpretedFunction.__call__ = call_quickly


def launches_go_to(submit):
    def launch(*arguments, **named):
        submit(partial(interpret, *arguments, **named))

    return mock.patch.object(InterpretedFunction, "run", launch)


def even_products():
    """A tensor core sums every row of a tile alike, 16 inputs at a time. The interpreter's BLAS does not."""

    def dot(builder, left, right, sums, *precision):
        total = sums.data
        for start in range(0, len(right.data), 16):
            pieces = left.data[:, start : start + 16], right.data[start : start + 16]
            total = total + np.einsum("ik,kj", *(np.ascontiguousarray(piece, np.float32) for piece in pieces))
        return TensorHandle(total, sums.dtype.scalar)

    return mock.patch.object(InterpreterBuilder, "create_dot", dot)


class Neighbour(Driver):
    """Shares memory with the drivers that have the same `shelf`."""

    def __init__(self, shelf=None):
        self.shelf, self.host = shelf, None if shelf is None else "here"
        self.opened = 0

    def share(self, memory):
        shared = Shared(bytes([len(self.shelf)]) * 66, len(memory), 0)
        self.shelf[shared] = memory
        return shared

    def open(self, shared):
        if shared not in self.shelf:
            raise RuntimeError("CUDA error: invalid argument\nand some advice")
        self.opened += 1
        return self.shelf[shared]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait for a value"
        call = partial(operation, *arguments, **named or {})
        result = call()
        if not operation.is_view:
            self.steps.append(call if operation._schema.is_mutable else lambda: result.copy_(call()))
        return result


class Capturing(Neighbour):
    """Finds each product that it times faster than the last, so Triton's are chosen."""

    def __init__(self, shelf=None):
        super().__init__(shelf)
        self.replays, self._clock = 0, itertools.count(0, -1)

    def capture(self, work):
        tape = Tape()
        with launches_go_to(tape.steps.append), tape:
            work()

        def replay():
            self.replays += 1
            with _disable_current_modes():
                for step in tape.steps:
                    step()

        return replay

    def seconds(self, work):
        work()
        return next(self._clock)


class Point:
    def __init__(self, driver):
        self._driver, self._stream, self._reached = driver, driver.current, False
        driver.submit(partial(setattr, self, "_reached", True))

    def wait(self):
        self._driver.submit(self.synchronize)

    def query(self):
        return self._reached

    def synchronize(self):
        while not self._reached:
            self._stream.popleft()()


class Lagging(Neighbour):
    """A stream does nothing until something waits for it, and then no more than it must. Use `launches_go_to`."""

    def __init__(self, shelf=None):
        super().__init__(shelf)
        self.streams = defaultdict(deque)
        self.current = self.streams["main"]

    def submit(self, step):
        self.current.append(step)

    def mark(self):
        return Point(self)

    @contextmanager
    def on(self, side):
        former, self.current = self.current, self.streams[side]
        try:
            yield
        finally:
            self.current = former

    def send(self, target, source):
        self.submit(partial(target.copy_, source.clone()))

    def fetch(self, source):
        target = torch.zeros_like(source)
        self.submit(partial(target.copy_, source))
        return target

"""Atomics, the clock and locks, for compiled code that runs without the GIL."""

import time

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import target
from .language import I8, I32, I64, Address, Builder, Value, call, primitive


@primitive(types.int64)
def atomic_read(b: Builder, word: Address) -> Value:
    return b.load_atomic(word.value, "acquire", 8)


@primitive(types.void)
def atomic_write(b: Builder, word: Address, value: Value) -> None:
    b.store_atomic(value, word.value, "release", 8)


@primitive(types.void)
def atomic_add(b: Builder, word: Address, amount: Value) -> None:
    b.atomic_rmw("add", word.value, amount, "acq_rel")


@primitive(types.boolean)
def atomic_replace(b: Builder, word: Address, expected: Value, value: Value) -> Value:
    return b.extract_value(b.cmpxchg(word.value, expected, value, "acq_rel", "acquire"), 1)


@primitive(types.int64)
def nanoseconds(b: Builder) -> Value:
    """A clock that every process on the host shares."""
    parts = Address(b, cgutils.alloca_once(b, I64, size=2), types.int64)
    call(b, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), parts.value)
    return b.add(b.mul(parts.read(I64), I64(10**9)), (parts + 1).read(I64))


@primitive(types.void)
def pause(b: Builder) -> None:
    if target.X86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def yield_core(b: Builder) -> None:
    call(b, "sched_yield", I32)


# Python's own locks work without the GIL, on every system, and any thread may release one.
@primitive(types.void)
def acquire(b: Builder, lock: Value) -> None:
    call(b, "PyThread_acquire_lock", I32, b.inttoptr(lock, I8.as_pointer()), I32(1))


@primitive(types.void)
def release(b: Builder, lock: Value) -> None:
    call(b, "PyThread_release_lock", ir.VoidType(), b.inttoptr(lock, I8.as_pointer()))


@primitive(types.void)
def call_kernel(b: Builder, kernel: Value, arguments: Address, task: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arguments.value.type, task.type])
    b.call(b.inttoptr(kernel, kind.as_pointer()), [arguments.value, task])


@primitive(types.CPointer(types.float32))
def pointer_at(b: Builder, address: Value) -> Address:
    return Address(b, b.inttoptr(address, I8.as_pointer()), types.float32)

"""Kernels that start while the one before them still runs, which Hopper and later cards allow.

A step of a few rows is a chain of short kernels, and memory would idle at every link. A kernel launched with `early()`
must await the earlier ones in every program, before it reads or writes anything but weights.
"""

# Triton's annotations omit the arguments that its compiler adds, and do not promise a target.
# pyright: reportCallIssue=false, reportAttributeAccessIssue=false

from functools import cache

import triton
import triton.knobs
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def early() -> dict[str, bool]:
    """The launch's option, and the kernel's `EARLY`."""
    able = not triton.knobs.runtime.interpret and triton.runtime.driver.active.get_current_target().arch >= 90
    return {"launch_pdl": able, "EARLY": able}


@triton.jit
def admit_next(EARLY: tl.constexpr) -> None:
    """The next kernel may start once every program has come here or ended."""
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def await_earlier(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    admit_next(EARLY)
    await_earlier(EARLY)

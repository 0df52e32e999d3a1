"""Large buffers on huge pages, which spare streaming reads most of their address translations."""

import contextlib
import math
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


def huge_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Takes memory only as it is touched."""
    count = math.prod(shape)
    pages = count * dtype.itemsize // HUGE_PAGE + 1
    memory = mmap.mmap(-1, pages * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(*shape)


def touch(run: Tensor) -> Iterator[bool]:
    """Writes to each page of a contiguous tensor what is there already, a huge page for each item."""
    for piece in run.view(-1).view(torch.uint8).split(HUGE_PAGE):
        piece[:: mmap.PAGESIZE].bitwise_or_(0)
        yield True

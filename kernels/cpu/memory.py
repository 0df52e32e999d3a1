"""Large buffers on huge pages, which spare streaming reads most of their address translations."""

import contextlib
import math
import mmap
from collections.abc import Sequence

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

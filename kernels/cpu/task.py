"""How an operation is cut into tasks, and what a kernel is told about its own."""

from typing import NamedTuple

from .language import Floats, Words

SCRATCH_FLOATS = 1 << 22  # for each thread; memory that no kernel touches costs nothing


class Step(NamedTuple):
    """One operation: a grid of `columns` by even blocks of rows, whose tasks are numbered column by column."""

    rows: int
    block_rows: int  # the most in a block
    columns: int
    kernel: int  # the address of a function of (arguments, Task)
    arguments: Words
    stream: int  # the address of the weights that the columns read in turn, or 0
    column_bytes: int


class Task(NamedTuple):
    first: int
    stop: int  # the rows are range(first, stop)
    rows: int  # of the whole step
    column: int
    # What this thread will probably do next, so that the kernel can prefetch for it.
    next_first: int
    next_column: int
    next_stream: Floats  # may belong to a later step
    scratch: Floats

"""A forward pass, recorded once as a table of steps and replayed for batches of any shape."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..batch import Batch
from .compiler import pack_fields
from .crew import Crew
from .memory import huge_empty
from .task import Step

MIN_CAPACITY = 512  # rows


def _counted(batch: Batch) -> tuple[Tensor, ...]:
    """Every step has as many rows as one of these."""
    return batch.tokens, batch.tiles, batch.output_rows, batch.output_tiles, batch.runs


class Pause(NamedTuple):
    """A return to Python between two steps."""

    steps: int  # before it
    change: Callable[[Tensor], object]
    activation: Tensor
    counted: int


class Recording:
    """Buffers have room for `capacity` rows, so only the steps' row counts differ from one replay to the next."""

    def __init__(self, forward: Callable[[Batch], Tensor], batch: Batch) -> None:
        self._forward, self._batch = forward, batch
        self._capacity = max(MIN_CAPACITY, 2 * len(batch.tokens))
        self._count_of = WeakIdKeyDictionary({tensor: index for index, tensor in enumerate(_counted(batch))})
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._in_use: list[Any] = []
        self._steps: list[Step] = []
        self._step_counts: list[int] = []
        self._pauses: list[Pause] = []

    def fits(self, forward: Callable[[Batch], Tensor], batch: Batch) -> bool:
        same_buffers = batch.tokens.data_ptr() == self._batch.tokens.data_ptr()
        return forward == self._forward and same_buffers and batch.tokens.shape[0] <= self._capacity

    def new(self, like: Tensor, width: int, dtype: torch.dtype, spare_rows: int) -> Tensor:
        """An activation with the rows of `like`. Its memory serves another once the model drops it."""
        size = (self._capacity + spare_rows) * width * dtype.itemsize
        if not self._free[size]:
            self._free[size].append(huge_empty((size,), torch.uint8))
            self._in_use.append(self._free[size][0])
        memory = self._free[size].pop()
        tensor = memory.view(dtype).view(-1, width)
        weakref.finalize(tensor, self._free[size].append, memory)
        self._count_of[tensor] = self._count_of[like]
        return tensor

    def narrow(self, activation: Tensor, width: int) -> Tensor:
        view = activation[:, :width]
        self._count_of[view] = self._count_of[activation]
        self._in_use.append(activation)
        return view

    def add(self, step: Step, arguments: tuple[Any, ...], rows: Tensor) -> None:
        self._steps.append(step)
        self._step_counts.append(self._count_of[rows])
        # Activations are left out, so that they can die.
        constants = [field for field in arguments if isinstance(field, Tensor) and field not in self._count_of]
        self._in_use.append((step, constants))

    def pause(self, activation: Tensor, change: Callable[[Tensor], object]) -> None:
        # It keeps an alias, so that the activation can die.
        self._pauses.append(Pause(len(self._steps), change, activation.detach(), self._count_of[activation]))

    def record(self) -> None:
        self._result = self._forward(self._batch)
        self._table = np.array([pack_fields(step) for step in self._steps])
        self._table_counts = np.array(self._step_counts)

    def replay(self, crew: Crew, batch: Batch) -> Tensor:
        counts = [tensor.shape[0] for tensor in _counted(batch)]
        self._table[:, Step._fields.index("rows")] = np.array(counts)[self._table_counts]
        table, step_bytes, done = self._table.ctypes.data, self._table.strides[0], 0
        for steps, change, activation, counted in self._pauses:
            crew.run(table + done * step_bytes, steps - done)
            change(activation[: counts[counted]])
            done = steps
        crew.run(table + done * step_bytes, len(self._table) - done)
        return self._result[: counts[self._count_of[self._result]]]

"""How a model asks for its parameters, by checkpoint name and shape."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..kernels.interface import Matrix, Quantized
from .parallel.ranks import ALONE, Ranks


class Turns(NamedTuple):
    """Picks one of two matrices that take turns in a tensor, `rows` at a time."""

    rows: int
    which: int


@dataclass(frozen=True)
class Parameter:
    """Checkpoint tensors that are stacked into one: a packed matrix, or a float32 vector."""

    parts: tuple[tuple[str, tuple[int, ...]], ...]  # name and shape
    gated: bool = False
    quantizable: bool = field(default=False, repr=False)
    turns: Turns | None = None  # in the first part
    sections: tuple[int, ...] = field(default=(), repr=False)  # runs of the first part's rows that ranks divide apart

    @property
    def name(self) -> str:
        return self.parts[0][0] + (f"[{self.turns.which}]" if self.turns else "")

    @property
    def elements(self) -> int:
        sizes = [math.prod(shape) for _, shape in self.parts]
        return sum(sizes) - (sizes[0] // 2 if self.turns else 0)

    def assemble(self, read: Callable[[str, tuple[int, ...]], Tensor]) -> Tensor:
        first, *rest = (read(name, shape) for name, shape in self.parts)
        if self.turns:
            first = first.unflatten(0, (-1, 2, self.turns.rows))[:, self.turns.which].flatten(0, 1)
        return torch.cat([first, *rest])


@dataclass(frozen=True)
class Weights:
    """A model is built twice: once to list its parameters, and once they are loaded."""

    provide: Callable[[Parameter], Tensor]
    prefix: str = ""
    quantized: Mapping[str, Quantized] = field(default_factory=dict)  # by `Parameter.name`
    quantizable: bool = True
    ranks: Ranks = ALONE

    def within(self, module: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def unquantized(self) -> Self:
        return replace(self, quantizable=False)

    def vector(self, module: str, size: int) -> Tensor:
        return self.provide(self._stack({module: size}, "weight"))

    def tensor(self, name: str, *shape: int, sections: tuple[int, ...] = ()) -> Tensor:
        """A float32 tensor that is not a matrix."""
        return self.provide(Parameter(((self.prefix + name, shape),), sections=sections))

    def matrix(
        self,
        modules: dict[str, int],
        inputs: int,
        bias: bool = False,
        gated: bool = False,
        turns: Turns | None = None,
        sections: tuple[int, ...] = (),
    ) -> Matrix:
        """Fuses linear modules, given with their output widths, into one product."""
        parameter = Parameter(self._stack(modules, "weight", inputs).parts, gated, self.quantizable, turns, sections)
        weight, biases = self.provide(parameter), self.provide(self._stack(modules, "bias")) if bias else None
        outputs = parameter.elements // inputs // (2 if gated else 1)
        return Matrix(weight, outputs, gated, biases, self.quantized.get(parameter.name))

    def _stack(self, modules: dict[str, int], kind: str, *inputs: int) -> Parameter:
        return Parameter(tuple((f"{self.prefix}{name}.{kind}", (rows, *inputs)) for name, rows in modules.items()))

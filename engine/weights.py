"""How a model asks for its parameters, by checkpoint name and shape."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from ..kernels.interface import Matrix, Quantized


@dataclass(frozen=True)
class Parameter:
    """Checkpoint tensors that are stacked into one: a packed matrix, or a float32 vector."""

    parts: tuple[tuple[str, tuple[int, ...]], ...]  # name and shape
    gated: bool = False
    quantizable: bool = field(default=False, repr=False)

    @property
    def name(self) -> str:
        return self.parts[0][0]

    @property
    def elements(self) -> int:
        return sum(math.prod(shape) for _, shape in self.parts)


@dataclass(frozen=True)
class Weights:
    """A model is built twice: once to list its parameters, and once they are loaded."""

    provide: Callable[[Parameter], Tensor]
    prefix: str = ""
    quantized: Mapping[str, Quantized] = field(default_factory=dict)  # by `Parameter.name`

    def within(self, module: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def vector(self, module: str, size: int) -> Tensor:
        return self.provide(self._stack({module: size}, "weight"))

    def matrix(self, modules: dict[str, int], inputs: int, bias: bool = False, gated: bool = False) -> Matrix:
        """Fuses linear modules, given with their output widths, into one product."""
        parameter = replace(self._stack(modules, "weight", inputs), gated=gated, quantizable=True)
        weight, biases = self.provide(parameter), self.provide(self._stack(modules, "bias")) if bias else None
        outputs = sum(modules.values()) // (2 if gated else 1)
        return Matrix(weight, outputs, gated, biases, self.quantized.get(parameter.name))

    def _stack(self, modules: dict[str, int], kind: str, *inputs: int) -> Parameter:
        return Parameter(tuple((f"{self.prefix}{name}.{kind}", (rows, *inputs)) for name, rows in modules.items()))

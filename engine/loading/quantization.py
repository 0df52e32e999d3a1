"""Which matrices are kept in few bits, and the memory that they take."""

from dataclasses import dataclass
from typing import Self

from ...kernels.interface import WEIGHT_BITS, Scheme
from ..weights import Parameter


@dataclass(frozen=True)
class Division:
    """A table that is also the head is on both sides: rows are looked up in one copy, and products use the other."""

    plain: list[Parameter]
    quantized: list[Parameter]
    scheme: Scheme | None

    @classmethod
    def of(cls, parameters: list[Parameter], scheme: Scheme | None, tied: bool) -> Self:
        matrices = [p for p in parameters if scheme and p.quantizable and (tied or not _is_table(p))]
        replaced = {p.name for p in matrices if not _is_table(p)}
        return cls([p for p in parameters if p.name not in replaced], matrices, scheme)

    def plain_bytes(self, itemsize: int) -> int:
        return sum(parameter.elements for parameter in self.plain) * itemsize

    @property
    def quantized_bytes(self) -> int:
        """Codes, and a float32 scale for each row."""
        rows = sum(shape[0] for parameter in self.quantized for _, shape in parameter.parts)
        bits = WEIGHT_BITS[self.scheme] if self.scheme else 0
        return sum(parameter.elements for parameter in self.quantized) * bits // 8 + 4 * rows


def _is_table(parameter: Parameter) -> bool:
    return "embed" in parameter.name

"""How a model is divided. Each rank builds a narrower model, with some of the KV heads and a slice of each MLP.

Wherever that model's tensor is smaller than the checkpoint's, it takes the slice after those of the ranks before it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from msgspec import structs
from torch import Tensor

from ...configs.errors import StartupError
from ...kernels.interface import SCALE_BLOCK
from ..models.config import DecoderConfig
from ..weights import Parameter

Shape = tuple[int, ...]
Read = Callable[[str, Shape], Tensor]


def divide(config: DecoderConfig, size: int) -> list[DecoderConfig]:
    """Each rank's config. Where shares are uneven the leader's is a small one, as it has the head besides."""
    refusal = f"--tensor-parallel-size {size} cannot divide this model"

    def shares(field: str, total: int, step: int) -> list[int]:
        if (count := total // step) < size:
            raise StartupError(f"{refusal}: its {field} of {total} allows at most {count}")
        return [(count * (rank + 1) // size - count * rank // size) * step for rank in range(size)]

    heads = shares("num_key_value_heads", config.kv_heads, 1)
    fields = {"num_key_value_heads": heads, "head_dim": [config.head_size] * size}
    for field in config.head_counts:
        total = getattr(config, field)
        fields[field] = [total * own // config.kv_heads for own in heads]
        if any(total * own % config.kv_heads for own in heads):
            raise StartupError(f"{refusal}: its {field} of {total} cannot be shared out as its KV heads are, {heads}")
    for field, step in config.mlp_widths.items():
        total = getattr(config, field)
        in_blocks = total % SCALE_BLOCK == 0 and total >= size * SCALE_BLOCK  # as FP8's scales need
        fields[field] = shares(field, total, SCALE_BLOCK if in_blocks else step)
    return [structs.replace(config, **{field: each[rank] for field, each in fields.items()}) for rank in range(size)]


def in_layers(parameter: Parameter) -> bool:
    """The rest, the embeddings and the head, is the leader's alone."""
    return parameter.name.startswith("model.layers.")


class Part(NamedTuple):
    """One tensor of a `Parameter`."""

    shape: Shape
    sections: Shape

    def lengths(self, axis: int) -> Shape:
        return self.sections or (self.shape[axis],)


class Cut(NamedTuple):
    whole: Shape
    axis: int
    runs: list[tuple[int, int]]  # start and length


@dataclass(frozen=True)
class Cuts:
    """Where a rank's slices lie in the checkpoint's tensors."""

    by_name: dict[str, Cut]

    @classmethod
    def of(cls, everything: list[Parameter], earlier: list[list[Parameter]], own: list[Parameter]) -> Self:
        wholes, before = _parts(everything), [_parts(parameters) for parameters in earlier]
        return cls(
            {
                name: _cut(wholes[name], [parts[name] for parts in before], part, axis)
                for name, part in _parts(own).items()
                for axis, length in enumerate(part.shape)
                if length != wholes[name].shape[axis]
            }
        )

    def values(self, read: Read) -> Read:
        """A checkpoint is mapped, so only the slices are copied from it."""

        def read_slices(name: str, shape: Shape) -> Tensor:
            if (cut := self.by_name.get(name)) is None:
                return read(name, shape)
            whole = read(name, cut.whole)
            return torch.cat([whole.narrow(cut.axis, *run) for run in cut.runs], cut.axis)

        return read_slices

    def scales(self, read: Read) -> Read:
        """For an FP8 matrix's scales, of which a row has one, or one for each block of inputs."""

        def read_slices(name: str, shape: Shape) -> Tensor:
            if (cut := self.by_name.get(name)) is None or cut.axis == 0:
                return self.values(read)(name, shape)
            if (scales := read(name, cut.whole)).shape[1] == 1:
                return scales
            ((start, length),) = cut.runs
            if start % SCALE_BLOCK:
                raise StartupError(f"--tensor-parallel-size would cut {name} inside a block of FP8 scales")
            return scales.narrow(1, start // SCALE_BLOCK, -(-length // SCALE_BLOCK))

        return read_slices


def _parts(parameters: list[Parameter]) -> dict[str, Part]:
    return {
        name: Part(shape, () if index else parameter.sections)
        for parameter in parameters
        for index, (name, shape) in enumerate(parameter.parts)
    }


def _cut(whole: Part, before: list[Part], own: Part, axis: int) -> Cut:
    runs = [
        (sum(whole.lengths(axis)[:section]) + sum(part.lengths(axis)[section] for part in before), length)
        for section, length in enumerate(own.lengths(axis))
    ]
    return Cut(whole.shape, axis, runs)

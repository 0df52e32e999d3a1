"""What a model declares about its cache, and the table of groups that follows from it.

All groups share one pool. A block has a page for each of the pool's layers, so each group has at most that many
layers, all of one kind. What a group stores about a sequence is numbered in slots of one block each.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..protocol.keys import BLOCK_SIZE


@dataclass(frozen=True)
class Attention:
    """A layer whose tokens see `window` tokens, their own included, or all before them."""

    window: int | None = None


@dataclass(frozen=True)
class Recurrent:
    """A layer that sums up a sequence in a state of fixed size."""

    state_bytes: int


Kind = Attention | Recurrent


@dataclass(frozen=True)
class Group:
    kind: Kind
    width: int = 1  # slots for each block of tokens: a state may fill many

    def needed(self, position: int) -> range:
        """The slots that it takes to resume at `position`, which for a state must be a block's boundary."""
        whole = position // BLOCK_SIZE
        match self.kind:
            case Attention(window):
                first = 0 if window is None else max(0, position - window + 1) // BLOCK_SIZE
            case Recurrent():
                first = max(0, whole - 1)
        return range(first * self.width, whole * self.width)


class Place(NamedTuple):
    """Where one of the model's layers keeps its cache."""

    group: int
    layer: int  # of the pool


@dataclass(frozen=True)
class CachePlan:
    kinds: tuple[Kind, ...]  # by the model's layer
    places: tuple[Place, ...]
    groups: tuple[Group, ...]
    layers: int  # the pool's shape
    kv_heads: int
    head_size: int
    element_bytes: int

    @classmethod
    def build(cls, kinds: Sequence[Kind], kv_heads: int, head_size: int, element_bytes: int) -> Self:
        counts = Counter(kinds)
        layers, layer_bytes = min(counts.values()), kv_heads * 2 * BLOCK_SIZE * head_size * element_bytes
        groups: list[Group] = []
        places: list[Place] = []
        latest: dict[Kind, Place] = {}
        for kind in kinds:
            if (place := latest.get(kind)) is None or place.layer + 1 == layers:
                groups.append(Group(kind, -(-kind.state_bytes // layer_bytes) if isinstance(kind, Recurrent) else 1))
                latest[kind] = Place(len(groups) - 1, 0)
            else:
                latest[kind] = Place(place.group, place.layer + 1)
            places.append(latest[kind])
        return cls(tuple(kinds), tuple(places), tuple(groups), layers, kv_heads, head_size, element_bytes)

    def __post_init__(self) -> None:
        """The one check of the table: every layer has a place of its own, under its own kind's rule."""
        if len(set(self.places)) != len(self.kinds) or len(self.places) != len(self.kinds):
            raise ValueError("each layer needs exactly one place in the cache, and its own")
        for index, (kind, (group, layer)) in enumerate(zip(self.kinds, self.places, strict=True)):
            if not (0 <= group < len(self.groups) and 0 <= layer < self.layers):
                raise ValueError(f"layer {index} has a place outside the cache")
            if self.groups[group].kind != kind:
                raise ValueError(f"layer {index} is {kind}, but its group is {self.groups[group].kind}")

    def shape(self, blocks: int) -> tuple[int, ...]:
        return self.layers, self.kv_heads, blocks, 2, BLOCK_SIZE, self.head_size

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape(1)) * self.element_bytes

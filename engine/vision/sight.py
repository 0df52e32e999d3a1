"""Where a model's forward pass finds the embeddings of image tokens: at fixed addresses, so that it can be replayed."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from ...kernels.interface import Backend
from .tower import Tower


class Sight:
    def __init__(self, tower: Tower, backend: Backend) -> None:
        self.tower, self._backend = tower, backend
        self.tile_bytes = tower.tokens * tower.width * torch.float32.itemsize
        self._embeddings = self._chosen = torch.empty(0)
        self._showing = False

    def reserve(self, rows: int) -> None:
        """Makes room for the largest step. Without it, as when it only drafts, the model sees no images."""
        self._embeddings = torch.zeros(rows, self.tower.width, device=self._backend.device)
        self._chosen = torch.zeros(rows, dtype=torch.int32, device=self._backend.device)

    def show(self, pieces: list[tuple[int, Tensor]]) -> None:
        """Gives the next step these embeddings, each piece from a first row."""
        if self._showing:
            self._chosen.zero_()
        self._showing = bool(pieces)
        for first, piece in pieces:
            self._embeddings[first : first + len(piece)] = piece
            self._chosen[first : first + len(piece)] = 1

    def overlay(self, hidden: Tensor) -> Tensor:
        return self._backend.overlay(hidden, self._embeddings, self._chosen) if len(self._chosen) else hidden


@runtime_checkable
class Seeing(Protocol):
    """A model that takes images."""

    sight: Sight

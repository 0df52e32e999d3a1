"""Gives each step the embeddings of its image tokens, and encodes at most one tile in a step, so that streams go on."""

from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ...configs.errors import StartupError
from ...configs.tiling import Tiling, read_tiling
from ...kernels.interface import Backend, Download
from ..loading.load import Loaded
from ..protocol.images import Image
from ..scheduler import Chunk
from ..sequence import Sequence
from .pixels import Tile, cut, levels
from .sight import Seeing, Sight

KEPT_BYTES = 64 << 20  # of embeddings. KV is kept in whole blocks, so a prefix hit may end inside a tile.
KEPT_PICTURES = 2  # cut into tiles: one being encoded, and one that a more urgent request put aside


class Place(NamedTuple):
    """One tile of a sequence."""

    scope: bytes
    image: Image
    number: int

    @property
    def start(self) -> int:
        return self.image.starts[self.number]

    @property
    def picture(self) -> tuple[bytes, bytes, int, int]:
        return self.scope, self.image.digest, self.image.rows, self.image.columns

    @property
    def key(self) -> tuple[object, int]:
        return self.picture, self.number


class Encoder:
    def __init__(self, sight: Sight, tiling: Tiling, backend: Backend) -> None:
        self.tiles_encoded = 0
        self._sight, self._tiling, self._backend = sight, tiling, backend
        self._levels = levels(tiling)
        self._embeddings: OrderedDict[object, Tensor] = OrderedDict()
        self._pictures: OrderedDict[object, Future[list[Tile]]] = OrderedDict()
        self._cutter = ThreadPoolExecutor(1, "cutter")  # Pillow works without the interpreter's lock
        self._turn: Place | None = None  # the first tile that the step being planned was found to lack
        self.waiting = False  # whether the last step left a sequence waiting for its picture to be cut

    @classmethod
    def open(cls, loaded: Loaded, rows: int) -> Self | None:
        """For steps of up to `rows` tokens; None if the model takes only text."""
        if not isinstance(loaded.model, Seeing) or (tiling := read_tiling(loaded.checkpoint)) is None:
            return None
        sight = loaded.model.sight
        if (tiling.side, tiling.image_seq_len) != (sight.tower.side, sight.tower.tokens):
            raise StartupError("the image processor's tile size or token count differs from the vision tower's")
        sight.reserve(rows)
        return cls(sight, tiling, loaded.backend)

    def warm_up(self) -> None:
        self._sight.tower.encode(np.zeros((self._tiling.side, self._tiling.side, 3), np.uint8), self._levels)

    def reach(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` the step being planned can take a sequence."""
        for place in self._places(sequence, sequence.computed, end):
            if place.key in self._embeddings:
                continue
            self._turn = self._turn or place
            if place.key == self._turn.key and (tiles := self._cut(place)).done():
                if (error := tiles.exception()) is None:
                    continue
                sequence.fault = f"An image cannot be used: {error}"
            return max(sequence.computed, place.start)
        return end

    def fill(self, chunks: list[Chunk]) -> None:
        """Readies the model for a planned step, which may be empty."""
        pieces: list[tuple[int, Tensor]] = []
        row, encoded = 0, self.tiles_encoded
        for chunk in chunks:
            for place in () if chunk.sequence.streaming else self._places(chunk.sequence, chunk.start, chunk.end):
                first = max(chunk.start, place.start)
                rows = self._embedding(place)[first - place.start : chunk.end - place.start]
                pieces.append((row + first - chunk.start, rows))
            row += chunk.end - chunk.start
        self._sight.show(pieces)
        self.waiting, self._turn = self._turn is not None and self.tiles_encoded == encoded, None
        while len(self._embeddings) * self._sight.tile_bytes > KEPT_BYTES:
            self._embeddings.popitem(last=False)

    def last_tile(self, sequence: Sequence) -> Download | None:
        """The embeddings of the last tile that a sequence's reusable blocks touch, if they are here.

        A worker that is sent them with those blocks can run the prompt's tail, and that of any other question about
        the same picture, without encoding.
        """
        place = self._last_place(sequence)
        found = place and self._embeddings.get(place.key)
        return None if found is None else self._backend.download([found])

    def take_last_tile(self, sequence: Sequence, data: memoryview) -> None:
        """Keeps what another worker's `last_tile` gave, unless it cannot be that."""
        if (place := self._last_place(sequence)) is None or len(data) != self._sight.tile_bytes:
            return
        values = torch.frombuffer(bytearray(data), dtype=torch.float32).view(self._tiling.image_seq_len, -1)
        self._embeddings[place.key] = self._backend.upload(values.numpy())

    def close(self) -> None:
        self._cutter.shutdown(wait=False, cancel_futures=True)

    def _places(self, sequence: Sequence, start: int, end: int) -> Iterator[Place]:
        """The tiles that have tokens between two positions."""
        for image in sequence.images:
            for number, first in enumerate(image.starts):
                if start - self._tiling.image_seq_len < first < end:
                    yield Place(sequence.scope, image, number)

    def _last_place(self, sequence: Sequence) -> Place | None:
        return max(self._places(sequence, 0, sequence.reusable), key=lambda place: place.start, default=None)

    def _cut(self, place: Place) -> Future[list[Tile]]:
        if place.picture not in self._pictures:
            self._pictures[place.picture] = self._cutter.submit(cut, place.image, self._tiling)
        self._pictures.move_to_end(place.picture)
        if len(self._pictures) > KEPT_PICTURES:
            self._pictures.popitem(last=False)[1].cancel()
        return self._pictures[place.picture]

    def _embedding(self, place: Place) -> Tensor:
        if place.key not in self._embeddings:
            tile = self._cut(place).result()[place.number]
            self._embeddings[place.key] = self._sight.tower.encode(tile, self._levels)
            self.tiles_encoded += 1
        self._embeddings.move_to_end(place.key)
        return self._embeddings[place.key]

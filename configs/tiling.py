"""How a model that sees images cuts them into square tiles: the Idefics3 processor's settings and arithmetic."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from .checkpoint import Checkpoint
from .errors import StartupError

ARCHITECTURE = "Idefics3ForConditionalGeneration"
Colour = tuple[float, float, float]


class Edge(Struct, frozen=True):
    longest_edge: Annotated[int, Meta(gt=0, le=4096)]


class Tiling(Struct, frozen=True):
    """The fields of preprocessor_config.json and processor_config.json."""

    size: Edge  # of the picture, once it is scaled
    max_image_size: Edge  # of a tile
    image_seq_len: Annotated[int, Meta(gt=0)]  # tokens for a tile
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: Colour = (0.5, 0.5, 0.5)
    rescale_factor: float = 1 / 255
    resample: Literal[0, 1, 2, 3, 4, 5] = 1  # Pillow's numbers for its filters
    do_image_splitting: bool = True
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True

    def __post_init__(self) -> None:
        if not (self.do_resize and self.do_rescale and self.do_normalize):
            raise ValueError("do_resize, do_rescale and do_normalize must be true")

    @property
    def side(self) -> int:
        return self.max_image_size.longest_edge

    def scaled(self, width: int, height: int) -> tuple[int, int]:
        """The longer side takes the set length, and the shorter becomes even."""
        width_first, longer = width >= height, self.size.longest_edge
        shorter = _shorter_side(longer, width, height)
        shorter = max(1, shorter + shorter % 2)
        return (longer, shorter) if width_first else (shorter, longer)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns; none for a picture that one tile holds."""
        width, height = self.scaled(width, height)
        along = -(-max(width, height) // self.side)
        across = max(1, -(-_shorter_side(along * self.side, width, height) // self.side))
        if along == 1 or not self.do_image_splitting:
            return 0, 0
        return (across, along) if width >= height else (along, across)


def read_tiling(checkpoint: Checkpoint) -> Tiling | None:
    """None for a model that is served only text."""
    if checkpoint.read_json("config.json").get("architectures") != [ARCHITECTURE]:
        return None
    # transformers 5 nests in the second file what earlier versions wrote to the first.
    older, newer = checkpoint.read_json("preprocessor_config.json"), checkpoint.read_json("processor_config.json")
    try:
        return msgspec.convert(older | newer | newer.get("image_processor", {}), Tiling)
    except msgspec.ValidationError as error:
        raise StartupError(f"the image processor of {checkpoint.settings.model} is not supported: {error}") from None


def _shorter_side(longer: int, width: int, height: int) -> int:
    """Rounds as transformers does, since one pixel can add a row of tiles."""
    return int(longer / (width / height) if width >= height else longer * (width / height))

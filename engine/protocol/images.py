"""Images travel as their clients compressed them, and routers and workers decode them in this one way."""

import io
from typing import Annotated

import PIL.Image
from msgspec import Meta, Struct
from PIL import ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 1 << 26
MAX_SIDE = 1 << 15  # a resize keeps filter weights in proportion to the side, however few pixels there are
MAX_GRID = 6  # tiles along a side
GridSide = Annotated[int, Meta(ge=0, le=MAX_GRID)]


class Image(Struct, frozen=True):
    """A model sees `rows` by `columns` tiles in reading order, then one tile of the whole."""

    data: bytes
    digest: bytes  # the SHA-256 of `data`
    rows: GridSide
    columns: GridSide
    starts: list[Annotated[int, Meta(ge=0, lt=2**31)]]  # the position of each tile's first token

    def __post_init__(self) -> None:
        if len(self.starts) != self.rows * self.columns + 1 or self.starts != sorted(self.starts):
            raise ValueError("an image needs a position for each tile, in order")


def decode(data: bytes) -> PIL.Image.Image:
    """The picture, upright; of an animation, the first frame. Raises ValueError, with words for the client."""
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        if fits := picture.width * picture.height <= MAX_PIXELS and max(picture.size) <= MAX_SIDE:
            ImageOps.exif_transpose(picture, in_place=True)
    except PIL.UnidentifiedImageError:
        raise ValueError("it is not a PNG, JPEG, WebP or GIF file") from None
    except PIL.Image.DecompressionBombError:
        raise ValueError(f"it has more than {MAX_PIXELS} pixels") from None
    except Exception as error:  # each format's reader fails in its own way
        raise ValueError(f"it is damaged ({error})") from None
    if not fits:
        size = f"{picture.width}x{picture.height}"
        raise ValueError(f"it is {size}, and the limits are {MAX_PIXELS} pixels and {MAX_SIDE} on a side")
    return picture

"""Cuts an image file into the tiles that a model sees, pixel for pixel as transformers' PIL processor does."""

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ...configs.tiling import Tiling
from ..protocol.images import Image, decode

Tile = NDArray[np.uint8]  # [side, side, 3]


def cut(image: Image, tiling: Tiling) -> list[Tile]:
    """Raises ValueError if the file does not decode."""
    picture, side = _on_white(decode(image.data)), tiling.side
    picture = picture.resize(tiling.scaled(*picture.size), tiling.resample)
    tiles: list[Tile] = []
    if image.rows * image.columns:
        picture = picture.resize((image.columns * side, image.rows * side), tiling.resample)
        tiles = [tile for row in np.vsplit(np.asarray(picture), image.rows) for tile in np.hsplit(row, image.columns)]
    return [*tiles, np.asarray(picture.resize((side, side), tiling.resample))]


def levels(tiling: Tiling) -> NDArray[np.float32]:
    """[3, 256]: what a model is given for each channel's each byte."""
    scaled = (np.arange(256) * tiling.rescale_factor).astype(np.float32)
    mean, deviation = np.array([tiling.image_mean, tiling.image_std], np.float32)[:, :, None]
    return (scaled - mean) / deviation


def _on_white(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode == "I;16":  # converting would clip these, and leave a white page
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")

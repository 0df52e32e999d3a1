"""Checks and measures a chat's images, writes their tokens into its prompt, and finds them there again.

Only users and tools send images, and truncation drops from the front, so a prompt holds a chat's last images.
"""

import hashlib
import threading
from collections.abc import Collection
from dataclasses import replace

from ...configs.errors import StartupError
from ...configs.tiling import Tiling
from ...engine.protocol.images import MAX_GRID, Image, decode
from ..errors import invalid, unsupported
from .image_urls import MAX_IMAGE_BYTES, ImageUrls
from .task import IMAGE_MARK, Chat, ImagePart, Input, Picture
from .vocabulary import Vocabulary

MAX_IMAGES = 64
MAX_TOTAL_PIXELS = 1 << 28
DECODERS = 2  # at once; each may hold hundreds of megabytes
TOKEN, BORDER, WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"


class Images:
    """Without a `tiling`, the model takes only text."""

    def __init__(self, tiling: Tiling | None, vocabulary: Vocabulary, domains: Collection[str]) -> None:
        self._tiling, self._urls = tiling, ImageUrls(domains)
        self._decoders = threading.Semaphore(DECODERS)
        self._token = vocabulary.added_ids.get(TOKEN)
        if tiling and self._token is None:
            raise StartupError(f"the tokenizer in {vocabulary.file.parent} has no {TOKEN} token")
        if tiling and max(tiling.grid(1, 1)) > MAX_GRID:
            raise StartupError(f"the image processor cuts more than {MAX_GRID} tiles along a side")

    def load(self, given: Input, copies: int = 1) -> Input:
        """The input, with its `pictures`. Workers will be sent them `copies` times."""
        if not isinstance(given, Chat) or not (parts := _parts(given)):
            return given
        param = parts[0].param
        if self._tiling is None:
            raise unsupported(f"This model takes only text, so a content part of type `{parts[0].type}`", param)
        if len(parts) > MAX_IMAGES:
            raise invalid(f"There are {len(parts)} images, and the limit is {MAX_IMAGES}", param)
        files = self._urls.read(parts)
        if (size := copies * sum(map(len, files))) > MAX_IMAGE_BYTES:
            raise invalid(f"The images' bytes times n is {size}, and the limit is {MAX_IMAGE_BYTES}", "n")

        pictures, pixels = [], 0
        for number, (part, data) in enumerate(zip(parts, files, strict=True), 1):
            try:
                with self._decoders:
                    width, height = decode(data).size
            except ValueError as error:
                raise invalid(f"Image {number} cannot be used: {error}", param) from None
            if (pixels := pixels + width * height) > MAX_TOTAL_PIXELS:
                raise invalid(f"The request's images have more than the limit of {MAX_TOTAL_PIXELS} pixels", param)
            pictures.append(Picture(data, *((0, 0) if part.low_detail else self._tiling.grid(width, height))))
        return replace(given, pictures=pictures)

    def expand(self, text: str, chat: Chat) -> str:
        """Puts a picture's tokens in the place of each one token that the template wrote for it."""
        if self._tiling is None or not chat.pictures:
            return text
        first, *rest = text.split(TOKEN)
        if len(rest) != sum(message.content.count(IMAGE_MARK) for message in chat.messages):
            raise invalid("The model's chat template does not keep each image once", "messages")
        tile = TOKEN * self._tiling.image_seq_len
        kept = chat.pictures[len(chat.pictures) - len(rest) :]
        return first + "".join(_written(picture, tile) + after for picture, after in zip(kept, rest, strict=True))

    def locate(self, given: Input, prompt: list[int]) -> list[Image]:
        if self._tiling is None or not isinstance(given, Chat) or not given.pictures:
            return []
        starts = [place for place, token in enumerate(prompt) if token == self._token][:: self._tiling.image_seq_len]
        images: list[Image] = []
        for data, rows, columns in reversed(given.pictures):
            if starts:
                tiles = rows * columns + 1
                starts, own = starts[:-tiles], starts[-tiles:]
                images.insert(0, Image(data, hashlib.sha256(data).digest(), rows, columns, own))
        return images


def _parts(chat: Chat) -> list[ImagePart]:
    for message in chat.messages:
        if message.images and message.role not in ("user", "tool"):
            part = message.images[0]
            raise unsupported(f"A part of type `{part.type}` in the {message.role} role", part.param)
    return [part for message in chat.messages for part in message.images]


def _written(picture: Picture, tile: str) -> str:
    rows, columns = range(1, picture.rows + 1), range(1, picture.columns + 1)
    grid = "".join("".join(f"{BORDER}<row_{row}_col_{column}>{tile}" for column in columns) + "\n" for row in rows)
    return (grid and grid + "\n") + BORDER + WHOLE + tile + BORDER

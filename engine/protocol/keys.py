"""Content keys: a block of KV is named by its scope and by every token and image up to its end."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

import msgspec

from .images import Image

BLOCK_SIZE = 16


def cache_scope(tenant: str, salt: str) -> bytes:
    """Encoding the pair as a list keeps ("ab", "c") apart from ("a", "bc")."""
    return hashlib.sha256(msgspec.msgpack.encode([tenant, salt])).digest()


def chain(parent: bytes, tokens: Sequence[int], images: Sequence[Image] = (), first: int = 0) -> Iterator[bytes]:
    """The key of each whole block of `tokens`, which begin at block `first` of their sequence.

    `parent` is the key of the block before them, or the scope. An image enters at the block of its first token.
    """
    marks: dict[int, bytes] = {}
    for image in images:
        index, mark = image.starts[0] // BLOCK_SIZE, (image.digest, image.rows, image.columns, image.starts)
        marks[index] = marks.get(index, b"") + msgspec.msgpack.encode(mark)
    packed, step = array("I", tokens).tobytes(), 4 * BLOCK_SIZE
    for index, start in enumerate(range(0, len(packed) - step + 1, step), first):
        parent = hashlib.sha256(parent + packed[start : start + step] + marks.get(index, b"")).digest()
        yield parent


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)

"""Content keys: a block of KV is named by its scope and by every token up to its end."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

import msgspec

BLOCK_SIZE = 16


def cache_scope(tenant: str, salt: str) -> bytes:
    """Encoding the pair as a list keeps ("ab", "c") apart from ("a", "bc")."""
    return hashlib.sha256(msgspec.msgpack.encode([tenant, salt])).digest()


def chain(parent: bytes, tokens: Sequence[int]) -> Iterator[bytes]:
    """The key of each whole block of `tokens`. `parent` is the key of the block before them, or the scope."""
    packed, step = array("I", tokens).tobytes(), 4 * BLOCK_SIZE
    for start in range(0, len(packed) - step + 1, step):
        parent = hashlib.sha256(parent + packed[start : start + step]).digest()
        yield parent


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)

"""What an endpoint supplies to put a generation into its own wire format."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

import msgspec

from ..errors import ApiError
from ..output.deltas import Delta, Kind, Piece, joined
from ..output.generation import Generation
from ..processing.task import Json
from .bodies import Body

B = TypeVar("B", bound=Body)
encode = msgspec.json.Encoder().encode


class Writer(ABC, Generic[B]):
    """A streamed reply is `opening`, a `chunk` per delta, and `closing` or `failure`. Any other is `whole`."""

    id_prefix: ClassVar[str]

    def __init__(self, body: B, generation: Generation, model: str) -> None:
        self.body = body
        self.generation = generation
        self.model = model
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def chunk(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Json: ...

    def truncation(self) -> Json:
        """Goes into `usage`."""
        count = self.generation.job.truncated_tokens
        return {"truncated_tokens": count} if count else {}


@dataclass
class Block:
    """A thought, a run of text, or a call with its arguments."""

    kind: Kind
    name: str
    id: str = field(default_factory=lambda: new_id(""))
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockWriter(Writer[B]):
    """For the APIs whose reply is one list of blocks, each opened, added to and closed by events."""

    def __init__(self, body: B, generation: Generation, model: str) -> None:
        super().__init__(body, generation, model)
        self.blocks: list[Block] = []
        self.last = Delta(0, [], [])

    def chunk(self, delta: Delta) -> bytes:
        self.last = delta
        events = []
        for piece in delta.pieces:
            if self._starts_block(piece):
                events += [self.close_block()] if self.blocks else []
                self.blocks.append(Block(piece.kind, piece.text if piece.kind == "call" else ""))
                events.append(self.open_block())
            if piece.kind != "call":
                self.blocks[-1].parts.append(piece.text)
                events.append(self.add_to_block(piece.text))
        return b"".join(events)

    def whole(self, choices: list[Delta]) -> Json:
        self.chunk(msgspec.structs.replace(choices[0], pieces=joined(choices[0].pieces)))
        return self.reply()

    @abstractmethod
    def open_block(self) -> bytes: ...

    @abstractmethod
    def add_to_block(self, text: str) -> bytes: ...

    @abstractmethod
    def close_block(self) -> bytes: ...

    @abstractmethod
    def reply(self) -> Json: ...

    def _starts_block(self, piece: Piece) -> bool:
        if piece.kind in ("call", "arguments"):
            return piece.kind == "call"
        return not self.blocks or self.blocks[-1].kind != piece.kind


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def data_event(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))

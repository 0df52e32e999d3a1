"""What a reply is made of. A whole reply is its deltas joined, so streaming cannot change it."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

from msgspec import Struct

from ...engine.protocol.messages import Logprob

Kind = Literal["thought", "text", "call", "arguments"]
Ending = Literal["stop", "length", "tool_calls"]


class Piece(Struct, frozen=True, gc=False):
    kind: Kind
    text: str  # for "call", the name of the tool whose "arguments" follow


class Delta(Struct, gc=False):
    """What one choice has added to the reply."""

    index: int
    pieces: list[Piece]
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None
    ending: Ending | None = None
    stop: str | None = None  # the stop string that ended it

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.tokens += later.tokens
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        self.prompt_logprobs = self.prompt_logprobs or later.prompt_logprobs
        self.ending, self.stop = later.ending, later.stop

    def text(self, kind: Kind = "text") -> str:
        return "".join([piece.text for piece in self.pieces if piece.kind == kind])


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Joins neighbours of one kind. Two calls are never neighbours, since each has arguments."""
    runs = [list(run) for _, run in groupby(pieces, lambda piece: piece.kind)]
    return [Piece(run[0].kind, "".join(piece.text for piece in run)) for run in runs]

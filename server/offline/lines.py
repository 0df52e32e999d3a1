"""The lines of OpenAI's batch files."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from ...configs.sources import with_suggestion
from ...engine.protocol.sockets import MALFORMED
from ..errors import ApiError
from .local import Answer

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


class Call(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: Raw

    def __post_init__(self) -> None:
        if self.url not in ENDPOINTS:
            raise ValueError(f"`url` must be one of {', '.join(ENDPOINTS)}")


class Named(Struct, frozen=True):
    custom_id: str | None = None


class Response(Struct, frozen=True):
    status_code: int
    request_id: str
    body: Raw


class Failure(Struct, frozen=True):
    code: str | None
    message: str


class Outcome(Struct, frozen=True):
    id: str
    custom_id: str | None
    response: Response
    error: Failure | None


@dataclass(frozen=True)
class Line:
    number: int
    text: str  # a byte that is not UTF-8 is a lone surrogate here
    whole: bool  # or else `text` is the start of a line that is over the limit
    model: str

    @cached_property
    def id(self) -> str:
        """Of its result. It ties that to this line and model, so that a run can tell its own output from any other."""
        content = f"{self.model}\n{self.text}".encode(errors="surrogateescape")
        return "batch_req_" + hashlib.sha256(content).hexdigest()[:32]

    def call(self) -> Call:
        if not self.whole:
            raise ApiError(413, "It is longer than the limit of max_body_size", "body_too_large")
        try:
            return msgspec.json.decode(self.text, type=Call)
        except UnicodeError:
            raise ApiError(400, "It is not UTF-8 text; save the file as UTF-8", "invalid_json") from None
        except msgspec.ValidationError as error:
            raise ApiError(400, with_suggestion(error, Call.__struct_fields__), "invalid_line") from None
        except MALFORMED as error:
            raise ApiError(400, f"It is not one JSON object: {error}", "invalid_json") from None

    def outcome(self, answer: Answer) -> Outcome:
        try:
            custom_id = msgspec.json.decode(self.text, type=Named).custom_id
        except (*MALFORMED, UnicodeEncodeError):
            custom_id = None
        failure = answer.error and Failure(answer.error.code, f"Line {self.number}: {answer.error.message}")
        return Outcome(self.id, custom_id, Response(answer.status, self.id, Raw(answer.body)), failure)

    def written_outcome(self, written: bytes) -> Outcome | None:
        """What a line of output says, if it is this line's result."""
        try:
            outcome = msgspec.json.decode(written, type=Outcome)
        except MALFORMED:
            return None
        return outcome if outcome.id == self.id else None

    def may_have_begun(self, written: bytes) -> bool:
        """Whether this is how this line's result begins."""
        opening = b'{"id":"%b"' % self.id.encode()
        return opening.startswith(written[: len(opening)])


def read_lines(path: Path, model: str, limit: int) -> Iterator[Line]:
    """Those that are not blank. It never holds more than `limit` characters of one."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            rest, whole = text, len(text) <= limit or text.endswith("\n")
            while rest and not rest.endswith("\n"):
                rest = file.readline(limit)
            if not (whole and text.isspace()):
                yield Line(number, text.strip(), whole, model)

"""What chat completions and legacy completions share: a list of choices, usage, and the framing of a stream."""

from abc import abstractmethod
from typing import Annotated, ClassVar, TypeVar

from msgspec import Meta, Struct

from ...engine.protocol.request import MAX_LOGPROBS
from ..errors import ApiError
from ..output.deltas import Delta
from ..output.generation import Generation
from ..processing.task import MAX_N, Constraint, Json
from .bodies import Body
from .formats import ResponseFormat
from .writer import Writer, data_event

Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
# JSON has no infinity, and this is OpenAI's stand-in.
LOWEST_LOGPROB = -9999.0


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesBody(Body, frozen=True, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False

    def constraint(self) -> Constraint | None:
        return self.response_format and self.response_format.constraint()


B = TypeVar("B", bound=ChoicesBody)


class ChoicesWriter(Writer[B]):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: B, generation: Generation, model: str) -> None:
        super().__init__(body, generation, model)
        self._head = {"id": self.id, "object": self.chunk_object, "created": self.created, "model": model}
        self._started: set[int] = set()

    @abstractmethod
    def choice(self, delta: Delta, first: bool) -> Json:
        """The fields of a choice that are the endpoint's own."""

    def chunk(self, delta: Delta) -> bytes:
        first = delta.index not in self._started
        if not (first or delta.pieces or delta.ending or delta.logprobs or self.body.return_token_ids):
            return b""
        self._started.add(delta.index)
        chunk = self._head | {"choices": [self._choice(delta, first)]}
        if self.body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return data_event(chunk)

    def closing(self) -> bytes:
        wanted = self.body.stream_options.include_usage
        usage = data_event(self._head | {"choices": [], "usage": self._usage()}) if wanted else b""
        return usage + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return data_event(error.for_openai())

    def whole(self, choices: list[Delta]) -> Json:
        listed = [self._choice(choice, first=True) for choice in choices]
        return self._head | {"object": self.whole_object, "choices": listed, "usage": self._usage()}

    def _choice(self, delta: Delta, first: bool) -> Json:
        choice = {"index": delta.index, **self.choice(delta, first), "finish_reason": delta.ending}
        if self.body.return_token_ids:
            choice["token_ids"] = delta.tokens
            if first:
                choice["prompt_token_ids"] = self.generation.job.requests[delta.index].prompt
        return choice

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            **self.truncation(),
        }

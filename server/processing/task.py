"""What a client asks for, whichever endpoint it came through, and the limits on its size."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from ...engine.protocol.request import Count, TokenId

MAX_MESSAGES = 4096
MAX_PARTS = 1024  # content parts, or tool calls, in one message
MAX_N = 128
MAX_CHOICES = 256  # prompts times n
MAX_TOOLS = 512
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_LOGIT_BIASES = 1024
MAX_PROMPT_LOGPROBS = 1 << 20  # echoed tokens and their alternatives, over all choices

# Stands for an image in a message's text. It is half of a surrogate pair, which no client's JSON can decode to.
IMAGE_MARK = "\udc00"

Json = dict[str, Any]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
ToolName = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:-]+$", max_length=128)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Constraint(Struct, frozen=True, forbid_unknown_fields=True):
    """What the answer must match: exactly one of these."""

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class Options(Struct, frozen=True, kw_only=True):
    """How to generate. Every endpoint takes these fields; None leaves the choice to the model or the server."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[TokenId, Bias], Meta(max_length=MAX_LOGIT_BIASES)] = {}
    seed: int | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    reasoning_max_tokens: Count | None = None
    response_max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    stop: Stop | Stops = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_STOPS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    structured_outputs: Constraint | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Json | None
    strict: bool = False


@dataclass(frozen=True)
class Toolbox:
    tools: list[Tool] = field(default_factory=list)
    choice: Literal["none", "auto", "required"] = "auto"
    only: str | None = None  # the one tool that a required call must name
    parallel: bool | None = None

    @property
    def offered(self) -> list[Tool]:
        return [] if self.choice == "none" else self.tools


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Json | str  # a string is JSON as a model wrote it, so it may be broken


@dataclass(frozen=True)
class ImagePart:
    url: str
    low_detail: bool
    type: str  # with `param`, what errors call it
    param: str


class Picture(NamedTuple):
    """An image file that decodes, and the grid of tiles that it is cut into."""

    data: bytes
    rows: int
    columns: int


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    images: tuple[ImagePart, ...] = ()  # one for each `IMAGE_MARK` in the content, as the client sent it


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    toolbox: Toolbox = Toolbox()
    ending: Literal["new_turn", "continue", "closed"] = "new_turn"
    effort: Effort | None = None
    enable_thinking: bool | None = None
    template_kwargs: Json = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)  # the messages' images, once they are loaded


@dataclass(frozen=True)
class RawText:
    """Text with no template around it. Control tokens written in it are control tokens."""

    text: str
    add_special_tokens: bool = True


Input = Chat | RawText | list[int]


@dataclass(frozen=True)
class Task:
    inputs: list[Input]
    options: Options
    n: int = 1
    logprobs: int | None = None  # alternatives per token
    echo: bool = False
    constraint: Constraint | None = None  # from the endpoint's own field, beside `options.structured_outputs`
    truncate: bool | None = None  # None leaves it to the server

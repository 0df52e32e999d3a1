"""What `LLM` returns: the HTTP API's replies, field for field, with types."""

from msgspec import Struct

from ..output.deltas import Ending


class PromptDetails(Struct, frozen=True):
    cached_tokens: int


class CompletionDetails(Struct, frozen=True):
    reasoning_tokens: int


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails
    truncated_tokens: int = 0


class Choice(Struct, frozen=True, kw_only=True):
    index: int
    finish_reason: Ending
    # With `return_token_ids`.
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class CompletionLogprobs(Struct, frozen=True):
    """The first token of an echoed prompt has None for its scores."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice, frozen=True, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(Struct, frozen=True):
    choices: list[CompletionChoice]
    usage: Usage

    @property
    def text(self) -> str:
        """Of the first choice."""
        return self.choices[0].text


class Alternative(Struct, frozen=True, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative, frozen=True):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct, frozen=True):
    content: list[TokenLogprob]


class Function(Struct, frozen=True):
    name: str
    arguments: str  # JSON


class ToolCall(Struct, frozen=True):
    id: str
    type: str
    function: Function


class Message(Struct, frozen=True):
    """Can be sent back as it is, in the next turn's messages."""

    role: str
    content: str | None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []


class ChatChoice(Choice, frozen=True, kw_only=True):
    message: Message
    logprobs: ChatLogprobs | None


class ChatCompletion(Struct, frozen=True):
    choices: list[ChatChoice]
    usage: Usage

    @property
    def text(self) -> str:
        """Of the first choice."""
        return self.choices[0].message.content or ""

"""The bodies of /tokenize and /detokenize."""

from typing import Annotated

from msgspec import Meta, Struct

from ...engine.protocol.request import TokenId
from ..errors import invalid
from ..processing.task import MAX_MESSAGES, Input, RawText
from .chat import ChatBody, ChatMessage

MAX_DETOKENIZED = 1 << 20


class TokenizeBody(ChatBody, frozen=True, kw_only=True):
    """Takes a whole chat request, so that a client can count exactly what it is about to send."""

    messages: Annotated[list[ChatMessage], Meta(max_length=MAX_MESSAGES)] = []
    prompt: str | None = None
    add_special_tokens: bool = True

    def given(self) -> Input:
        if (self.prompt is None) == (not self.messages):
            raise invalid("Give either a prompt or messages", "prompt")
        return self.task().inputs[0] if self.prompt is None else RawText(self.prompt, self.add_special_tokens)


class DetokenizeBody(Struct, frozen=True):
    tokens: Annotated[list[TokenId], Meta(max_length=MAX_DETOKENIZED)]
    model: str | None = None

"""A request as workers see it: token ids and resolved numbers, with nothing left to default.

Together with the ids generated so far, this is all that any worker needs to carry on from any point.
"""

from typing import Annotated

from msgspec import Meta, Struct

from .images import Image

Count = Annotated[int, Meta(ge=0, lt=2**31)]
TokenId = Count
Priority = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
MAX_LOGPROBS = 20
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]


class Sampling(Struct, frozen=True, omit_defaults=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Count = 0  # 0 keeps every token
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0  # the router draws one when the client gives none
    choice: Count = 0  # which of the client's `n` choices this is


class Thinking(Struct, frozen=True):
    """A reply thinks if its prompt leaves a thought `open`, or if its first token is `start`."""

    start: TokenId
    end: TokenId
    closing: Annotated[
        list[TokenId], Meta(min_length=1)
    ]  # what the engine writes when the budget is spent; holds `end`
    open: bool
    budget: Count | None = None  # tokens between the markers


class Request(Struct, frozen=True, omit_defaults=True):
    id: str  # for logs; it need not be unique
    prompt: Annotated[list[TokenId], Meta(min_length=1)]
    max_tokens: Count  # 0 only scores the prompt
    sampling: Sampling = Sampling()
    min_tokens: Count = 0
    stop_ids: list[TokenId] = []  # end the reply, and are counted and reported as its last token
    logprobs: TopCount | None = None  # alternatives per generated token
    prompt_logprobs: TopCount | None = None  # alternatives per prompt token
    thinking: Thinking | None = None
    response_max_tokens: Count | None = None  # counted from the end of the thought, if there is one
    grammar: str | None = None  # an llguidance grammar, which the answer after the thought must match
    cache_scope: bytes = b""  # from `keys.cache_scope`; KV is shared only within a scope
    priority: Priority = 0  # lower runs first
    images: list[Image] = []  # in the prompt's order

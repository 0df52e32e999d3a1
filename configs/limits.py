"""Token limits that an operator sets once and no request escapes."""

from typing import Self

from pydantic import Field, model_validator

from .settings import Settings


class ServingLimitsConfig(Settings):
    """Token limits on every request."""

    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31, description="Most tokens in a reply")
    reasoning_max_tokens: int | None = Field(
        None, ge=0, lt=2**31, description="Most tokens of thinking, after which the model is made to answer"
    )
    response_max_tokens: int | None = Field(
        None, ge=1, lt=2**31, description="Most tokens in the answer that follows the thinking"
    )
    min_completion_tokens: int = Field(0, ge=0, lt=2**31, description="Tokens to generate before a reply may stop")
    input_max_tokens: int | None = Field(
        None, ge=1, lt=2**31, description="Refuse a longer prompt, even where truncation is on"
    )
    truncate_prompt_tokens: bool = Field(False, description="Shorten a prompt that does not fit, instead of refusing")

    @model_validator(mode="after")
    def _some_reply_is_possible(self) -> Self:
        if self.max_completion_tokens is not None and self.min_completion_tokens > self.max_completion_tokens:
            raise ValueError("--min-completion-tokens is more than --max-completion-tokens")
        return self

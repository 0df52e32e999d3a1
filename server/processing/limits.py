"""The serving limits, applied here and nowhere else."""

from dataclasses import dataclass

from ...configs.limits import ServingLimitsConfig
from ..errors import ApiError, invalid
from .prompts import Prompter
from .task import Chat, Effort, Input, Options
from .template import thinks

EFFORT_BUDGETS: dict[Effort | None, int] = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}


@dataclass(frozen=True)
class Admission:
    prompt: list[int]
    truncated_tokens: int
    max_tokens: int
    min_tokens: int
    reasoning_max_tokens: int | None
    response_max_tokens: int | None


def apply_limits(
    given: Input, options: Options, truncate: bool | None, limits: ServingLimitsConfig, context: int, prompter: Prompter
) -> Admission:
    truncate = limits.truncate_prompt_tokens if truncate is None else truncate
    output_limit = _least(options.max_tokens, limits.max_completion_tokens)
    longest_fit = context if output_limit == 0 else context - 1
    input_limit = limits.input_max_tokens or (most_counted(context) if truncate else None)

    whole = prompter.encode(given, input_limit or context)
    if input_limit is not None and (whole is None or len(whole) > input_limit):
        raise too_long(input_limit, whole, " (the server's limit on input)")

    prompt = whole
    if whole is not None and len(whole) > longest_fit and truncate:
        room = _least(output_limit, max(1, context // 4)) or 0
        prompt = prompter.shorten(given, whole, context - room)
    if whole is None or prompt is None or len(prompt) > longest_fit:
        raise too_long(context, whole, ", for the prompt and the reply together")
    if not prompt:
        raise invalid("The prompt is empty", "prompt")

    max_tokens = _least(output_limit, context - len(prompt)) or 0
    reasoning = _least(options.reasoning_max_tokens, _asked_budget(given), limits.reasoning_max_tokens)
    response = _least(options.response_max_tokens, limits.response_max_tokens)
    min_tokens = max(options.min_tokens, limits.min_completion_tokens)
    if min_tokens > max_tokens:
        raise invalid(f"The reply must have at least {min_tokens} tokens, but may have only {max_tokens}", "min_tokens")
    return Admission(
        prompt=prompt,
        truncated_tokens=len(whole) - len(prompt),
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        reasoning_max_tokens=reasoning and min(reasoning, max_tokens),
        response_max_tokens=response and min(response, max_tokens),
    )


def most_counted(context: int) -> int:
    """Bounds the tokenising of input that need not fit: in counting tokens, and ahead of truncation."""
    return max(2 * context, 1 << 18)


def too_long(limit: int, prompt: list[int] | None, scope: str = "") -> ApiError:
    count = f"more than {limit}" if prompt is None else len(prompt)
    # Client libraries recognise an overflow by the first words.
    message = f"This model's maximum context length is {limit} tokens{scope}. Your prompt is too long: {count} tokens."
    return ApiError(400, message, "context_length_exceeded")


def _asked_budget(given: Input) -> int | None:
    if not isinstance(given, Chat):
        return None
    return 0 if thinks(given) is False else EFFORT_BUDGETS.get(given.effort)


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)

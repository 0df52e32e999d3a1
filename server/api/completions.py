"""/v1/completions"""

from itertools import accumulate
from typing import Annotated

from msgspec import Meta

from ...engine.protocol.messages import Logprob
from ...engine.protocol.request import TokenId
from ..errors import invalid
from ..output.deltas import Delta
from ..output.generation import Generation
from ..processing.task import MAX_CHOICES, Input, Json, RawText, Task
from .choices import LOWEST_LOGPROB, Alternatives, ChoicesBody, ChoicesWriter

CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionBody(ChoicesBody, frozen=True, kw_only=True):
    prompt: str | Annotated[list[TokenId | str | list[TokenId]], Meta(min_length=1)]
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    def task(self) -> Task:
        return Task(self._inputs(), self, self.n, self.logprobs, self.echo, self.constraint())

    def _inputs(self) -> list[Input]:
        items = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        ids = [item for item in items if isinstance(item, int)]
        if len(ids) == len(items):
            return [ids]
        if ids:
            raise invalid("A prompt is text or token ids, not a mixture", "prompt")
        if len(items) > MAX_CHOICES:
            raise invalid(f"There are {len(items)} prompts, and the limit is {MAX_CHOICES}", "prompt")
        prompts = [item for item in items if not isinstance(item, int)]
        return [RawText(item, self.add_special_tokens) if isinstance(item, str) else item for item in prompts]


class CompletionWriter(ChoicesWriter[CompletionBody]):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, generation: Generation, model: str) -> None:
        super().__init__(body, generation, model)
        self._offsets = [0] * len(generation.job.requests)  # of each choice's next token, in its text

    def choice(self, delta: Delta, first: bool) -> Json:
        vocabulary = self.generation.vocabulary
        prompt = self.generation.job.requests[delta.index].prompt if first and self.body.echo else []
        echoed = vocabulary.decode(prompt[vocabulary.bos_length(prompt) :]) if prompt else ""
        logprobs = None if self.body.logprobs is None else self._logprobs(delta, prompt, echoed)
        return {"text": echoed + delta.text(), "logprobs": logprobs}

    def _logprobs(self, delta: Delta, prompt: list[int], echoed: str) -> Json:
        tokens = prompt + delta.tokens
        # Nothing comes before the first token of a prompt, so it has no probability.
        scores = ([None, *(delta.prompt_logprobs or [])] if prompt else []) + (delta.logprobs or [])
        names = self.generation.vocabulary.token_names
        return {
            "tokens": [names[token] for token in tokens],
            "token_logprobs": [score and max(LOWEST_LOGPROB, score.value) for score in scores],
            "top_logprobs": [score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)],
            "text_offset": self._text_offsets(delta, prompt, echoed),
        }

    def _top(self, token: int, score: Logprob) -> dict[str, float]:
        names = self.generation.vocabulary.token_names
        pairs = zip([*score.top_ids, token], [*score.top_values, score.value], strict=True)
        return {names[token]: value if value > LOWEST_LOGPROB else LOWEST_LOGPROB for token, value in pairs}

    def _text_offsets(self, delta: Delta, prompt: list[int], echoed: str) -> list[int]:
        vocabulary = self.generation.vocabulary
        shown = vocabulary.text_bytes if self.body.skip_special_tokens else vocabulary.token_bytes
        pieces = [vocabulary.token_bytes[token] for token in prompt] + [shown[token] for token in delta.tokens]
        widths = [len(piece.translate(None, CONTINUATION_BYTES)) for piece in pieces]
        # What the tokenizer put before the prompt is not echoed, so it lies before offset 0.
        start = self._offsets[delta.index] + len(echoed) - sum(widths[: len(prompt)])
        *offsets, self._offsets[delta.index] = accumulate(widths, initial=start)
        return [max(0, offset) for offset in offsets]

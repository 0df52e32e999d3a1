"""The one way from a client's task to the requests that workers run."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError
from ...configs.limits import ServingLimitsConfig
from ...configs.tiling import read_tiling
from ...engine.protocol.keys import cache_scope
from ...engine.protocol.request import Request, Sampling, Thinking
from ..errors import invalid
from .grammars import Grammars
from .images import Images
from .limits import Admission, apply_limits, most_counted, too_long
from .prompts import Prompter
from .task import MAX_CHOICES, MAX_MESSAGES, MAX_PROMPT_LOGPROBS, Chat, Input, Options, Task, Toolbox
from .template import ChatTemplate
from .tools import ARGUMENTS_MARKER, ID_MARKER
from .vocabulary import Vocabulary

# The fields that a model's generation_config.json gives defaults for. Its lengths are not among them.
TUNABLE = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


@dataclass(frozen=True)
class Job:
    task: Task
    requests: list[Request]  # `task.n` in a row for each input
    prompt_tokens: int
    truncated_tokens: int


class DataProcessor:
    """Its methods block while they tokenise and read images, and are safe to call from several threads."""

    def __init__(
        self, checkpoint: Checkpoint, limits: ServingLimitsConfig, image_domains: Collection[str] = ()
    ) -> None:
        self.vocabulary = Vocabulary(checkpoint)
        self.tiling = read_tiling(checkpoint)
        self._images = Images(self.tiling, self.vocabulary, image_domains)
        template = ChatTemplate(checkpoint, self.vocabulary, takes_parts=self.tiling is not None)
        self.call_format = form = template.call_format
        self.call_bytes = self.vocabulary.bytes_showing({form.opening, form.closing, ARGUMENTS_MARKER, ID_MARKER})
        self._prompter = Prompter(self.vocabulary, template, self._images)
        self._grammars = Grammars(self.vocabulary, form)
        self._limits = limits
        self._defaults = _model_defaults(checkpoint)

    def prepare(self, task: Task, context: int, request_id: str = "", tenant: str = "") -> Job:
        """`context` is the most tokens that the workers hold for one request."""
        options = task.options
        self._check(task)
        inputs = [self._images.load(given, task.n) for given in task.inputs]
        admissions = [
            apply_limits(given, options, task.truncate, self._limits, context, self._prompter) for given in inputs
        ]
        prompt_tokens = sum(len(admission.prompt) for admission in admissions)
        if task.echo and task.logprobs is not None:
            _check_prompt_logprobs(prompt_tokens * task.n * (task.logprobs + 1))

        sampling = self._sampling(options)
        stop_ids = options.stop_token_ids + ([] if options.ignore_eos else self.vocabulary.eos_ids)
        constraint, scope = task.constraint or options.structured_outputs, cache_scope(tenant, options.cache_salt)
        requests = []
        for given, admission in zip(inputs, admissions, strict=True):
            self.check_ids(admission.prompt, "prompt")
            request = Request(
                id=request_id,
                prompt=admission.prompt,
                max_tokens=admission.max_tokens,
                min_tokens=admission.min_tokens,
                stop_ids=stop_ids,
                logprobs=task.logprobs,
                prompt_logprobs=task.logprobs if task.echo else None,
                thinking=self._thinking(admission),
                response_max_tokens=admission.response_max_tokens,
                grammar=self._grammars.build(constraint, toolbox_of(given), scope),
                cache_scope=scope,
                priority=options.priority,
                images=self._images.locate(given, admission.prompt),
            )
            requests += [replace(request, sampling=replace(sampling, choice=choice)) for choice in range(task.n)]
        return Job(task, requests, prompt_tokens, sum(admission.truncated_tokens for admission in admissions))

    def tokenize(self, given: Input, context: int) -> list[int]:
        """The prompt as it is before the serving limits, so that a client can see by how much it is over."""
        _check_input(given)
        limit = most_counted(context)
        tokens = self._prompter.encode(self._images.load(given), limit)
        if tokens is None or len(tokens) > limit:
            raise too_long(limit, tokens, " (the server's limit on counting)")
        return tokens

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        if tokens and (largest := max(tokens)) >= self.vocabulary.size:
            raise invalid(f"Token id {largest} in `{param}` is outside the vocabulary of {self.vocabulary.size}", param)

    def _check(self, task: Task) -> None:
        if (choices := len(task.inputs) * task.n) > MAX_CHOICES:
            raise invalid(f"Prompts times n is {choices}, and the limit is {MAX_CHOICES}", "prompt")
        if task.constraint and task.options.structured_outputs:
            raise invalid("Give either an output format or structured_outputs, not both", "structured_outputs")
        self.check_ids(task.options.logit_bias, "logit_bias")
        self.check_ids(task.options.stop_token_ids, "stop_token_ids")
        for given in task.inputs:
            _check_input(given)

    def _sampling(self, options: Options) -> Sampling:
        values = _tuning(self._defaults) | _tuning(options)
        values["top_k"] = max(0, values.get("top_k", 0))
        seed = secrets.randbits(63) if options.seed is None else options.seed % 2**63
        return msgspec.convert(values | {"logit_bias": options.logit_bias, "seed": seed}, Sampling)

    def _thinking(self, admission: Admission) -> Thinking | None:
        if (markers := self.vocabulary.thought_markers) is None:
            return None
        start, end = (self.vocabulary.added_ids[marker] for marker in markers)
        is_open = False
        for token in reversed(admission.prompt):
            if token == end:
                return None  # this turn's thought is over, as when a template turns thinking off
            is_open = token == start
            # A special token begins this turn, and what comes before it says nothing about the reply.
            if is_open or not self.vocabulary.text_bytes[token]:
                break
        return Thinking(start, end, [end], is_open, admission.reasoning_max_tokens)


def toolbox_of(given: Input) -> Toolbox:
    return given.toolbox if isinstance(given, Chat) else Toolbox()


def _check_input(given: Input) -> None:
    if not isinstance(given, Chat):
        return
    if len(given.messages) > MAX_MESSAGES:
        raise invalid(f"There are {len(given.messages)} messages, and the limit is {MAX_MESSAGES}", "messages")
    toolbox = given.toolbox
    names = {tool.name for tool in toolbox.tools}
    if len(names) < len(toolbox.tools):
        raise invalid("Two tools have the same name", "tools")
    if toolbox.choice == "required" and not names:
        raise invalid("tool_choice asks for a call, but there are no tools", "tool_choice")
    if toolbox.only is not None and toolbox.only not in names:
        raise invalid(f"tool_choice names `{toolbox.only}`, which is not one of the tools", "tool_choice")


def _check_prompt_logprobs(count: int) -> None:
    if count > MAX_PROMPT_LOGPROBS:
        raise invalid(f"echo would return {count} logprobs, and the limit is {MAX_PROMPT_LOGPROBS}", "logprobs")


def _tuning(options: Options) -> dict[str, float]:
    return {name: value for name in TUNABLE if (value := getattr(options, name)) is not None}


def _model_defaults(checkpoint: Checkpoint) -> Options:
    config = checkpoint.generation_config
    greedy = {"temperature": 0} if config.get("do_sample") is False else {}
    try:
        return msgspec.convert({name: config.get(name) for name in TUNABLE} | greedy, Options)
    except msgspec.ValidationError as error:
        raise StartupError(f"generation_config.json of {checkpoint.settings.model} is not usable: {error}") from None

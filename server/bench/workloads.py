"""What to send: the named workloads and traces, and the plan that each writes for one run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ...configs.sources import with_suggestion
from .errors import BenchError
from .text import Writer

TEMPERATURE = 0.8
MAX_USERS = 100_000
MAX_TOKENS = 2_000_000
STREAM_PROMPT_TOKENS = 60
# A server may treat a request for one token as scoring, and skip the path that real requests take.
SHORTEST_REPLY = 2

Users = Annotated[int, Meta(ge=1, le=MAX_USERS)]
Turns = Annotated[int, Meta(ge=1, le=1000)]
Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
PrefixTokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


@dataclass(frozen=True)
class Conversation:
    """One user, who arrives `at` seconds into the run and asks each question once the last is answered."""

    system: str
    questions: list[str]
    output_tokens: int
    at: float = 0
    temperature: float = TEMPERATURE


@dataclass(frozen=True)
class Plan:
    """The measured conversations, and any streams that run in the background for as long as they last."""

    conversations: list[Conversation]
    streams: list[Conversation]


def opening(writer: Writer, prefix_tokens: int) -> str:
    """A system prompt that no server has seen. One that has a length also pays for the chat template."""
    return writer.tag() + (" " + writer.passage(prefix_tokens - writer.ruler.overhead) if prefix_tokens else "")


def first_question(writer: Writer, tokens: int, prefix_tokens: int = 0) -> str:
    return writer.question(tokens if prefix_tokens else tokens - writer.ruler.overhead)


def lone_question(writer: Writer, input_tokens: int, output_tokens: int) -> Conversation:
    return Conversation(writer.tag(), [first_question(writer, input_tokens)], output_tokens)


class Sized(Struct, frozen=True, tag_field="kind", forbid_unknown_fields=True):
    users: Users
    input_tokens: Tokens
    output_tokens: Tokens

    def longest_prompt(self) -> int:
        return self.input_tokens


class Chat(Sized, frozen=True):
    """Users who arrive at once, or at `rate` a second. They share the system prompt if it has a length."""

    turns: Turns = 1
    prefix_tokens: PrefixTokens = 0
    rate: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None

    def longest_prompt(self) -> int:
        return self.prefix_tokens + self.input_tokens

    def plan(self, writer: Writer) -> Plan:
        shared, at, conversations = opening(writer, self.prefix_tokens), 0.0, []
        for _ in range(self.users):
            questions = [first_question(writer, self.input_tokens, self.prefix_tokens)]
            questions += [writer.question(self.input_tokens) for _ in range(self.turns - 1)]
            system = shared if self.prefix_tokens else writer.tag()
            conversations.append(Conversation(system, questions, self.output_tokens, at))
            at += writer.random.expovariate(self.rate) if self.rate else 0
        return Plan(conversations, [])


class Edit(Sized, frozen=True):
    """Users who each have a passage of `input_tokens` repeated with a small change, greedily."""

    def plan(self, writer: Writer) -> Plan:
        edits = [
            Conversation(writer.tag(), [writer.edit(self.input_tokens)], self.output_tokens, temperature=0)
            for _ in range(self.users)
        ]
        return Plan(edits, [])


class Interference(Sized, frozen=True):
    """`users` streams of at most `output_tokens`, while `turns` prompts of `input_tokens` arrive one by one."""

    turns: Turns

    def plan(self, writer: Writer) -> Plan:
        return Plan(
            [lone_question(writer, self.input_tokens, SHORTEST_REPLY) for _ in range(self.turns)],
            [lone_question(writer, STREAM_PROMPT_TOKENS, self.output_tokens) for _ in range(self.users)],
        )


class TraceLine(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    output_tokens: Tokens
    at: Annotated[float, Meta(ge=0, le=7 * 86400)] = 0
    input_tokens: Tokens | None = None
    prompt: str | None = None
    prefix: str = ""
    prefix_tokens: PrefixTokens = 0

    def __post_init__(self) -> None:
        if (self.input_tokens is None) == (self.prompt is None):
            raise ValueError("give either input_tokens or prompt")
        if self.prefix and not self.prefix_tokens:
            raise ValueError("prefix needs prefix_tokens")


class Trace(Struct, frozen=True, tag_field="kind"):
    lines: tuple[TraceLine, ...]

    def longest_prompt(self) -> int:
        return max(line.prefix_tokens + (line.input_tokens or 0) for line in self.lines)

    def plan(self, writer: Writer) -> Plan:
        prefixes = dict.fromkeys((line.prefix, line.prefix_tokens) for line in self.lines if line.prefix_tokens)
        shared = {(name, tokens): opening(writer, tokens) for name, tokens in prefixes}
        conversations = []
        for line in self.lines:
            system = shared.get((line.prefix, line.prefix_tokens)) or writer.tag()
            question = (
                first_question(writer, line.input_tokens, line.prefix_tokens) if line.input_tokens else line.prompt
            )
            conversations.append(Conversation(system, [question or ""], line.output_tokens, line.at))
        return Plan(conversations, [])


Workload = Chat | Edit | Interference | Trace

WORKLOADS: dict[str, Chat | Edit | Interference] = {
    "chat": Chat(users=16, input_tokens=250, output_tokens=128),
    "agents": Chat(users=8, input_tokens=60, output_tokens=48, turns=2, prefix_tokens=1500),
    "prefill": Chat(users=1, input_tokens=2000, output_tokens=SHORTEST_REPLY),
    "single": Chat(users=1, input_tokens=60, output_tokens=128),
    "interference": Interference(users=4, input_tokens=2000, output_tokens=4000, turns=3),
    "edit": Edit(users=1, input_tokens=400, output_tokens=400),
    "crowd": Chat(users=64, input_tokens=250, output_tokens=128),
    "long": Chat(users=1, input_tokens=8000, output_tokens=SHORTEST_REPLY),
    "poisson": Chat(users=32, input_tokens=250, output_tokens=128, rate=1.0),
}


def resized(name: str, sizes: dict[str, float]) -> Workload:
    """The named workload with some fields replaced. A field that it lacks is refused."""
    try:
        return msgspec.convert(msgspec.to_builtins(WORKLOADS[name]) | sizes, type(WORKLOADS[name]))
    except msgspec.ValidationError as error:
        raise BenchError(f"workload {name} cannot take these sizes: {error}") from error


def read_trace(path: Path) -> Trace:
    lines = []
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BenchError(f"{path} is not UTF-8 text: {error}") from error
    for number, line in enumerate(text.split("\n"), 1):
        try:
            lines += [msgspec.json.decode(line, type=TraceLine)] if line.strip() else []
        except msgspec.DecodeError as error:
            raise BenchError(f"{path}, line {number}: {with_suggestion(error, TraceLine.__struct_fields__)}") from error
    if not 1 <= len(lines) <= MAX_USERS:
        raise BenchError(f"{path} has {len(lines)} requests; a trace takes 1 to {MAX_USERS:,}")
    return Trace(tuple(lines))

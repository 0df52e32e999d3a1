"""/v1/chat/completions"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...engine.protocol.messages import Logprob
from ...engine.protocol.request import Count
from ..errors import invalid, unsupported
from ..output.deltas import Delta, joined
from ..output.generation import Generation
from ..processing.task import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Call,
    Chat,
    Effort,
    Json,
    Message,
    Task,
    Tool,
    Toolbox,
    ToolName,
)
from .bodies import Content, content_of
from .choices import LOWEST_LOGPROB, Alternatives, ChoicesBody, ChoicesWriter
from .writer import new_id


class CalledFunction(Struct, frozen=True):
    name: str
    arguments: str | Json | None = None


class ToolCall(Struct, frozen=True):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct, frozen=True, gc=False):
    """Keys that are not listed here are what SDKs keep for themselves."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], Meta(max_length=MAX_PARTS)] | None = None
    tool_call_id: str | None = None
    audio: Json | None = None
    function_call: Json | None = None
    text: Any = None  # this and `parts` are where other APIs keep the content
    parts: Any = None

    def message(self) -> Message:
        if self.audio or self.function_call:
            raise unsupported("A message with `audio` or `function_call`", "messages")
        if self.content is None and not self.tool_calls and (self.text or self.parts):
            raise invalid("A message's text goes in `content`", "messages")
        calls, (text, images) = self.tool_calls or [], content_of(self.content, "messages")
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=text or self.refusal or "",
            name=self.name,
            reasoning=self.reasoning_content or self.reasoning,
            calls=tuple(Call(call.id or "", call.function.name, call.function.arguments or {}) for call in calls),
            call_id=self.tool_call_id,
            images=images,
        )


class Function(Struct, frozen=True):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    input_schema: Json | None = None

    def tool(self) -> Tool:
        if self.input_schema and not self.parameters:
            raise invalid("A function's schema goes in `parameters`, not `input_schema`", "tools")
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class ChatTool(Struct, frozen=True):
    """Also the shape of a `tool_choice` that names one."""

    function: Function
    type: Literal["function"] | None = None


class ChatBody(ChoicesBody, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | ChatTool = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def task(self) -> Task:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message rules out add_generation_prompt", "continue_final_message")
        unprompted = "closed" if self.add_generation_prompt is False else "new_turn"
        chat = Chat(
            messages=[message.message() for message in self.messages],
            toolbox=self._toolbox(),
            ending="continue" if self.continue_final_message else unprompted,
            effort=self.reasoning_effort,
            enable_thinking=self.enable_thinking,
            template_kwargs=self.chat_template_kwargs,
        )
        options = self if self.max_completion_tokens is None else replace(self, max_tokens=self.max_completion_tokens)
        logprobs = self.top_logprobs if self.logprobs else None
        return Task([chat], options, self.n, logprobs, constraint=self.constraint())

    def _toolbox(self) -> Toolbox:
        tools = [tool.function.tool() for tool in self.tools]
        if isinstance(self.tool_choice, str):
            return Toolbox(tools, self.tool_choice, parallel=self.parallel_tool_calls)
        return Toolbox(tools, "required", only=self.tool_choice.function.name)


class Scored(Struct, frozen=True, omit_defaults=True, gc=False):
    """A reply may hold a million. As dictionaries, they would keep the garbage collector busy."""

    token: str
    logprob: float
    bytes: tuple[int, ...]
    top_logprobs: "list[Scored] | None" = None  # None in an alternative


class ChatWriter(ChoicesWriter[ChatBody]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, generation: Generation, model: str) -> None:
        super().__init__(body, generation, model)
        self._calls = [0] * body.n

    def choice(self, delta: Delta, first: bool) -> Json:
        message: Json = {"role": "assistant", "content": ""} if first else {}
        for piece in delta.pieces if len(delta.pieces) == 1 else joined(delta.pieces):
            if piece.kind == "text":
                message["content"] = message.get("content", "") + piece.text
            elif piece.kind == "thought":
                message["reasoning_content"] = message["reasoning"] = piece.text
            elif piece.kind == "call":
                call = {"id": new_id("call_"), "type": "function", "function": {"name": piece.text, "arguments": ""}}
                message.setdefault("tool_calls", []).append(self._numbered(call, self._calls[delta.index]))
                self._calls[delta.index] += 1
            else:
                continued = self._numbered({"function": {}}, self._calls[delta.index] - 1)
                message.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] = piece.text
        if first and "tool_calls" in message:
            message["content"] = message["content"] or None
        logprobs = self._logprobs(delta) if self.body.logprobs else None
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _numbered(self, call: Json, index: int) -> Json:
        return {"index": index, **call} if self.body.stream else call

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": [self._scored(*pair) for pair in zip(delta.tokens, delta.logprobs or [], strict=True)]}

    def _scored(self, token: int, score: Logprob) -> Scored:
        names, raw = self.generation.vocabulary.token_names, self.generation.vocabulary.token_bytes
        chosen, *top = [
            Scored(names[token], value if value > LOWEST_LOGPROB else LOWEST_LOGPROB, tuple(raw[token]))
            for token, value in zip([token, *score.top_ids], [score.value, *score.top_values], strict=True)
        ]
        return replace(chosen, top_logprobs=top)

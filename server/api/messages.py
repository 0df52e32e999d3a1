"""Anthropic's /v1/messages."""

from typing import Annotated, Literal

import pydantic_core
from msgspec import Meta, Struct
from msgspec.structs import replace

from ...engine.protocol.request import Count
from ..errors import ApiError, invalid, unsupported
from ..processing.task import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Call,
    Chat,
    Effort,
    Json,
    Message,
    Stops,
    Task,
    Tool,
    Toolbox,
    ToolName,
)
from .bodies import Body, Content, Part, content_of, text_of
from .formats import ResponseFormat
from .writer import Block, BlockWriter, named_event

BLOCK_TYPES = {"text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class InputBlock(Part, frozen=True, gc=True):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: Content = None
    is_error: bool | None = None

    def result(self) -> Message:
        text, images = content_of(self.content, "messages")
        return Message("tool", f"Error: {text}" if self.is_error else text, call_id=self.tool_use_id, images=images)

    def call(self) -> Call:
        return Call(self.id or "", self.name or "", self.input or {})


class Turn(Struct, frozen=True, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[InputBlock], Meta(max_length=MAX_PARTS)]

    def messages(self) -> list[Message]:
        """Tool results are blocks of a user's turn here, and messages of their own in a template."""
        if isinstance(self.content, str):
            return [Message(self.role, self.content)]
        blocks = self.content
        if unknown := {block.type for block in blocks} - BLOCK_TYPES:
            raise unsupported(f"A block of type `{min(unknown)}`", "messages")
        results = [block.result() for block in blocks if block.type == "tool_result"]
        text, images = content_of([block for block in blocks if block.type in ("text", "image")], "messages")
        rest = Message(
            self.role,
            text,
            images=images,
            reasoning="\n".join(block.thinking or "" for block in blocks if block.type == "thinking") or None,
            calls=tuple(block.call() for block in blocks if block.type == "tool_use"),
        )
        return results if results and len(results) == len(blocks) else [*results, rest]


class CustomTool(Struct, frozen=True):
    name: ToolName
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    parameters: Json | None = None

    def tool(self) -> Tool:
        if self.parameters and not self.input_schema:
            raise invalid("A tool's schema goes in `input_schema`, not `parameters`", "tools")
        return Tool(self.name, self.description, self.input_schema, bool(self.strict))


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputConfig(Struct, frozen=True, forbid_unknown_fields=True):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class MessagesBody(Body, frozen=True, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Content = None
    stop_sequences: Stops = []
    tools: Annotated[list[CustomTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}

    def task(self) -> Task:
        if self.stop and self.stop_sequences:
            raise invalid("Give either stop or stop_sequences, not both", "stop")
        messages = [Message("system", text_of(self.system, "system"))] if self.system else []
        messages += [message for turn in self.messages for message in turn.messages()]
        chat = Chat(
            messages,
            self._toolbox(),
            ending="continue" if messages[-1].role == "assistant" else "new_turn",
            effort=self.output_config.effort,
            enable_thinking=self.thinking and self.thinking.type != "disabled",
            template_kwargs=self.chat_template_kwargs,
        )
        options = replace(self, stop=self.stop or self.stop_sequences)
        if self.thinking and self.thinking.budget_tokens is not None:
            options = replace(options, reasoning_max_tokens=self.thinking.budget_tokens)
        output_format = self.output_config.format
        return Task([chat], options, constraint=output_format and output_format.constraint())

    def _toolbox(self) -> Toolbox:
        tools = [tool.tool() for tool in self.tools]
        choice = self.tool_choice
        if choice.type == "tool":
            return Toolbox(tools, "required", only=choice.name)
        mode = "required" if choice.type == "any" else choice.type
        serial = choice.disable_parallel_tool_use
        return Toolbox(tools, mode, parallel=None if serial is None else not serial)


class MessagesWriter(BlockWriter[MessagesBody]):
    id_prefix = "msg_"

    def opening(self) -> bytes:
        return named_event({"type": "message_start", "message": self.reply()})

    def open_block(self) -> bytes:
        return self._block_event("content_block_start", content_block=_content(self.blocks[-1]))

    def add_to_block(self, text: str) -> bytes:
        kind, key = DELTAS[self.blocks[-1].kind]
        return self._block_event("content_block_delta", delta={"type": kind, key: text})

    def close_block(self) -> bytes:
        return self._block_event("content_block_stop")

    def closing(self) -> bytes:
        last = self.close_block() if self.blocks else b""
        ending = named_event({"type": "message_delta", "delta": self._stop(), "usage": self._usage()})
        return last + ending + named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return named_event(error.for_anthropic())

    def reply(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [_content(block) for block in self.blocks], **self._stop(), "usage": self._usage()}

    def _block_event(self, event: str, **fields: Json) -> bytes:
        return named_event({"type": event, "index": len(self.blocks) - 1, **fields})

    def _stop(self) -> Json:
        reason = "stop_sequence" if self.last.stop else STOP_REASONS[self.last.ending]
        return {"stop_reason": reason, "stop_sequence": self.last.stop}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            # Anthropic counts cached tokens beside the input, where OpenAI counts them within it.
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            **self.truncation(),
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": _input(block.text)}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Json:
    """Of a call that was cut short, the arguments that are whole: what Anthropic's SDK makes of the same stream."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}

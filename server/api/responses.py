"""/v1/responses, without its stored state."""

from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...engine.protocol.request import Count
from ..errors import ApiError, invalid, unsupported
from ..output.generation import Generation
from ..processing.task import MAX_MESSAGES, MAX_TOOLS, Call, Chat, Effort, Json, Message, Task, Toolbox
from .bodies import Body, Content, content_of, text_of
from .chat import Function
from .formats import ResponseFormat
from .writer import Block, BlockWriter, named_event

DELTA_EVENTS = {
    "thought": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class Item(Struct, frozen=True, gc=False):
    """One struct for every type, because a message may leave `type` out."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content = None
    tool_calls: Any = None

    def message(self) -> Message:
        match self.type:
            case "reasoning":
                return Message("assistant", "", reasoning=text_of(self.content or self.summary, "input"))
            case "function_call":
                call = Call(self.call_id or "", self.name or "", self.arguments or "")
                return Message("assistant", "", calls=(call,))
            case "function_call_output":
                text, images = content_of(self.output, "input")
                return Message("tool", text, call_id=self.call_id, images=images)
        if self.role is None:
            raise invalid("A message needs a role", "input")
        if self.tool_calls:
            raise invalid("Give each of a message's `tool_calls` as an item of type `function_call`", "input")
        text, images = content_of(self.content, "input")
        return Message("system" if self.role == "developer" else self.role, text, images=images)


class FunctionTool(Function, frozen=True, tag="function"):
    """Also the shape of a `tool_choice` that names one."""


class Reasoning(Struct, frozen=True, forbid_unknown_fields=True):
    effort: Effort | None = None
    summary: str | None = None  # the reply holds the thought itself, which leaves nothing to summarise


class TextOptions(Struct, frozen=True, forbid_unknown_fields=True):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(Body, frozen=True, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] | None = None
    include: Annotated[list[str], Meta(max_length=64)] = []
    chat_template_kwargs: Json = {}

    def task(self) -> Task:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("Including logprobs", "include")
        chat = Chat(
            self._messages(), self._toolbox(), effort=self.reasoning.effort, template_kwargs=self.chat_template_kwargs
        )
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        return Task(
            [chat],
            replace(self, max_tokens=limit),
            constraint=self.text.format and self.text.format.constraint(),
            truncate=self.truncation and self.truncation == "auto",
        )

    def _messages(self) -> list[Message]:
        """A thought, the text and the calls of one turn are separate items here, and one message in a template."""
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for role, run in groupby((item.message() for item in items), lambda message: message.role):
            parts = list(run)
            messages += [_one_turn(parts)] if role == "assistant" else parts
        return messages

    def _toolbox(self) -> Toolbox:
        tools = [tool.tool() for tool in self.tools]
        if isinstance(self.tool_choice, str):
            return Toolbox(tools, self.tool_choice, parallel=self.parallel_tool_calls)
        return Toolbox(tools, "required", only=self.tool_choice.name)


class ResponsesWriter(BlockWriter[ResponsesBody]):
    id_prefix = "resp_"

    def __init__(self, body: ResponsesBody, generation: Generation, model: str) -> None:
        super().__init__(body, generation, model)
        self._sequence = -1

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(f"response.{name}", response=response) for name in ("created", "in_progress"))

    def open_block(self) -> bytes:
        block = self.blocks[-1]
        empty = {} if block.kind == "call" else {"content": []}
        added = self._item_event("response.output_item.added", _item(block, "in_progress") | empty)
        if block.kind == "call":
            return added
        return added + self._block_event("response.content_part.added", part=_part(block))

    def add_to_block(self, text: str) -> bytes:
        return self._text_event("delta", delta=text)

    def close_block(self, status: str = "completed") -> bytes:
        block = self.blocks[-1]
        if block.kind == "call":
            done = self._text_event("done", name=block.name, arguments=block.text)
        else:
            done = self._text_event("done", text=block.text)
            done += self._block_event("response.content_part.done", part=_part(block))
        return done + self._item_event("response.output_item.done", _item(block, status))

    def closing(self) -> bytes:
        last = self.close_block(self._status()) if self.blocks else b""
        return last + self._event(f"response.{self._status()}", response=self.reply())

    def failure(self, error: ApiError) -> bytes:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        return self._event("response.failed", response=self._response("failed") | {"error": cause})

    def reply(self) -> Json:
        status, usage = self._status(), self.generation.usage
        return self._response(status) | {
            "output": [_item(block, status if block is self.blocks[-1] else "completed") for block in self.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                **self.truncation(),
            },
        }

    def _status(self) -> str:
        return "incomplete" if self.last.ending == "length" else "completed"

    def _response(self, status: str) -> Json:
        body, request = self.body, self.generation.job.requests[0]
        choice = body.tool_choice
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "output": [],
            "instructions": body.instructions,
            "max_output_tokens": request.max_tokens,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "tools": body.tools,
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.name},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
        }

    def _text_event(self, stage: str, **fields: Any) -> bytes:
        kind = self.blocks[-1].kind
        if kind == "text":
            fields["logprobs"] = []
        return self._block_event(f"{DELTA_EVENTS[kind]}.{stage}", **fields)

    def _block_event(self, event: str, /, **fields: Any) -> bytes:
        block = self.blocks[-1]
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(event, item_id=_item_id(block), output_index=len(self.blocks) - 1, **fields)

    def _item_event(self, event: str, item: Json) -> bytes:
        return self._event(event, output_index=len(self.blocks) - 1, item=item)

    def _event(self, event: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return named_event({"type": event, "sequence_number": self._sequence, **fields})


def _one_turn(parts: list[Message]) -> Message:
    return Message(
        "assistant",
        "\n".join(part.content for part in parts if part.content),
        reasoning="\n".join(part.reasoning for part in parts if part.reasoning) or None,
        calls=tuple(call for part in parts for call in part.calls),
        images=tuple(image for part in parts for image in part.images),
    )


def _item(block: Block, status: str) -> Json:
    item = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return item | {"type": "function_call", **call}
    if block.kind == "thought":
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _item_id(block: Block) -> str:
    return {"thought": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

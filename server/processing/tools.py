"""The ways in which models write tool calls, and how to teach one to a model whose template has none."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

import msgspec

from .task import Call, Json, Message, Tool, Toolbox


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, a body and `closing`. With no `opening`, calls can only start a reply."""

    opening: str = ""
    closing: str = ""
    body: Literal["object", "array", "named"] = "object"  # {"name": …}, [{"name": …}, …] or name[ARGS]{…}
    arguments_key: str = "arguments"
    id_length: int | None = None  # of the call ids that the template insists on
    parallel: bool = True  # whether a reply may hold several calls, unless the client says
    trained: bool = True  # or else every call needs a grammar to come out well-formed

    def allows_parallel(self, toolbox: Toolbox) -> bool:
        return toolbox.only is None and (self.parallel if toolbox.parallel is None else toolbox.parallel)

    def call_id(self, given: str) -> str:
        return hashlib.sha256(given.encode()).hexdigest()[: self.id_length] if self.id_length else given


ARGUMENTS_MARKER = "[ARGS]"
ID_MARKER = "[CALL_ID]"
# Qwen's XML calls have the same frame, and the parser tells the two bodies apart by their first character.
HERMES = CallFormat("<tool_call>", "</tool_call>")
# A model that was not trained to call tools does not know when to stop calling them.
GENERIC = replace(HERMES, parallel=False, trained=False)
LLAMA = CallFormat(arguments_key="parameters", parallel=False)  # its template takes one call per message
MISTRAL_ARRAY = CallFormat("[TOOL_CALLS]", body="array", id_length=9)
MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", body="named", id_length=9)

# Small models copy the example, so it names a real tool; and they call again unless a result says what to do next.
INSTRUCTIONS = """You are a helpful assistant with access to these tools:
<tools>
{tools}
</tools>

When a tool can help with the request, call it by writing its name and arguments as JSON:
<tool_call>
{{"name": "{name}", "arguments": {{{arguments}}}}}
</tool_call>
Otherwise, answer directly."""
AFTER_RESULTS = "If that is enough, now answer in plain words."


def recognise(template: str) -> CallFormat | None:
    """None for a template that ignores tools, or writes calls in a form that we cannot read back."""
    if "tools" not in template:
        return None
    if MISTRAL_ARRAY.opening in template:
        return MISTRAL_NAMED if ARGUMENTS_MARKER in template else MISTRAL_ARRAY
    if HERMES.opening in template:
        return HERMES
    if "ipython" in template and '"parameters"' in template:
        return LLAMA
    return None


def definition(tool: Tool) -> Json:
    """In OpenAI's shape, which is what templates expect."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def spell_out(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """The same conversation with tools, calls and results as plain text in the Hermes format."""
    plain: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = [f"<tool_response>\n{m.content}\n</tool_response>" for m in group]
            plain.append(Message("user", _lines([*results, AFTER_RESULTS])))
        else:
            plain += [replace(m, content=_lines([m.content, *map(_written, m.calls)]), calls=()) for m in group]
    if not tools:
        return plain
    instructions = _instructions(tools)
    if plain[0].role == "system":
        return [replace(plain[0], content=f"{plain[0].content}\n\n{instructions}"), *plain[1:]]
    return [Message("system", instructions), *plain]


def parsed_arguments(call: Call) -> Json:
    """Templates want an object, so arguments that are not one, because a reply was cut short, go inside one."""
    if not isinstance(call.arguments, str):
        return call.arguments
    try:
        return msgspec.json.decode(call.arguments or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {"unparsed": call.arguments}


def _instructions(tools: list[Tool]) -> str:
    listed = _lines(json.dumps(definition(tool)["function"], ensure_ascii=False) for tool in tools)
    properties = (tools[0].parameters or {}).get("properties")
    keys = properties if isinstance(properties, dict) else ()
    return INSTRUCTIONS.format(tools=listed, name=tools[0].name, arguments=", ".join(f'"{key}": ...' for key in keys))


def _written(call: Call) -> str:
    body = json.dumps({"name": call.name, "arguments": parsed_arguments(call)}, ensure_ascii=False)
    return _lines([HERMES.opening, body, HERMES.closing])


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(text for text in texts if text)

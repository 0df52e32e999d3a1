"""Builds the llguidance grammar that makes an answer match a constraint, or be well-formed tool calls."""

import json
import re
from dataclasses import replace

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ..errors import invalid
from .grammar_check import GrammarCheck
from .schemas import narrowed
from .task import Constraint, Json, Tool, Toolbox
from .tools import ARGUMENTS_MARKER, CallFormat
from .vocabulary import Vocabulary

MAX_CONSTRAINED_CALLS = 32
OUR_LINES = re.compile(r"at \d+\(\d+\): |\n *\d+ \| .*", re.DOTALL)


class Grammars:
    def __init__(self, vocabulary: Vocabulary, call_format: CallFormat) -> None:
        self._vocabulary = vocabulary
        self._format = call_format
        self._check = GrammarCheck(vocabulary.for_grammars, vocabulary.file)

    def build(self, constraint: Constraint | None, toolbox: Toolbox, scope: bytes) -> str | None:
        """Compiles the grammar once here, so that a bad one is refused before any worker sees it."""
        tools = [tool for tool in toolbox.offered if toolbox.only in (None, tool.name)]
        promised = toolbox.choice == "required" or constraint is not None or any(tool.strict for tool in tools)
        if not promised and (self._format.trained or not tools):
            return None
        parts = self._parts(constraint, tools, toolbox)
        if not (problem := self._check.problem(grammar := _joined(parts), scope)):
            return grammar
        if not promised:  # calls still name a tool and parse
            return _joined(self._parts(None, [replace(tool, parameters={"type": "object"}) for tool in tools], toolbox))
        what, param = ("output format", "response_format") if "answer" in parts else ("tools' schemas", "tools")
        if constraint is None or constraint.grammar is None:  # the client did not write the lines that are quoted
            problem = OUR_LINES.sub("", problem).strip()
        raise invalid(f"Cannot enforce the {what}: {problem}", param)

    def _parts(self, constraint: Constraint | None, tools: list[Tool], toolbox: Toolbox) -> dict[str, str]:
        """Lark grammars by name. The first is the whole, and may refer to the other."""
        if toolbox.choice == "required":
            return {"calls": self._calls(tools, toolbox, "start: opening calls")}
        if constraint is None:
            return {"calls": self._calls(tools, toolbox, self._text_or_calls())}
        calls = {"calls": self._calls(tools, toolbox, "start: opening calls | @answer")} if tools else {}
        return calls | {"answer": _lark(constraint)}

    def _calls(self, tools: list[Tool], toolbox: Toolbox, start: str) -> str:
        """Adds to `start` the rules `opening`, for the first call's marker, and `calls`, for all that follows it."""
        form = self._format
        if form.body == "array":
            first, further, end = '" "? "[" call', '", " call', '"]"'
        elif form.closing:
            first = f'"\\n" call "\\n" {self._marker(form.closing)}'
            further, end = f'"\\n" opening {first}', ""
        else:
            first, further, end = "call", "opening call" if form.opening else '"; " call', ""
        more = f"({further}){{0,{MAX_CONSTRAINED_CALLS - 1}}}" if form.allows_parallel(toolbox) else ""
        rules = [start, f"opening: {self._marker(form.opening)}", f"calls: {first} {more} {end}"]
        rules.append("call: " + " | ".join(f"tool_{number}" for number in range(len(tools))))
        rules += [f"tool_{number}: {self._call(tool)}" for number, tool in enumerate(tools)]
        return "\n".join(rules)

    def _call(self, tool: Tool) -> str:
        arguments = _json_rule(_arguments_schema(tool), lenient=not tool.strict)
        if self._format.body == "named":
            return f"{json.dumps(tool.name)} {self._marker(ARGUMENTS_MARKER)} {arguments}"
        head = f'{{"name": "{tool.name}", "{self._format.arguments_key}": '
        return f'{json.dumps(head)} {arguments} "}}"'

    def _text_or_calls(self) -> str:
        opening = self._format.opening
        if not opening:
            return r"start: calls | /\s*[^{\s](?s:.*)/"
        if self._is_one_token(opening):
            return "start: TEXT? (opening calls)?\nTEXT: /(?s:.+)/"
        return f"start: TEXT | text calls\ntext[lazy]: TEXT {json.dumps(opening)}\nTEXT: /(?s:.*)/"

    def _marker(self, text: str) -> str:
        return f"<[{self._vocabulary.added_ids[text]}]>" if self._is_one_token(text) else json.dumps(text)

    def _is_one_token(self, text: str) -> bool:
        """llguidance matches the tokens that it counts as special by id, and never by their text."""
        token = self._vocabulary.added_ids.get(text)
        return token is not None and self._vocabulary.for_grammars.is_special_token(token)


def _joined(parts: dict[str, str]) -> str:
    return json.dumps({"grammars": [{"name": name, "lark_grammar": lark} for name, lark in parts.items()]})


def _lark(constraint: Constraint) -> str:
    if sum(field not in (None, False) for field in msgspec.structs.astuple(constraint)) != 1:
        raise invalid("Give exactly one of json, json_object, regex, choice and grammar", "structured_outputs")
    try:
        if constraint.grammar is not None:
            return any_to_lark(constraint.grammar)
        if isinstance(constraint.json, str):
            return "start: " + _json_rule(msgspec.json.decode(constraint.json, type=Json))
    except Exception as error:  # llguidance's GBNF reader raises nothing narrower
        raise invalid(f"Cannot read the output format: {error}", "structured_outputs") from None
    if constraint.regex is not None:
        return f"start: /{regex_to_lark(constraint.regex, use_ascii='d')}/"
    if constraint.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(
            json.dumps(text, ensure_ascii=False) for text in constraint.choice
        )
    return "start: " + _json_rule({"type": "object"} if constraint.json is None else constraint.json)


def _json_rule(schema: Json, lenient: bool = False) -> str:
    return "%json " + json.dumps(narrowed(schema, lenient))


def _arguments_schema(tool: Tool) -> Json:
    schema: Json = {"type": "object"} | (tool.parameters or {"properties": {}})
    return {"additionalProperties": False} | schema if schema.get("properties") == {} else schema

"""Picks tool calls out of an answer while it is being written.

This is a recursive-descent parser whose rules are generators: a bare `yield` waits for more text. Whatever it reads
of a call is held until the call names a known tool, and turns back into text if it never does.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import msgspec

from ..processing.task import Toolbox
from ..processing.tools import ARGUMENTS_MARKER, ID_MARKER, CallFormat
from .arguments import allowed_types
from .deltas import Piece
from .markers import Markers

T = TypeVar("T")
Rule = Generator[None, None, T]
Sink = Callable[[str], object]

WORD = re.compile(r"[\w.:-]*")
SPACE = re.compile(r"\s*")
VALUE_ENDS = ["\n</parameter>", "</parameter>"]
VALUE_END = Markers(VALUE_ENDS)
NULLS = tuple(word + end for word in ("None", "null") for end in VALUE_ENDS)
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class CallParser:
    def __init__(self, form: CallFormat, toolbox: Toolbox) -> None:
        self._format = form
        self._tools = {tool.name: tool for tool in toolbox.offered}
        self._parallel = form.allows_parallel(toolbox)
        self._unread = ""
        self._held: list[str] = []
        self._blank: str | None = ""  # whitespace that is dropped if a call comes next; None once there is text
        self._pieces: list[Piece] = []
        self._rule = self._answer()
        self.calls = 0
        self.in_call = False

    @property
    def satisfied(self) -> bool:
        """Whether the one call that the client allows has been made."""
        return not self._parallel and self.calls > 0 and not self.in_call

    def feed(self, text: str) -> list[Piece]:
        self._unread += text
        next(self._rule, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def flush(self) -> list[Piece]:
        """The text that was held back in case it began a call."""
        rest = (self._blank or "") + "".join(self._held) + self._unread
        return [Piece("text", rest)] if rest and (self._blank is None or not self.calls) and not self.in_call else []

    def _answer(self) -> Rule[None]:
        opening = Markers([self._format.opening])
        if not opening:
            yield from self._json_calls()
        while not self.satisfied:
            self._say("".join(self._held))
            self._held = []
            self._held = [(yield from self._until(opening, self._say))]
            if (yield from self._body()):
                yield from self._accept(self._format.closing)
                self._held = []

    def _body(self) -> Rule[bool]:
        if (yield from self._accept("<function=")):
            return (yield from self._xml_call())
        if (yield from self._accept("[")):
            return (yield from self._json_calls()) and (yield from self._accept("]"))
        if (yield from self._peek()) == "{":
            return (yield from self._json_calls())
        return (yield from self._named_call())

    def _json_calls(self) -> Rule[bool]:
        before = self.calls
        while not self.satisfied and (yield from self._peek()) == "{" and (yield from self._json_call()):
            if not (yield from self._accept(",")):
                yield from self._accept(";")
        return self.calls > before

    def _json_call(self) -> Rule[bool]:
        """Streams the arguments if the name comes first. Otherwise it waits for the whole object."""
        start = len(self._held)
        if (
            (yield from self._accept("{", '"name"', ":", '"'))
            and (name := (yield from self._span(WORD))) in self._tools
            and (yield from self._accept('"', ","))
            and ((yield from self._accept('"arguments"', ":")) or (yield from self._accept('"parameters"', ":")))
            and (yield from self._peek()) == "{"
        ):
            self._begin(name)
            yield from self._object(self._argue)
            self.in_call = False
            yield from self._object(lambda _: None, depth=1)
            return True
        self._unread = "".join(self._held[start:]) + self._unread
        del self._held[start:]
        yield from self._object(self._held.append)
        name, arguments = _named(_json_value("".join(self._held[start:])))
        if name not in self._tools:
            return False
        self._begin(name)
        self._argue(arguments if isinstance(arguments, str) else _dump(arguments))
        self.in_call = False
        return True

    def _named_call(self) -> Rule[bool]:
        name = yield from self._span(WORD)
        if (yield from self._accept(ID_MARKER)):
            yield from self._span(WORD)
        yield from self._accept(ARGUMENTS_MARKER)
        if name not in self._tools or (yield from self._peek()) != "{":
            return False
        self._begin(name)
        yield from self._object(self._argue)
        self.in_call = False
        return True

    def _xml_call(self) -> Rule[bool]:
        name = yield from self._span(WORD)
        if name not in self._tools or not (yield from self._accept(">")):
            return False
        self._begin(name)
        self._argue("{")
        separator = ""
        while (yield from self._accept("<parameter=")):
            key = yield from self._text_until(Markers([">"]))
            self._argue(f"{separator}{_dump(key)}: ")
            yield from self._xml_value(allowed_types(self._tools[name].parameters or {}, key))
            separator = ", "
        yield from self._accept("</function>")
        self._argue("}")
        self.in_call = False
        return True

    def _xml_value(self, types: set[str]) -> Rule[None]:
        """XML values carry no type, so the tool's schema decides whether `1` is a number."""
        while not self._unread:
            yield
        self._unread = self._unread.removeprefix("\n")
        nulls = NULLS if "null" in types else ()
        while any(null.startswith(self._unread) and null != self._unread for null in nulls):
            yield
        if types - {"null"} == {"string"} and not self._unread.startswith(nulls):
            self._argue('"')
            yield from self._until(VALUE_END, lambda text: self._argue(_dump(text)[1:-1]))
            self._argue('"')
        else:
            self._argue(_dump(_json_value((yield from self._text_until(VALUE_END)))))

    def _object(self, sink: Sink, depth: int = 0) -> Rule[None]:
        """Passes on JSON up to the brace that closes the object."""
        in_string = escaped = False
        while True:
            for position, character in enumerate(self._unread):
                if in_string:
                    in_string = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character == '"':
                    in_string = True
                elif character in "{}":
                    depth += 1 if character == "{" else -1
                    if depth == 0:
                        sink(self._take(position + 1))
                        return
            sink(self._take(len(self._unread)))
            yield

    def _until(self, markers: Markers, sink: Sink) -> Rule[str]:
        """Passes on the text before the next marker, and returns that marker."""
        while (found := markers.find(self._unread)) is None:
            sink(self._take(markers.safe_length(self._unread)))
            yield
        start, marker = found
        sink(self._take(start))
        return self._take(len(marker))

    def _text_until(self, markers: Markers) -> Rule[str]:
        parts: list[str] = []
        yield from self._until(markers, parts.append)
        return "".join(parts)

    def _accept(self, *literals: str) -> Rule[bool]:
        """Reads each literal in turn, with any whitespace before it, and stops at one that does not come."""
        for literal in filter(None, literals):
            yield from self._peek()
            while len(self._unread) < len(literal) and literal.startswith(self._unread):
                yield
            if not self._unread.startswith(literal):
                return False
            self._hold(len(literal))
        return True

    def _peek(self) -> Rule[str]:
        yield from self._span(SPACE)
        return self._unread[0]

    def _span(self, run: re.Pattern[str]) -> Rule[str]:
        """Reads a run of characters, up to the first one that does not belong."""
        parts = []
        while True:
            match = run.match(self._unread)
            parts.append(self._hold(match.end() if match else 0))
            if self._unread:
                return "".join(parts)
            yield

    def _take(self, length: int) -> str:
        text, self._unread = self._unread[:length], self._unread[length:]
        return text

    def _hold(self, length: int) -> str:
        self._held.append(text := self._take(length))
        return text

    def _begin(self, name: str) -> None:
        self._pieces.append(Piece("call", name))
        self._held, self._blank = [], ""
        self.calls += 1
        self.in_call = True

    def _argue(self, text: str) -> None:
        self._held = []
        if text:
            self._pieces.append(Piece("arguments", text))

    def _say(self, text: str) -> None:
        if self._blank is not None and not text.strip():
            self._blank += text
        elif text:
            self._pieces.append(Piece("text", (self._blank or "") + text))
            self._blank = None


def _named(call: Any) -> tuple[str, Any]:
    """A call's name and arguments, in each of the shapes that Llama writes."""
    match call:
        case {"name": str(name)} | {"function": str(name)}:
            return name, call.get("arguments") or call.get("parameters") or {}
        case {"function": {"name": str()} as inner}:
            return _named(inner)
    return "", None


def _json_value(text: str) -> Any:
    """Text that is not JSON stands for itself."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return PYTHON_CONSTANTS.get(text.strip(), text)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

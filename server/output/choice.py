"""One choice's way from token ids to pieces: bytes, then the thought, then tool calls, then stop strings."""

import codecs

from ...engine.protocol.request import Request
from ..processing.processor import DataProcessor, toolbox_of
from ..processing.task import Chat, Input, Options
from .calls import CallParser
from .deltas import Delta, Piece
from .markers import Markers

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class ChoiceReader:
    """Does the same work for each token, however many came before it."""

    def __init__(self, processor: DataProcessor, given: Input, options: Options, request: Request) -> None:
        vocabulary, toolbox = processor.vocabulary, toolbox_of(given)
        self._request = request
        self._include_stop = options.include_stop_str_in_output
        self._silent_ids = frozenset(() if self._include_stop else request.stop_ids)
        self._stops = Markers([options.stop] if isinstance(options.stop, str) else options.stop)
        self._calls = CallParser(processor.call_format, toolbox) if toolbox.offered else None
        hiding_specials = processor.call_bytes if self._calls else vocabulary.text_bytes
        self._bytes = hiding_specials if options.skip_special_tokens else vocabulary.token_bytes
        self._decoder = Utf8Decoder("replace")
        # A raw prompt's reply is one text, with any thought left in it.
        self._splits_thought = isinstance(given, Chat)
        self._thinking = request.thinking is not None and request.thinking.open
        self._drop_space = vocabulary.pads_start and isinstance(given, Chat) and given.ending == "new_turn"
        self._drop_newlines = False
        self._withheld = ""  # may be the start of a stop string
        self.generated = 0
        self.reasoning_tokens = 0

    def read(self, delta: Delta) -> None:
        """Fills in the pieces of `delta`. If the reply ends early, sets its ending and drops the tokens after it."""
        ending, delta.ending = delta.ending, None
        for count, token in enumerate(delta.tokens, 1):
            self._read_token(token, delta)
            if delta.ending:
                delta.tokens = delta.tokens[:count]
                delta.logprobs = delta.logprobs and delta.logprobs[:count]
                break
        if ending and not delta.ending:
            self._flush(delta)
            delta.ending = delta.ending or ending
        if delta.ending == "stop" and self._calls and self._calls.calls and not self._calls.in_call:
            delta.ending = "tool_calls"

    def _read_token(self, token: int, delta: Delta) -> None:
        self.generated += 1
        if thought := self._request.thinking:
            if token == thought.end if self._thinking else token == thought.start and self.generated == 1:
                self._cross_marker(token, delta)
                return
            self.reasoning_tokens += self._thinking
        if token not in self._silent_ids:
            self._route(self._decoder.decode(self._bytes[token]), delta)

    def _cross_marker(self, token: int, delta: Delta) -> None:
        if self._splits_thought:
            self._route(self._decoder.decode(b"", final=True), delta)
            # Newlines after a marker are layout, unless a grammar asked for them.
            self._drop_newlines = not (self._thinking and self._request.grammar)
        else:
            self._route(self._decoder.decode(self._bytes[token]), delta)
        self._thinking = not self._thinking

    def _route(self, text: str, delta: Delta) -> None:
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        if self._drop_newlines:
            text = text.lstrip("\n")
            self._drop_newlines = not text
        if not text:
            return
        if self._thinking and self._splits_thought:
            delta.pieces.append(Piece("thought", text))
        elif self._calls is None:
            self._say(text, delta)
        else:
            self._pass_on(self._calls.feed(text), delta)
            if self._calls.satisfied:
                delta.ending = "stop"

    def _pass_on(self, pieces: list[Piece], delta: Delta) -> None:
        for piece in pieces:
            if delta.ending:
                return
            if piece.kind == "text":
                self._say(piece.text, delta)
            else:
                self._release(delta)
                delta.pieces.append(piece)

    def _say(self, text: str, delta: Delta) -> None:
        if self._stops:
            text = self._withheld + text
            if self.generated > self._request.min_tokens and (found := self._stops.find(text)):
                start, delta.stop = found
                delta.ending = "stop"
                text, self._withheld = text[:start] + (delta.stop if self._include_stop else ""), ""
            else:
                safe = self._stops.safe_length(text)
                text, self._withheld = text[:safe], text[safe:]
        if text:
            delta.pieces.append(Piece("text", text))

    def _release(self, delta: Delta) -> None:
        if self._withheld:
            delta.pieces.append(Piece("text", self._withheld))
            self._withheld = ""

    def _flush(self, delta: Delta) -> None:
        """Bytes of a character that the reply ended in the middle of are dropped."""
        if self._calls:
            self._pass_on(self._calls.flush(), delta)
        self._release(delta)

"""The `splitserve chat` command."""

import os
import signal
import stat
import sys
from argparse import Namespace
from collections.abc import Generator
from contextlib import closing, suppress

import msgspec
from rich.console import Console

from ...configs.errors import StartupError
from ...router.timeline import Timeline
from ..bench.client import Delta, Message, decode_chunk
from ..launch.tether import exit_now
from .remote import Complaint, Remote, inert, remote_parser

SAMPLING = ("max_tokens", "temperature", "seed")


def main(arguments: list[str]) -> int:
    parser = remote_parser("chat", "[MESSAGE] [flags]")
    flag = parser.add_argument_group("Chat").add_argument
    flag("message", nargs="?", metavar="MESSAGE", help="Ask this, after any piped text, and exit")
    flag("--system", metavar="TEXT", help="A system prompt")
    flag("--max-tokens", type=int, metavar="N", help="Most tokens in a reply")
    flag("--temperature", type=float, default=0.2, metavar="X", help="0 always takes the likeliest token [%(default)s]")
    flag("--seed", type=int, metavar="N", help="Makes the replies repeatable")
    options = parser.parse_args(arguments)
    chat = Chat(Remote(options), options)
    try:
        if options.message is None and sys.stdin.isatty():
            chat.converse()
        else:
            chat.ask(_question(options.message))
    except UnicodeError as error:
        raise StartupError(f"the text is in the wrong encoding: {error}") from None
    except BrokenPipeError:  # the reader has left, as `head` does
        exit_now(128 + signal.SIGPIPE)
    return 0


def _question(message: str | None) -> str:
    """What was piped in, then the message."""
    piped = message is None or stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG)
    text = sys.stdin.buffer.read().decode("utf-8-sig") if piped else ""
    return "\n\n".join(filter(None, [text, message]))


class Chat:
    """Only the answer goes to standard output, so that a pipe gets nothing else."""

    def __init__(self, remote: Remote, options: Namespace) -> None:
        self._remote = remote
        self._sampling = {name: value for name in SAMPLING if (value := getattr(options, name)) is not None}
        self._opening = [Message("system", options.system)] if options.system else []
        self._turns: list[Message] = []
        self._request_id = ""  # of the latest reply
        self._notes = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)

    def converse(self) -> None:
        import readline  # noqa: F401  # gives `input` line editing and history

        model = self._remote.model_name()
        self._notes.print(f"{model} at {self._remote.url}\n/new starts over, Ctrl-C stops a reply, Ctrl-D leaves.")
        with suppress(EOFError):
            while True:
                if (line := input("\n> ").strip()) == "/new":
                    self._turns.clear()
                elif line:
                    self._take_turn(line)
        print()

    def _take_turn(self, line: str) -> None:
        try:
            self.ask(line)
        except KeyboardInterrupt:
            self._notes.print("stopped")
        except StartupError as error:
            self._notes.print(str(error), style="not dim red")

    def ask(self, text: str) -> None:
        """What arrived of the answer joins the conversation, even if the rest does not come."""
        if not text.strip():
            raise StartupError("the message is empty")
        question, answer, thinking = Message("user", text), "", False
        try:
            with closing(self._stream([*self._opening, *self._turns, question])) as deltas:
                for delta in deltas:
                    if delta.reasoning:
                        self._notes.print(inert(delta.reasoning), end="")
                        thinking = True
                    if delta.content:
                        self._notes.line(thinking)
                        print(inert(delta.content), end="", flush=True)
                        answer, thinking = answer + delta.content, False
        finally:
            self._notes.line(thinking)
            if answer:
                print(flush=True)
                self._turns += [question, Message("assistant", answer)]
        if self._notes.is_terminal:
            with suppress(StartupError):  # behind a load balancer, another router may be asked
                self._notes.print(inert(describe(self._remote.get(f"timelines/{self._request_id}", Timeline))))

    def _stream(self, messages: list[Message]) -> Generator[Delta]:
        body = {"messages": messages, "stream": True, **self._sampling}
        with self._remote.call("POST", "v1/chat/completions", body) as response:
            self._request_id, partial = response.headers.get("x-request-id", ""), b""
            for received in response.iter_bytes():
                *events, partial = (partial + received).split(b"\n\n")
                for chunk in (decode_chunk(event[6:]) for event in events if event.startswith(b"data: {")):
                    if chunk.error:
                        raise StartupError(inert(msgspec.convert(chunk.error, Complaint).message))
                    yield from (choice.delta for choice in chunk.choices)


def describe(timeline: Timeline) -> str:
    phases = [f"{name} {1000 * seconds:,.0f} ms" for name, seconds in timeline.seconds.items()]
    cached = f"{timeline.cached_tokens:,} of {timeline.prompt_tokens:,} prompt tokens cached"
    cut = ", cut at the token limit" if timeline.outcome == "length" else ""
    return f"{', '.join(phases)}; {cached}; {timeline.generated_tokens:,} generated{cut}"

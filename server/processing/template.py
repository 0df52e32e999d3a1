"""Renders a model's chat template to the text that transformers would, without the second that importing it takes."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError
from ..errors import invalid, unsupported
from . import tools, turns
from .task import IMAGE_MARK, Chat, Json, Message, Tool
from .vocabulary import Escaper, Vocabulary

# Marks the end of a message to continue. Its trailing space shows whether the template trims messages.
END_OF_TEXT = "\ufdd1end\ufdd1 "


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, takes_parts: bool = False) -> None:
        self._takes_parts = takes_parts  # the templates of models that see images want each content as a list
        source = _read_source(checkpoint)
        environment = _environment()
        try:
            self._template = environment.from_string(source) if source else None
        except jinja2.TemplateError as error:
            raise StartupError(f"the chat template of {checkpoint.settings.model} is broken: {error}") from None
        self._native_format = tools.recognise(source)
        self.call_format = self._native_format or tools.GENERIC
        self._named_tokens = vocabulary.named_tokens
        self._reserved = {"messages", "tools", "add_generation_prompt", "chat_template"}
        self._reserved |= {*self._named_tokens, *environment.globals}
        control = set(vocabulary.reserve_control_tokens(source))
        self._escape = Escaper(control)
        # Clients replay a model's thoughts inside its messages, and templates look for them there.
        self._escape_reply = Escaper(control - set(vocabulary.thought_markers or ()))

    def render(self, chat: Chat) -> str:
        """The prompt, with `GUARD` in each control token that came from the client."""
        if self._template is None:
            raise invalid("This model has no chat template; use /v1/completions", "messages")
        if reserved := self._reserved & chat.template_kwargs.keys():
            raise unsupported(f"Setting `{min(reserved)}` in chat_template_kwargs", "chat_template_kwargs")
        try:
            text = self._rendered(self._template, chat)
        except Exception as error:  # a template is a program, and fails as it likes on input that it did not expect
            raise invalid(f"The model's chat template refused the conversation: {error}", "messages") from None
        if chat.ending != "continue":
            return text
        before, mark, after = text.rpartition(END_OF_TEXT.strip())
        if not mark:
            raise invalid("The model's chat template drops the message to continue", "continue_final_message")
        return before if after.startswith(" ") else before.rstrip()

    @cached_property
    def _keeps_system(self) -> bool:
        """Some templates refuse a system prompt, and Mistral's drops it unless the user spoke last."""

        def attempt(*messages: Message) -> str:
            with suppress(Exception):
                if self._template:
                    return self._template.render(self._variables(Chat([], ending="closed"), [*messages], []))
            return ""

        talk = Message("user", "a"), Message("assistant", "b")
        return END_OF_TEXT.strip() in attempt(Message("system", END_OF_TEXT), *talk) or not attempt(*talk)

    def _rendered(self, template: jinja2.Template, chat: Chat) -> str:
        messages, offered = turns.with_one_system(chat.messages), chat.toolbox.offered
        if self._native_format is None:
            messages, offered = tools.spell_out(messages, offered), []
        if not self._keeps_system:
            messages = turns.without_system(messages)
        try:
            return template.render(self._variables(chat, messages, offered))
        except jinja2.TemplateError:  # some insist that roles alternate, which no API asks of its clients
            return template.render(self._variables(chat, turns.alternating(messages), offered))

    def _variables(self, chat: Chat, messages: list[Message], offered: list[Tool]) -> Json:
        if chat.ending == "continue":
            messages = [*messages[:-1], replace(messages[-1], content=messages[-1].content + END_OF_TEXT)]
        thinking = {"enable_thinking": thinks(chat), "reasoning_effort": chat.effort}
        return {
            **self._named_tokens,
            "documents": None,
            **self._escape(chat.template_kwargs),
            **_present(thinking),
            "messages": [self._message(message) for message in messages],
            "tools": self._escape([tools.definition(tool) for tool in offered]) or None,
            "add_generation_prompt": chat.ending == "new_turn",
        }

    def _message(self, message: Message) -> Json:
        call_id = self.call_format.call_id
        calls = [
            {
                "id": call_id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": tools.parsed_arguments(call)},
            }
            for call in message.calls
        ]
        details = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
            "tool_calls": calls or None,
            "tool_call_id": message.call_id and call_id(message.call_id),
        }
        escape = self._escape_reply if message.role == "assistant" else self._escape
        content = _parts(escape(message.content)) if self._takes_parts else escape(message.content)
        return {"role": message.role, "content": content, **self._escape(_present(details))}


def _parts(content: str) -> list[Json]:
    pieces = [piece for piece in re.split(f"({IMAGE_MARK})", content) if piece] or [""]
    return [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]


def thinks(chat: Chat) -> bool | None:
    """Whether the client wants the model to think, in whichever way it said so."""
    from_kwargs = chat.template_kwargs.get("enable_thinking")
    wishes = (chat.enable_thinking, from_kwargs, chat.effort and chat.effort != "none")
    return next((bool(wish) for wish in wishes if wish is not None), None)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    extensions = [_Generation, loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return environment


def _read_source(checkpoint: Checkpoint) -> str:
    if (path := checkpoint.folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    source = checkpoint.read_json("tokenizer_config.json").get("chat_template") or ""
    if isinstance(source, list):
        return next((entry["template"] for entry in source if entry["name"] == "default"), "")
    return source


def _present(fields: Json) -> Json:
    """Templates test whether a key is defined, so None is not the same as absent."""
    return {key: value for key, value in fields.items() if value is not None}

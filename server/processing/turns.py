"""Reshapes a conversation for a template that is stricter than the APIs are."""

from dataclasses import replace
from itertools import groupby, takewhile
from typing import Literal

from .task import Message

# The empty turn that goes between two roles: after a tool's result, and before a greeting.
MISSING: dict[tuple[str, str], Literal["assistant", "user"]] = {
    ("tool", "user"): "assistant",
    ("system", "assistant"): "user",
}


def with_one_system(messages: list[Message]) -> list[Message]:
    """Templates look for the system prompt in the first message alone."""
    opening = list(takewhile(lambda message: message.role == "system", messages))
    return [_joined(opening), *messages[len(opening) :]] if opening else messages


def without_system(messages: list[Message]) -> list[Message]:
    """Puts the system prompt before the user's latest words."""
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    if messages[0].role != "system" or not users:
        return messages
    last = users[-1]
    return [*messages[1:last], replace(_joined([messages[0], messages[last]]), role="user"), *messages[last + 1 :]]


def alternating(messages: list[Message]) -> list[Message]:
    """A later system message becomes the user's, and neighbours of one role are joined if they hold only content."""
    turns = messages[:1] if messages[0].role == "system" else []
    for message in messages[len(turns) :]:
        turn = replace(message, role="user") if message.role == "system" else message
        before = turns[-1].role if turns else "system"
        if missing := MISSING.get((before, turn.role)):
            turns.append(Message(missing, ""))
        turns.append(turn)

    def kind(numbered: tuple[int, Message]) -> object:
        index, message = numbered
        return index if message.role == "tool" or message.calls or message.reasoning else (message.role, message.name)

    return [_joined([message for _, message in run]) for _, run in groupby(enumerate(turns), kind)]


def _joined(messages: list[Message]) -> Message:
    return replace(messages[0], content="\n\n".join(message.content for message in messages))

"""Turns each kind of input into a prompt, and shortens one that is too long."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from .images import Images
from .task import Chat, Input, RawText
from .template import ChatTemplate
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Prompter:
    vocabulary: Vocabulary
    template: ChatTemplate
    images: Images

    def encode(self, given: Input, limit: int) -> list[int] | None:
        """None for an input so far over `limit` tokens that it was not worth counting."""
        match given:
            case Chat():
                return self.vocabulary.encode_within(self.images.expand(self.template.render(given), given), limit)
            case RawText():
                return self.vocabulary.encode_within(given.text, limit, given.add_special_tokens)
            case _:
                return given

    def shorten(self, given: Input, whole: list[int], limit: int) -> list[int] | None:
        """At most `limit` tokens, or None if what must be kept is more than that."""
        if not isinstance(given, Chat):
            kept = min(self.vocabulary.bos_length(whole), limit)
            return whole[:kept] + whole[len(whole) - (limit - kept) :]
        turns = [index for index, message in enumerate(given.messages) if message.role == "user"] or [0]
        if prompt := self._least_cut(lambda turn: _from_message(given, turns[turn]), len(turns) - 1, limit):
            return prompt
        last_turn = _from_message(given, turns[-1])
        length = sum(len(message.content) for message in last_turn.messages if message.role != "system")
        return self._least_cut(lambda characters: _from_character(last_turn, characters), length - 1, limit)

    def _least_cut(self, cut: Callable[[int], Chat], most: int, limit: int) -> list[int] | None:
        """The prompt of `cut(amount)`, for the smallest amount up to `most` at which it fits."""

        def fitting(amount: int) -> list[int] | None:
            prompt = self.encode(cut(amount), limit)
            return prompt if prompt is not None and len(prompt) <= limit else None

        if fitting(most) is None:
            return None
        return fitting(bisect_left(range(most), True, key=lambda amount: fitting(amount) is not None))


def _from_message(chat: Chat, first: int) -> Chat:
    kept = [message for index, message in enumerate(chat.messages) if index >= first or message.role == "system"]
    return replace(chat, messages=kept)


def _from_character(chat: Chat, first: int) -> Chat:
    """Counts through the text of all but the system messages. An image is one character, so it goes whole."""
    kept = []
    for message in chat.messages:
        cut = 0 if message.role == "system" else max(0, min(first, len(message.content)))
        kept.append(replace(message, content=message.content[cut:]))
        first -= cut
    return replace(chat, messages=kept)

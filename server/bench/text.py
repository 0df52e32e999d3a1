"""Natural prompts of a given length in tokens, written without a tokenizer.

Length is measured in pieces (words and punctuation marks). In plain prose a piece is a nearly
constant number of tokens, which two probes to the server reveal.
"""

import re
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from random import Random

PIECE = re.compile(r"\w+|\S")
PLAIN_PARAGRAPH = re.compile(r"[A-Z][A-Za-z ,;:.()-]{80,}\.")

EXPLAIN = "\n\nExplain this in detail, with examples."
EDIT_BEFORE = "Here is a text:\n\n"
EDIT_AFTER = '\n\nRepeat the whole text word for word, but write "{word}" in capital letters.'


@cache
def paragraphs() -> list[str]:
    """The prose of Python's language reference, without its code, lists and markup."""
    unwrapped = {
        " ".join(re.sub(r'["*]', "", block).split()) for topic in topics.values() for block in topic.split("\n\n")
    }
    return sorted(text for text in unwrapped if PLAIN_PARAGRAPH.fullmatch(text) and "()" not in text)


def count_pieces(text: str) -> int:
    return len(PIECE.findall(text))


@dataclass(frozen=True)
class Ruler:
    """A prompt's tokens are `overhead + tokens_per_piece * pieces`; the overhead is the template and the tag."""

    overhead: float = 0
    tokens_per_piece: float = 1


@dataclass(frozen=True)
class Writer:
    ruler: Ruler
    random: Random

    def tag(self) -> str:
        """Opens a conversation, so that it shares no cacheable prefix with any other."""
        return f"Session {self.random.randrange(10**9, 10**10)}."

    def passage(self, tokens: float) -> str:
        """Paragraphs in random order, none repeated until all are used, and the last one cut to length."""
        wanted = max(1, round(tokens / self.ruler.tokens_per_piece))
        chosen: list[str] = []
        while True:
            for paragraph in self.random.sample(paragraphs(), len(paragraphs())):
                ends = [piece.end() for piece in PIECE.finditer(paragraph)]
                if wanted <= len(ends):
                    return " ".join([*chosen, paragraph[: ends[wanted - 1]]])
                chosen.append(paragraph)
                wanted -= len(ends)

    def question(self, tokens: float) -> str:
        return self.passage(tokens - count_pieces(EXPLAIN) * self.ruler.tokens_per_piece) + EXPLAIN

    def edit(self, passage_tokens: float) -> str:
        passage = self.passage(passage_tokens)
        return EDIT_BEFORE + passage + EDIT_AFTER.format(word=max(PIECE.findall(passage), key=len))

"""Text to token ids, and token ids to bytes."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from llguidance import LLTokenizer
from tokenizers import AddedToken, Tokenizer, normalizers

from ...configs.checkpoint import Checkpoint
from ...configs.errors import StartupError

# A noncharacter. Inside a control token it stops the tokenizer from matching it, and the normaliser then deletes it.
GUARD = "\ufdd0"
THOUGHT_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")]
# Cutting a text changes how the few tokens at the cut come out.
CUT_SLACK = 32
PIECE = 1 << 16  # characters counted at a time, since the tokenizer takes hundreds of bytes for each token


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.size = checkpoint.vocab_size
        self.file = checkpoint.folder / "tokenizer.json"
        source = self.file.read_text(encoding="utf-8")
        try:
            self._tokenizer = Tokenizer.from_str(source)
            self.for_grammars = LLTokenizer(source, slices=[])
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartupError(f"cannot use the tokenizer of {checkpoint.settings.model}: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in self._added.items()}
        self.named_tokens = _named_tokens(checkpoint)
        self.eos_ids = self._declared_eos_ids(checkpoint)
        self.thought_markers = next((pair for pair in THOUGHT_MARKERS if set(pair) <= self.added_ids.keys()), None)

        known = self.for_grammars.vocab_size
        self.token_bytes = [self.for_grammars.decode_bytes([token]) for token in range(known)]
        self.token_bytes += [b""] * (self.size - known)
        self.text_bytes = self.bytes_showing(())

        plain, framed = self.encode("a"), self.encode("a", add_special_tokens=True)
        self.bos_ids = framed[: framed.index(plain[0])]
        # SentencePiece starts a text with a space that is no part of it.
        self.pads_start = self.token_bytes[plain[0]].startswith(b" ")

    @cached_property
    def token_names(self) -> list[str]:
        """What logprobs call each token."""
        return list(map(_name, self.token_bytes))

    def bytes_showing(self, markers: Collection[str]) -> list[bytes]:
        """Each token's bytes, with none for the special tokens other than `markers`."""
        table = self.token_bytes.copy()
        for token_id, token in self._added.items():
            if token.special and token.content not in markers:
                table[token_id] = b""
        return table

    def reserve_control_tokens(self, template: str) -> list[str]:
        """Makes `GUARD` work on the special tokens and on the added ones that `template` writes, and lists them."""
        markers = self.thought_markers or ()
        control = [
            token
            for token in self._added.values()
            if (token.special or token.content in template or token.content in markers) and token.content.strip()
        ]
        # A normalised token is looked for after the guard is gone.
        self._tokenizer.add_tokens([_unnormalized(token) for token in control if token.normalized])
        own = [self._tokenizer.normalizer] if self._tokenizer.normalizer else []
        self._tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(GUARD, ""), *own])
        return [token.content for token in control]

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Only the batch calls release the GIL.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_within(self, text: str, limit: int, add_special_tokens: bool = False) -> list[int] | None:
        """None if the start of a long text is already over `limit` tokens, so that the work is bounded by `limit`."""
        counted = 0
        for start in range(0, len(text), PIECE):
            if counted + len(text) - start <= max(PIECE, 2 * limit):
                break
            counted += len(self.encode(text[start : start + PIECE])) - CUT_SLACK
            if counted > limit:
                return None
        return self.encode(text, add_special_tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]

    def bos_length(self, tokens: list[int]) -> int:
        """How many of the first tokens are those that the tokenizer puts before any text."""
        return len(self.bos_ids) if tokens[: len(self.bos_ids)] == self.bos_ids else 0

    def _declared_eos_ids(self, checkpoint: Checkpoint) -> list[int]:
        ids: set[int | None] = set(checkpoint.eos_ids)
        if eos := self.named_tokens.get("eos_token"):
            ids.add(self._tokenizer.token_to_id(eos))
        return sorted(token for token in ids if token is not None and 0 <= token < self.size)


class Escaper:
    """Keeps the control tokens in a client's text from being read as control tokens."""

    def __init__(self, tokens: Collection[str]) -> None:
        # Matches only a token's first character, so tokens that overlap are all found.
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first_character(tokens)]
        self._start = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        match value:
            case str():
                return self._start.sub(lambda start: start[0] + GUARD, value)
            case list():
                return [self(item) for item in value]
            case dict():
                return {self(key): self(item) for key, item in value.items()}
            case _:
                return value


def _any_of(words: list[str]) -> str:
    """A pattern in the shape of a trie, which costs the same for a thousand words as for ten."""
    if "" in words:
        return ""
    return "(?:" + "|".join(re.escape(first) + _any_of(rests) for first, rests in _by_first_character(words)) + ")"


def _by_first_character(words: Collection[str]) -> list[tuple[str, list[str]]]:
    return [(first, [word[1:] for word in group]) for first, group in groupby(sorted(words), lambda word: word[0])]


def _name(token: bytes) -> str:
    """As OpenAI spells it, so that two tokens that each hold part of a character stay distinct."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _unnormalized(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=token.special)


def _named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """`bos_token` and its like, which chat templates use as variables."""
    config = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json("tokenizer_config.json")
    named = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: value for name, value in named.items() if name.endswith("_token") and isinstance(value, str)}

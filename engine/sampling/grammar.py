"""Compiles llguidance grammars on a side thread, so that a large schema holds up no stream."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache

import msgspec
from llguidance import LLMatcher, LLTokenizer

from ...configs.checkpoint import Checkpoint

KEPT_GRAMMARS = 64


class Grammars:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._compile = lru_cache(KEPT_GRAMMARS)(self._compile_anew)

    def matcher(self, grammar: str, scope: bytes) -> Future[LLMatcher]:
        """A matcher at the grammar's start. A bad grammar gives one whose `is_error()` is true."""
        return self._thread.submit(lambda: self._compile(grammar, scope).deep_copy())

    def warm_up(self) -> None:
        """Building the tokenizer holds the GIL, which would stall every stream and the heartbeat."""
        self._compile_anew('start: "a"', b"")

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _compile_anew(self, grammar: str, scope: bytes) -> LLMatcher:
        # `scope` only keys the cache, so that timing tells one tenant nothing of another's schemas.
        return LLMatcher(self._tokenizer, grammar, log_level=0)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        text = (self._checkpoint.folder / "tokenizer.json").read_text(encoding="utf-8")
        size, source = self._checkpoint.vocab_size, msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        # Gemma 3 1B's tokenizer has an image token that the model lacks.
        added = [token for token in msgspec.json.decode(source["added_tokens"]) if token["id"] < size]
        text = msgspec.json.encode(source | {"added_tokens": added}).decode()
        # Left to itself, llguidance guesses the end token from its spelling.
        return LLTokenizer(text, size, min(self._checkpoint.eos_ids, default=None))

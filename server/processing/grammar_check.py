"""Tries a grammar before any worker does.

llguidance follows rules and references by recursion, so a long enough chain of them overflows the stack and ends the
process. Only a large grammar has room for such a chain, and that is tried in a process of its own: this file, run as
a script.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Each level of recursion takes one of these characters, and at most 4 KiB of stack.
NESTING_MARKS = ":([{"
FEW_MARKS = 400
MAX_CPU_SECONDS = 2
STACK_BYTES = 1 << 20  # half of the least that Linux gives a worker's thread


class GrammarCheck:
    def __init__(self, tokenizer: LLTokenizer, tokenizer_file: Path) -> None:
        self._tokenizer = tokenizer
        self._tokenizer_file = tokenizer_file
        self._command = [sys.executable, "-P", __file__, str(tokenizer.vocab_size)]
        self.problem = lru_cache(32)(self._problem)

    def _problem(self, grammar: str, scope: bytes) -> str:
        """Empty if there is none. `scope` only keys the cache, so that timing tells no tenant of another's schemas."""
        if sum(map(grammar.count, NESTING_MARKS)) <= FEW_MARKS:
            return _compile_error(self._tokenizer, grammar)
        trial = subprocess.run(self._command, input=f"{self._bare_tokenizer}\n{grammar}".encode(), capture_output=True)
        if trial.returncode < 0:
            return f"it nests too deeply, or takes more than {MAX_CPU_SECONDS} seconds to compile"
        trial.check_returncode()
        return trial.stdout.decode()

    @cached_property
    def _bare_tokenizer(self) -> str:
        """Compiling looks only at the added tokens, and loading the others would take most of a trial."""
        source = json.loads(self._tokenizer_file.read_bytes())
        return json.dumps(source | {"model": {"type": "BPE", "vocab": {}, "merges": []}})


def _compile_error(tokenizer: LLTokenizer, grammar: str) -> str:
    limits = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits).get_error()


def _trial(tokenizer_source: str, vocab_size: int, grammar: str) -> str:
    tokenizer = LLTokenizer(tokenizer_source, vocab_size, slices=[])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    threading.stack_size(STACK_BYTES)
    return ThreadPoolExecutor().submit(_compile_error, tokenizer, grammar).result()


if __name__ == "__main__":
    sys.stdout.buffer.write(_trial(sys.stdin.readline(), int(sys.argv[1]), sys.stdin.read()).encode())

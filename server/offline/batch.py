"""`splitserve batch`. Result k answers request k, so the output itself says where a run left off."""

import fcntl
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec
import uvloop

from ...configs.batch import BatchConfig
from ...configs.errors import StartupError
from ...configs.http import HttpConfig
from ...configs.settings import ModelConfig
from ...configs.sources import Sources
from ..errors import ApiError
from .lines import Failure, Line, Outcome, read_lines
from .local import Answer, local_server, progress_bar


@dataclass
class Tally:
    done: int = 0
    failed: int = 0
    first_failure: Failure | None = None

    def count(self, outcome: Outcome) -> None:
        self.done += 1
        self.failed += outcome.error is not None
        self.first_failure = self.first_failure or outcome.error


def run(sources: Sources) -> None:
    files = sources.build(BatchConfig)
    if files.input_file is None or files.output_file is None:
        raise StartupError("batch needs --input-file and --output-file")
    source, target = files.input_file.expanduser(), files.output_file.expanduser()
    for path in (source, target):
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} must be a plain file, because a batch is read again to resume it")
    lines = partial(read_lines, source, sources.build(ModelConfig).model, sources.build(HttpConfig).max_body_size)
    try:
        total = _count(lines(), source)
        with target.open("a+b") as output:
            tally = _resume(output, lines(), source)
            if earlier := tally.done:
                print(f"{target} has {earlier:,} of {total:,} results already", file=sys.stderr)
            if tally.failed:
                print(f"{tally.failed:,} of them are errors, which stay unless you delete the file", file=sys.stderr)
            if earlier < total:
                uvloop.run(_answer_all(sources, islice(lines(), earlier, None), total, output, tally))
    except OSError as error:
        raise StartupError(f"{error.filename or target}: {error.strerror}") from None
    if failure := tally.first_failure:
        raise StartupError(f"{tally.failed:,} of the {total:,} results in {target} are errors. {failure.message}")
    print(f"{target} has all {total:,} results", file=sys.stderr)


def _count(lines: Iterator[Line], source: Path) -> int:
    """A file without one good line is no batch at all, and is not worth loading a model for."""
    total, complaint = 0, ""
    for total, line in enumerate(lines, 1):
        try:
            line.call()
        except ApiError as error:
            complaint = complaint or f" Line {line.number}: {error.message}"
        else:
            return total + sum(1 for _ in lines)
    raise StartupError(f"{source} has no requests.{complaint}")


def _resume(output: BinaryIO, lines: Iterator[Line], source: Path) -> Tally:
    """Checks each result against its request, and drops a last one that was cut short."""
    try:
        fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(f"another run is writing {output.name}") from None
    output.seek(0)
    tally, size = Tally(), 0
    for written in output:
        line, whole = next(lines, None), written.endswith(b"\n")
        if line and whole and (outcome := line.written_outcome(written)):
            tally.count(outcome)
            size += len(written)
        elif line and not whole and line.may_have_begun(written):
            output.truncate(size)
        else:
            place = f"line {tally.done + 1} of {output.name}"
            raise StartupError(f"{place} is not this model's result for {source}; choose another --output-file")
    return tally


async def _answer_all(sources: Sources, lines: Iterator[Line], total: int, output: BinaryIO, tally: Tally) -> None:
    async def answer(line: Line) -> Outcome:
        try:
            call = line.call()
            answer = await server.post(call.url, bytes(call.body))
        except ApiError as error:
            answer = Answer.refusal(error)
        advance()
        return line.outcome(answer)

    def write(outcome: Outcome) -> None:
        output.write(msgspec.json.encode(outcome) + b"\n")
        output.flush()
        tally.count(outcome)

    async with local_server(sources) as server:
        with progress_bar(total, tally.done) as advance:
            await server.map(answer, lines, write)

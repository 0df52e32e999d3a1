"""The order of a benchmark: calibrate, warm up, then every run of every workload on each server in turn."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from random import Random

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .client import Server
from .errors import BenchError
from .metrics import LatencyLimits, measure
from .play import converse, play
from .results import Run
from .text import Ruler, Writer, count_pieces
from .workloads import SHORTEST_REPLY, Chat, Conversation, Plan, Workload

WARM_UP = Chat(users=4, input_tokens=100, output_tokens=16)
SHORT_PROBE_PIECES = 20
LONG_PROBE_PIECES = range(200, 4000)


@dataclass(frozen=True)
class Race:
    servers: list[Server]
    workloads: dict[str, Workload]
    runs: int
    limits: LatencyLimits
    seed: int
    pause: float

    async def run(self) -> AsyncIterator[Run]:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        # The bar is redrawn only between runs, because drawing takes CPU from the server.
        with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
            bar = progress.add_task("Warming up", total=len(self.workloads) * self.runs * len(self.servers))
            rulers = [await self.warm_up(server) for server in self.servers]
            for name, workload in self.workloads.items():
                for number in range(1, self.runs + 1):
                    # One ruler and one plan, so that every server gets the same text at the same times.
                    plan = workload.plan(Writer(rulers[0], Random(f"{self.seed} {name} {number}")))
                    for server in self.servers:
                        progress.update(bar, description=f"{name}, run {number}: {server.name}", refresh=True)
                        yield await self.run_once(server, name, plan)
                        progress.advance(bar)

    async def warm_up(self, server: Server) -> Ruler:
        writer = Writer(Ruler(), Random(f"{self.seed} warm-up"))
        longest = max(workload.longest_prompt() for workload in self.workloads.values())
        try:
            ruler = await calibrate(server, writer, longest)
            await play(server, WARM_UP.plan(writer))
        except BenchError as error:
            raise BenchError(f"{server.name} failed its warm-up: {error}") from error
        return ruler

    async def run_once(self, server: Server, name: str, plan: Plan) -> Run:
        await asyncio.sleep(self.pause)
        identity = server.name, server.model, name, self.workloads[name], self.limits, self.seed
        cpu, wall = time.process_time(), time.perf_counter()
        try:
            recording = await play(server, plan)
        except BenchError as error:
            return Run(*identity, error=str(error))
        cpu_percent = 100 * (time.process_time() - cpu) / (time.perf_counter() - wall)
        return Run(*identity, metrics=measure(recording, self.limits, cpu_percent))


async def calibrate(server: Server, writer: Writer, longest_prompt: int) -> Ruler:
    """Fits a line through two prompts' usage. Longer prompts magnify its error, so they get a longer probe."""

    async def probe(pieces: int) -> tuple[int, int]:
        question = writer.question(pieces)
        [reply] = await converse(server, Conversation(writer.tag(), [question], SHORTEST_REPLY))
        return count_pieces(question), reply.usage.prompt_tokens

    short_pieces, short_tokens = await probe(SHORT_PROBE_PIECES)
    long_pieces, long_tokens = await probe(
        min(max(longest_prompt // 2, LONG_PROBE_PIECES.start), LONG_PROBE_PIECES.stop)
    )
    if long_tokens <= short_tokens:
        raise BenchError("usage.prompt_tokens does not grow with the prompt")
    tokens_per_piece = (long_tokens - short_tokens) / (long_pieces - short_pieces)
    return Ruler(short_tokens - tokens_per_piece * short_pieces, tokens_per_piece)

"""Runs as they are saved, and their grouping into comparisons of like with like."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

import msgspec
from msgspec import Struct

from .errors import BenchError
from .metrics import LatencyLimits, Metrics
from .workloads import SHORTEST_REPLY, Chat, Interference, Trace, Workload


class Run(Struct, frozen=True):
    """One workload, played once against one server. It has metrics or an error."""

    server: str
    model: str
    name: str
    workload: Workload
    limits: LatencyLimits
    seed: int
    metrics: Metrics | None = None
    error: str | None = None


def save(runs: list[Run], path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(runs)) + b"\n")


def load(path: Path) -> list[Run]:
    try:
        runs = msgspec.json.decode(path.read_bytes(), type=list[Run])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{path} was not written by --json: {error}") from error
    if not runs:
        raise BenchError(f"{path} holds no runs")
    return runs


@dataclass(frozen=True)
class Figure:
    label: str
    read: Callable[[Metrics], float | None]
    better: Literal["higher", "lower"] | None = None


OUTPUT_RATE = Figure("Output tok/s", lambda metrics: metrics.output_rate, "higher")
INPUT_RATE = Figure("Input tok/s", lambda metrics: metrics.input_rate, "higher")
GAP_P99 = Figure("Gap p99, ms", lambda metrics: metrics.gap_p99_ms, "lower")
FIGURES = [
    OUTPUT_RATE,
    INPUT_RATE,
    Figure("Goodput, req/s", lambda metrics: metrics.goodput, "higher"),
    Figure("First token p50, ms", lambda metrics: metrics.first_token_p50_ms, "lower"),
    Figure("First token p99, ms", lambda metrics: metrics.first_token_p99_ms, "lower"),
    Figure("Gap p50, ms", lambda metrics: metrics.gap_p50_ms, "lower"),
    GAP_P99,
    Figure("Gap max, ms", lambda metrics: metrics.gap_max_ms, "lower"),
    Figure("Input tokens a request", lambda metrics: metrics.input_tokens),
    Figure("Of those, cached", lambda metrics: metrics.cached_tokens),
    Figure("Client CPU, % of a core", lambda metrics: metrics.client_cpu_percent),
]


@dataclass(frozen=True)
class Comparison:
    """Every server's runs of one workload, at the same sizes and under the same limits."""

    name: str
    workload: Workload
    limits: LatencyLimits
    runs: dict[str, list[Run]]

    @property
    def headline(self) -> Figure:
        match self.workload:
            case Interference():
                return GAP_P99
            case Chat(output_tokens=tokens) if tokens <= SHORTEST_REPLY:
                return INPUT_RATE
            case _:
                return OUTPUT_RATE

    @property
    def sizes(self) -> str:
        if isinstance(self.workload, Trace):
            return f"requests {len(self.workload.lines):,}"
        fields = msgspec.structs.asdict(self.workload)
        return ", ".join(f"{name.replace('_', ' ')} {value:,}" for name, value in fields.items() if value)

    def errors(self, server: str) -> list[str]:
        return [run.error for run in self.runs[server] if run.error is not None]

    def values(self, server: str, figure: Figure) -> list[float]:
        """Empty if any run failed: the runs that survive are not a fair sample."""
        if server not in self.runs or self.errors(server):
            return []
        values = [figure.read(run.metrics) for run in self.runs[server] if run.metrics]
        return [value for value in values if value is not None]

    def median(self, server: str, figure: Figure) -> float | None:
        values = self.values(server, figure)
        return median(values) if values else None

    def ratio(self, subject: str, other: str, figure: Figure) -> float | None:
        """How many times better `subject` is than `other`, whichever way the figure runs."""
        ours, theirs = self.median(subject, figure), self.median(other, figure)
        if subject == other or not (figure.better and ours and theirs):
            return None
        return ours / theirs if figure.better == "higher" else theirs / ours


def compare(runs: list[Run]) -> list[Comparison]:
    comparisons: dict[tuple[str, Workload, LatencyLimits], Comparison] = {}
    for run in runs:
        key = (run.name, run.workload, run.limits)
        pooled = comparisons.setdefault(key, Comparison(*key, {})).runs.setdefault(run.server, [])
        if pooled and pooled[0].model != run.model:
            raise BenchError(f"{run.server} ran {run.name} on both {pooled[0].model} and {run.model}; load them apart")
        pooled.append(run)
    return list(comparisons.values())


def rounded(value: float) -> str:
    """Three significant digits, or all of the whole part."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"

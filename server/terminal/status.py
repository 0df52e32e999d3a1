"""The `splitserve status` command."""

from datetime import timedelta

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from ...router.summary import Durations, Summary
from .remote import Remote, inert, remote_parser

FIGURES = ("Running", "Waiting", "Pool used", "Cached", "KV out", "KV in")


def main(arguments: list[str]) -> int:
    """Returns 0 only if a request can be served now."""
    remote = Remote(remote_parser("status", "[flags]").parse_args(arguments))
    summary = remote.get("status", Summary)
    console = Console(markup=False, highlight=False, emoji=False)
    state, colour = ("ready", "green") if summary.ready else ("no worker is ready", "yellow")
    console.print(f"{remote.model_name()} at {remote.url}: {state}", style=f"bold {colour}", soft_wrap=True)
    if summary.workers:
        console.print(workers(summary))
    console.print(totals(summary))
    return 0 if summary.ready else 1


def workers(summary: Summary) -> Table:
    figures = (Column(title, justify="right") for title in FIGURES)
    table = Table("Role", Column("Worker", overflow="fold"), *figures, box=box.SIMPLE_HEAD, padding=0)
    for worker in summary.workers:
        info, status = worker.info, worker.status
        table.add_row(
            status.role + ("\ndraining" if status.draining else ""),
            inert(f"{info.id} on {info.host}"),
            f"{status.running:,}",
            f"{status.waiting:,}",
            f"{status.blocks_in_use / info.blocks_total:.0%}",
            f"{status.blocks_cached / info.blocks_total:.0%}",
            decimal(status.kv_bytes_sent),
            decimal(status.kv_bytes_received),
        )
    return table


def totals(summary: Summary) -> Table:
    def mean(durations: Durations) -> str:
        return f"{1000 * durations.seconds / durations.count:,.1f} ms on average" if durations.count else "-"

    total, table = summary.totals, Table.grid(Column(style="dim"), padding=(0, 2))
    cached = f", {total.cached_tokens / total.prompt_tokens:.0%} from the cache" if total.prompt_tokens else ""
    table.add_row("Up for", str(timedelta(seconds=round(summary.uptime_seconds))))
    table.add_row("Requests", f"{summary.active_requests:,} open, {summary.queued_requests:,} queued")
    table.add_row("Prompt tokens", f"{total.prompt_tokens:,}{cached}")
    table.add_row("Generated tokens", f"{total.generated_tokens:,}")
    table.add_row("Time to first token", mean(total.first_token))
    table.add_row("Inter-token latency", mean(total.inter_token))
    return table

"""Comparisons as tables in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from .results import FIGURES, Comparison, Figure, rounded

# rich takes a pipe to be 80 columns wide, which would fold the cells.
PIPED_WIDTH = 400


def print_tables(comparisons: list[Comparison], subject: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=None if Console().is_terminal else PIPED_WIDTH)
    for comparison in comparisons:
        console.print(f"\n{comparison.name}: {comparison.sizes}", style="bold")
        console.print(tabulate(comparison, subject))
        for server in comparison.runs:
            for error in dict.fromkeys(comparison.errors(server)):
                console.print(f"{server} failed: {error}", style="red")
    console.print("\nEach figure is the median of its runs.")
    for limits in dict.fromkeys(comparison.limits for comparison in comparisons):
        console.print(
            f"Goodput counts replies with a first token within {limits.first_token_ms:g} ms, "
            f"then {limits.per_token_ms:g} ms a token or less."
        )
    if any(len(comparison.runs) > 1 for comparison in comparisons):
        console.print(f"In brackets: how many times better {subject} is. Below 1, it is worse.")


def tabulate(comparison: Comparison, subject: str) -> Table:
    servers, headline = comparison.runs, comparison.headline
    table = Table("", *(Column(server, justify="right", overflow="fold") for server in servers), box=box.SIMPLE_HEAD)
    table.add_row(headline.label, *(cell(comparison, subject, server, headline) for server in servers), style="bold")
    table.add_row(
        "  in each run", *(", ".join(map(rounded, comparison.values(server, headline))) for server in servers)
    )
    for figure in FIGURES:
        if figure is not headline and any(comparison.values(server, figure) for server in servers):
            table.add_row(figure.label, *(cell(comparison, subject, server, figure) for server in servers))
    return table


def cell(comparison: Comparison, subject: str, server: str, figure: Figure) -> str:
    median, ratio = comparison.median(server, figure), comparison.ratio(subject, server, figure)
    if median is None:
        return "failed" if comparison.errors(server) else "-"
    return rounded(median) + (f" ({rounded(ratio)}x)" if ratio else "")

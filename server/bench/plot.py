"""Comparisons as a picture: a panel of bars for each workload's headline figure. Needs matplotlib."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Comparison, rounded

PANELS_IN_A_ROW = 3


def draw(comparisons: list[Comparison], path: Path) -> None:
    servers = list(dict.fromkeys(server for comparison in comparisons for server in comparison.runs))
    columns = min(PANELS_IN_A_ROW, len(comparisons))
    rows = math.ceil(len(comparisons) / columns)
    picture = Figure(figsize=(4.5 * columns, (1.2 + 0.35 * len(servers)) * rows), layout="constrained")
    for number, comparison in enumerate(comparisons, 1):
        draw_panel(picture.add_subplot(rows, columns, number), comparison, servers)
    picture.savefig(path, dpi=150)


def draw_panel(panel: Axes, comparison: Comparison, servers: list[str]) -> None:
    """A bar is the median, and its whisker spans the runs. A server has one colour in every panel."""
    figure = comparison.headline
    for row, server in enumerate(comparison.runs):
        values, median = comparison.values(server, figure), comparison.median(server, figure)
        if median is None:
            panel.text(0, row, " failed", va="center")
            continue
        whisker = [[median - min(values)], [max(values) - median]]
        bars = panel.barh(row, median, xerr=whisker, color=f"C{servers.index(server)}")
        panel.bar_label(bars, [rounded(median)], padding=4)
    panel.set_yticks(range(len(comparison.runs)), list(comparison.runs), parse_math=False)
    panel.set_ylim(len(comparison.runs) - 0.4, -0.6)
    panel.margins(x=0.2)
    panel.set_title(comparison.name, loc="left", fontweight="bold", parse_math=False)
    panel.set_xlabel(f"{figure.label} ({figure.better} is better)")
    panel.spines[["top", "right"]].set_visible(False)

"""The flags of `splitserve bench`, checked before any request is sent."""

import argparse
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import httpx

from .errors import BenchError
from .workloads import WORKLOADS, Workload, read_trace, resized

DEFAULT_WORKLOADS = ["chat", "agents", "prefill", "single", "interference", "edit"]
SIZES = ["users", "input_tokens", "output_tokens", "turns", "prefix_tokens", "rate"]
PLOT_FORMATS = [".png", ".svg", ".pdf"]
NAMED_URL = re.compile(r"(?:(?P<name>[^=]+?)=)??(?P<url>https?://.+)")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BenchError(message)


def between(kind: type[int] | type[float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:,} to {high:,}")
        return value

    return number


def build_parser() -> Parser:
    parser = Parser(prog="splitserve bench", description="Measure OpenAI-compatible servers, side by side.")
    flag = parser.add_argument
    flag("urls", nargs="*", metavar="[NAME=]URL", help="a server, such as ours=http://127.0.0.1:8000")
    flag("--model", help="the model to ask for; by default each server's first")
    flag("--api-key", help="sent to every server as a bearer token")
    flag("--timeout", type=between(float, 0.01, 86400), default=900, help="seconds of silence that fail a run (900)")

    flag = parser.add_argument_group("what to run").add_argument
    flag(
        "-w", "--workload", action="append", metavar="A,B", help=f"of {', '.join(WORKLOADS)}; by default the first six"
    )
    flag("--trace", type=Path, metavar="FILE", help="replay a JSONL trace")
    flag("--runs", type=between(int, 1, 1000), default=3, help="runs of each workload on each server (3)")
    flag("--pause", type=between(float, 0, 3600), default=0.5, help="seconds of quiet before each run (0.5)")
    flag("--seed", type=int, help="repeat an earlier benchmark's text and arrivals; never sent to a server")

    flag = parser.add_argument_group("sizes, in place of each workload's own").add_argument
    flag("--users", type=int, help="conversations; in interference, streams")
    flag("--input-tokens", type=int, help="tokens in each question")
    flag("--output-tokens", type=int, help="tokens in each reply")
    flag("--turns", type=int, help="questions in each conversation; in interference, long prompts")
    flag("--prefix-tokens", type=int, help="tokens in a system prompt that all users share")
    flag("--rate", type=float, help="users a second, arriving as a Poisson process")

    flag = parser.add_argument_group("the report").add_argument
    milliseconds = between(float, 0.001, 86_400_000)
    flag("--first-token-ms", type=milliseconds, default=5000.0, help="goodput's limit on first-token time (5000)")
    flag("--per-token-ms", type=milliseconds, default=100.0, help="goodput's limit on mean time per later token (100)")
    flag("--ratios-for", metavar="NAME", help="the server to compare with the others; by default the first")
    flag("--json", type=Path, metavar="FILE", help="save every run")
    flag("--plot", type=Path, metavar="FILE", help=f"draw the headline figures: {', '.join(PLOT_FORMATS)}")
    flag("--load", type=Path, nargs="+", default=[], metavar="FILE", help="add the runs that --json saved earlier")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    options = build_parser().parse_intermixed_args(argv)
    if not options.urls and not options.load:
        raise BenchError("give a server's URL, or --load FILE")
    if not options.urls and any(getattr(options, name) is not None for name in ["workload", "trace", *SIZES]):
        raise BenchError("workloads, traces and sizes need a server's URL; --load shows whole files")
    if options.api_key and not re.fullmatch(r"[!-~]+", options.api_key):
        raise BenchError("--api-key takes printable ASCII without spaces")
    for path in filter(None, [options.json, options.plot]):
        if path.is_dir() or not path.parent.is_dir():
            raise BenchError(f"cannot write {path}: name a file in a folder that exists")
    if options.plot and options.plot.suffix not in PLOT_FORMATS:
        raise BenchError(f"--plot takes a file that ends in one of {', '.join(PLOT_FORMATS)}")
    if options.plot and not find_spec("matplotlib"):
        raise BenchError("--plot needs matplotlib: install it, or splitserve's `plot` extra")
    return options


def chosen_urls(arguments: list[str]) -> dict[str, httpx.URL]:
    urls: dict[str, httpx.URL] = {}
    for argument in arguments:
        if not (parts := NAMED_URL.fullmatch(argument)):
            raise BenchError(f"{argument!r} is not http://HOST:PORT or NAME=http://HOST:PORT")
        try:
            url = httpx.URL(parts["url"].rstrip("/").removesuffix("/v1") + "/v1/")
        except httpx.InvalidURL as error:
            raise BenchError(f"{argument!r}: {error}") from error
        if not url.host or url.userinfo or url.query or url.fragment or not 0 <= (url.port or 0) <= 65535:
            raise BenchError(
                "a URL takes a host, a port up to 65535 and a path, and nothing else; for a key, use --api-key"
            )
        name = parts["name"] or url.netloc.decode()
        if name in urls:
            raise BenchError(f"two servers are called {name}; tell them apart with NAME=URL")
        if url in urls.values():
            raise BenchError(f"{url} is given twice; its second turn would find every prompt cached")
        urls[name] = url
    return urls


def chosen_workloads(options: argparse.Namespace) -> dict[str, Workload]:
    listed = [name for names in options.workload or [] for name in names.split(",")]
    names = listed or ([] if options.trace else DEFAULT_WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise BenchError(f"no workload is called {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    sizes = {size: value for size in SIZES if (value := getattr(options, size)) is not None}
    if sizes and not names:
        raise BenchError("sizes apply to --workload; a trace states its own")
    workloads = {name: resized(name, sizes) for name in names}
    return workloads | ({f"trace {options.trace.name}": read_trace(options.trace)} if options.trace else {})

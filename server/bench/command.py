"""The `splitserve bench` command."""

import secrets
import sys
from argparse import Namespace
from contextlib import AsyncExitStack

import httpx
import uvloop

from .client import Server, first_model, open_client
from .errors import BenchError
from .metrics import LatencyLimits
from .options import chosen_urls, chosen_workloads, parse
from .race import Race
from .results import Run, compare, load, save
from .table import print_tables


def main(argv: list[str]) -> int:
    """Returns 0 if every run succeeded, 1 if any failed, and 2 if the benchmark could not start."""
    try:
        return bench(parse(argv))
    except (BenchError, OSError) as error:
        print(f"splitserve bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def bench(options: Namespace) -> int:
    urls = chosen_urls(options.urls)
    runs = list(dict.fromkeys(run for path in options.load for run in load(path)))  # Files may overlap.
    names = list(dict.fromkeys([*urls, *(run.server for run in runs)]))
    subject = options.ratios_for or names[0]
    if subject not in names:
        raise BenchError(f"--ratios-for takes one of {', '.join(names)}")
    if urls:
        uvloop.run(add_runs(runs, urls, options))
    elif options.json:
        save(runs, options.json)
    comparisons = compare(runs)
    print_tables(comparisons, subject)
    if options.plot:
        from .plot import draw  # matplotlib is optional.

        draw(comparisons, options.plot)
    return 1 if any(run.error is not None for run in runs) else 0


async def add_runs(runs: list[Run], urls: dict[str, httpx.URL], options: Namespace) -> None:
    workloads = chosen_workloads(options)
    limits = LatencyLimits(options.first_token_ms, options.per_token_ms)
    seed = secrets.randbits(48) if options.seed is None else options.seed
    async with AsyncExitStack() as clients:
        servers = []
        for name, url in urls.items():
            http = await clients.enter_async_context(open_client(url, options.api_key, options.timeout))
            servers.append(Server(name, options.model or await first_model(http), http))
        async for run in Race(servers, workloads, options.runs, limits, seed, options.pause).run():
            runs.append(run)
            if options.json:  # After every run, so that an interrupted benchmark keeps what it measured.
                save(runs, options.json)

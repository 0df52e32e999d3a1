"""The `splitserve` command. Imports wait until a command needs them: the router never loads torch."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module

from ..configs.commands import COMMANDS
from ..configs.errors import StartupError
from ..configs.folders import local_router_address
from ..configs.http import HttpConfig
from ..configs.launch import LogConfig
from ..configs.settings import EngineConfig, LinkConfig, ModelConfig, WorkerConfig
from ..configs.sources import Sources, suggestion
from . import flags
from .launch.tether import exit_now, tethered

INTERRUPTED = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        return _dispatch(command, arguments)
    except StartupError as error:
        print(f"splitserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def _dispatch(command: str, arguments: list[str]) -> int:
    if command in ("-h", "--help"):
        print(flags.overview())
    elif command == "--version":
        from importlib.metadata import version

        print(version("splitserve"))
    elif command == "bench":
        from .bench.command import main as bench

        return bench(arguments)
    elif command in ("chat", "status"):
        return import_module(f".terminal.{command}", __package__).main(arguments)
    elif command in COMMANDS:
        _serve(command, arguments)
    else:
        hint = suggestion(command, flags.PURPOSES) or f"; the commands are {', '.join(flags.PURPOSES)}"
        raise StartupError(f"unknown command {command}{hint}")
    return 0


def _serve(command: str, arguments: list[str]) -> None:
    parsed = flags.parse(command, arguments)
    sources = Sources(parsed.settings, os.environ, parsed.file)
    for section in COMMANDS[command]:  # every mistake shows before anything loads
        sources.build(section)
    if command == "batch":
        return _batch(sources.with_defaults(log_level="warning"))
    _start_logging(sources.build(WorkerConfig).role if command == "worker" else "router", sources.build(LogConfig))
    # Until a process serves and sets its own handlers, it has nothing to finish. These raise no exception, because
    # one that lands inside torch's import aborts the process with a stack trace.
    signal.signal(signal.SIGTERM, lambda *_: exit_now(0))
    signal.signal(signal.SIGINT, lambda *_: exit_now(INTERRUPTED))
    if command == "worker":
        with tethered() if parsed.supervised else nullcontext():
            _work(sources)
    else:
        from .launch.front import run

        run(sources, with_workers=command == "up")


def _batch(sources: Sources) -> None:
    from .offline.batch import run

    _start_logging("batch", sources.build(LogConfig))
    signal.signal(signal.SIGTERM, lambda *_: exit_now(128 + signal.SIGTERM))  # the next run goes on from here
    run(sources)


def _work(sources: Sources) -> None:
    from ..engine.worker import serve

    worker = sources.build(WorkerConfig)
    if not worker.router:  # a file shared with the router may have moved it to another port
        worker = worker.model_copy(update={"router": [local_router_address(sources.build(HttpConfig).port)]})
    serve(sources.build(ModelConfig), sources.build(EngineConfig), sources.build(LinkConfig), worker)


def _start_logging(process: str, settings: LogConfig) -> None:
    layout = f"%(asctime)s {process}[%(process)d] %(levelname)s %(message)s"
    logging.basicConfig(format=layout, datefmt="%H:%M:%S", level=logging.WARNING)
    logging.getLogger("splitserve").setLevel(settings.log_level.upper())

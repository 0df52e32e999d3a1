"""The command line's grammar, derived from the settings classes."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from pydantic import ByteSize

from ..configs.commands import COMMANDS, DEFAULT_MODEL, FIELDS, TITLES
from ..configs.errors import StartupError
from ..configs.sources import flag, is_list, suggestion

GROUPS = {
    "Serve": {
        "up": "Start a router and its workers, and keep them running",
        "router": "Start the HTTP server alone; workers may join before or after",
        "worker": "Start one worker",
    },
    "Use": {
        "chat": "Talk to a running server",
        "batch": "Answer a file of requests, with no server running",
    },
    "Watch": {
        "status": "Show a running server's workers and totals",
        "bench": "Measure any OpenAI-compatible server",
    },
}
PURPOSES = {command: purpose for group in GROUPS.values() for command, purpose in group.items()}
# The settings that --help shows. --help-all shows the rest too.
COMMON = {
    *("model", "max_model_len", "input_file", "output_file"),
    *("prefill", "decode", "mixed", "role", "router"),
    *("device", "quantization", "kv_cache_memory"),
    *("host", "port", "api_key", "served_model_name", "max_completion_tokens"),
}
EPILOG = "Each flag is also a key in --config (max_model_len) and a variable (SPLITSERVE_MAX_MODEL_LEN)."
PLACEHOLDERS = {ByteSize: "SIZE", int: "N", float: "X"}


class Parsed(NamedTuple):
    settings: dict[str, Any]  # only those that were given, and not yet validated
    file: Path | None
    supervised: bool  # started by `splitserve up`


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def command_parser(command: str, usage: str) -> Parser:
    return Parser(
        prog=f"splitserve {command}",
        usage=f"%(prog)s {usage}",
        description=PURPOSES[command],
        allow_abbrev=False,
        formatter_class=partial(argparse.HelpFormatter, max_help_position=30),
    )


def overview() -> str:
    lines = ["usage: splitserve COMMAND [flags]"]
    for title, commands in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:8}{purpose}" for name, purpose in commands.items())]
    return "\n".join([*lines, "", "`splitserve COMMAND --help` lists a command's flags."])


def parse(command: str, arguments: Sequence[str]) -> Parsed:
    parser = _parser(command, brief="--help-all" not in arguments)
    parsed, unknown = parser.parse_known_intermixed_args(arguments)
    if not unknown:
        settings = {name: value for name, value in vars(parsed).items() if name in FIELDS}
        return Parsed(settings, parsed.config, parsed.supervised)
    word = unknown[0].partition("=")[0]
    if not word.startswith("-"):
        raise StartupError("too many arguments: give one MODEL, and repeat a flag for each of its values")
    if others := [other for other in COMMANDS if word in _flags(other)]:
        raise StartupError(f"{word} is a flag of `splitserve {others[0]}`, not of `splitserve {command}`")
    raise StartupError(f"unknown flag {word}{suggestion(word, _flags(command))}")


def choices(name: str) -> tuple[str, ...]:
    annotation = FIELDS[name].annotation
    return next((get_args(kind) for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal), ())


def shown_default(name: str) -> str | None:
    match FIELDS[name].default:
        case None | []:
            return None
        case bool() as on:
            return "on" if on else "off"
        case ByteSize() as size:
            return size.human_readable().replace(".0", "")
        case float() as number:
            return f"{number:g}"
        case other:
            return DEFAULT_MODEL if name == "model" else str(other)


def _names(section: Any) -> list[str]:
    return [name for name in section.model_fields if name != "model"]


def _flags(command: str) -> list[str]:
    names = [name for section in COMMANDS[command] for name in _names(section)]
    negations = [flag(f"no_{name}") for name in names if FIELDS[name].annotation is bool]
    return ["--config", *map(flag, names), *negations]


def _parser(command: str, brief: bool) -> Parser:
    """A brief one takes every flag, and leaves the rarer ones out of its help."""

    def described(name: str) -> str:
        return argparse.SUPPRESS if brief and name not in COMMON else _help(name)

    parser = command_parser(command, "[MODEL] [flags]")
    parser.epilog = EPILOG
    parser.add_argument("--help-all", action="help", help="Show every flag, not only the common ones")
    parser.add_argument("--config", type=Path, metavar="FILE", help="A YAML file of settings")
    parser.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)
    for section in COMMANDS[command]:
        group = parser.add_argument_group(TITLES[section])
        if "model" in section.model_fields:
            group.add_argument("model", nargs="?", metavar="MODEL", default=argparse.SUPPRESS, help=_help("model"))
        for name in _names(section):
            group.add_argument(flag(name), default=argparse.SUPPRESS, help=described(name), **_form(name))
    return parser


def _form(name: str) -> dict[str, Any]:
    annotation = FIELDS[name].annotation
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    kind = next((PLACEHOLDERS[kind] for kind in (annotation, *get_args(annotation)) if kind in PLACEHOLDERS), None)
    placeholder = "|".join(choices(name)) or kind or name.rpartition("_")[2].upper()
    return {"action": "append" if is_list(name) else "store", "metavar": placeholder}


def _help(name: str) -> str:
    note = "repeatable" if is_list(name) else shown_default(name)
    return f"{FIELDS[name].description}{f' [{note}]' if note else ''}".replace("%", "%%")

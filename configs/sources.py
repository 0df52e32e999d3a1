"""Where a setting's value comes from: a flag, else an environment variable, else the YAML file, else its default."""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, get_origin

import yaml
from pydantic import SecretStr, ValidationError

from .commands import DEFAULT_MODEL, FIELDS
from .errors import StartupError
from .settings import Settings

Section = TypeVar("Section", bound=Settings)


class Given(NamedTuple):
    value: Any
    origin: str  # as the operator wrote it


class Sources:
    """Holds the values of every command's settings, so that one file or environment can serve a whole cluster."""

    def __init__(self, flags: Mapping[str, Any], environment: Mapping[str, str], file: Path | None = None) -> None:
        self._given = {"model": Given(DEFAULT_MODEL, "MODEL")} | (_read_file(file) if file else {})
        for name in FIELDS:
            if text := environment.get(variable(name)):
                value = [item.strip() for item in text.split(",")] if is_list(name) else text
                self._given[name] = Given(value, variable(name))
        self._given |= {name: Given(value, flag(name)) for name, value in flags.items()}

    def with_defaults(self, **values: Any) -> Self:
        """For a command whose own defaults differ from the settings'."""
        changed = copy(self)
        changed._given = {name: Given(value, flag(name)) for name, value in values.items()} | self._given
        return changed

    def build(self, section: type[Section]) -> Section:
        try:
            return section(**{name: given.value for name, given in self._given.items() if name in section.model_fields})
        except ValidationError as error:
            first = error.errors()[0]  # its input is left out, because it may be a secret
            reason = first["msg"].removeprefix("Value error, ")
            where = f"{self._given[str(first['loc'][0])].origin}: " if first["loc"] else ""
            raise StartupError(where + reason) from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "SPLITSERVE_" + name.upper()


def is_list(name: str) -> bool:
    return get_origin(FIELDS[name].annotation) is list


def suggestion(word: str, known: Iterable[str]) -> str:
    # A word may be as long as a request's body, and its end says nothing about which name was meant.
    return "".join(f"; did you mean {match}?" for match in get_close_matches(word[:100], list(known), n=1))


def with_suggestion(error: Exception, known: Iterable[str]) -> str:
    """msgspec's complaint about a line of a file."""
    unknown = re.search("unknown field `(.*)`", str(error))
    return str(error).replace("`$.", "`") + (suggestion(unknown[1], known) if unknown else "")


def environment_for(sections: Iterable[Settings], base: Mapping[str, str]) -> dict[str, str]:
    """An environment in which a child process reads exactly these settings. Unlike its arguments, it is private."""

    def text(value: object) -> str:
        if isinstance(value, list):
            return ",".join(map(text, value))
        return value.get_secret_value() if isinstance(value, SecretStr) else str(value)

    ours = {variable(name) for name in FIELDS}
    inherited = {key: value for key, value in base.items() if key not in ours}
    return inherited | {
        variable(name): text(value) for section in sections for name, value in section if value is not None
    }


def _read_file(path: Path) -> dict[str, Given]:
    try:
        with path.open("rb") as file:
            document = yaml.compose(file, yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if document is None or _text(document) is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise StartupError(f"{path} must hold lines like `port: 8000`")
    given = {}
    for key, value in (map(_text, pair) for pair in document.value):
        if (name := str(key).replace("-", "_")) not in FIELDS:
            raise StartupError(f"{path}: unknown key {key}{suggestion(name, FIELDS)}")
        if name in given:
            raise StartupError(f"{path}: {key} is given twice")
        given[name] = Given([value] if is_list(name) and not isinstance(value, list) else value, f"{path}: {key}")
    return given


def _text(node: yaml.Node) -> Any:
    """As written, like a flag's value. YAML's own types would read `off` as false and the key `0123` as 83."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == "tag:yaml.org,2002:null" else node.value
    return [*map(_text, node.value)] if isinstance(node, yaml.SequenceNode) else {}

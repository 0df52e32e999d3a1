"""The import directions of docs/architecture.md."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "configs": [],
    "kernels": [],
    "engine": ["kernels", "configs"],
    "engine.protocol": ["configs"],  # the router loads it, and must not load torch with it
    "router": ["configs", "engine.protocol"],
    "server": ["router", "configs", "engine.protocol"],
}
WORKER_COMMAND = ("server.cli", "engine.worker.serve")


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def imported_by(module, source):
    package = f"splitserve.{module}".rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def forbidden(module, source):
    home = max((package for package in MAY_IMPORT if within(module, package)), key=len)
    ours = [name.removeprefix("splitserve.") for name in imported_by(module, source) if within(name, "splitserve")]
    allowed = [home, *MAY_IMPORT[home]]
    return [n for n in ours if not any(within(n, package) for package in allowed) and (module, n) != WORKER_COMMAND]


def test_every_import_goes_the_right_way():
    files = [file for package in MAY_IMPORT for file in (ROOT / package).rglob("*.py")]
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts): file.read_text() for file in files}
    assert "server.cli" in modules
    assert {module: wrong for module, source in modules.items() if (wrong := forbidden(module, source))} == {}


@pytest.mark.parametrize(
    ("module", "source", "name"),
    [
        ("router.jobs", "from ..engine.scheduler import Chunk", "engine.scheduler.Chunk"),
        ("kernels.cpu.tile", "def late():\n    from ... import configs", "configs"),
        ("engine.protocol.keys", "from ..sequence import Sequence", "engine.sequence.Sequence"),
        ("server.app", "import splitserve.engine.worker", "engine.worker"),
    ],
)
def test_a_wrong_import_is_found(module, source, name):
    assert forbidden(module, source) == [name]

"""Models ask for tensors by their names in a text-only checkpoint. Published checkpoints may keep them elsewhere."""

import re
from collections.abc import Container
from typing import NamedTuple

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class Location(NamedTuple):
    name: str
    part: tuple[slice | int, ...] = ()


def locate(name: str, shape: tuple[int, ...], stored: Container[str]) -> Location | None:
    forms = [Location(name)]
    if match := EXPERT.fullmatch(name):  # a layer's experts may be stacked, with gates and ups side by side
        module, expert, part = match.groups()
        rows = {"gate": slice(shape[0]), "up": slice(shape[0], None), "down": slice(None)}[part]
        forms.append(Location(f"{module}.{'down' if part == 'down' else 'gate_up'}_proj", (int(expert), rows)))
    for form in forms:
        # Beside a vision tower, the whole language model is nested, or all of it but its head.
        for nested in (
            form.name,
            f"language_model.{form.name}",
            f"model.language_model.{form.name.removeprefix('model.')}",
            f"model.text_model.{form.name.removeprefix('model.')}",
        ):
            if nested in stored:
                return Location(nested, form.part)
    return None

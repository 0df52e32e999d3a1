"""What a tool's schema says of an argument's type, for formats whose values carry none."""

from typing import Any

from ..processing.task import Json

MOST_NODES = 256  # references may form a cycle


def allowed_types(parameters: Json, key: str) -> set[str]:
    """Of "string", "null" and "other". Empty if the schema does not say."""
    types: set[str] = set()
    nodes = [_at(parameters, ["properties", key])]
    for _, node in zip(range(MOST_NODES), nodes, strict=False):
        match node:
            case {"const": value}:
                types.add(_type_of(value))
            case {"enum": list(values)}:
                types.update(map(_type_of, values))
            case {"type": named}:
                names = named if isinstance(named, list) else [named]
                types.update(name if name in ("string", "null") else "other" for name in names)
            case {"$ref": str(path)}:
                nodes.append(_at(parameters, path.split("/")[1:]))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                nodes += options
    return types


def _at(node: Any, path: list[str]) -> Any:
    for step in path:
        node = node.get(step) if isinstance(node, dict) else None
    return node


def _type_of(value: Any) -> str:
    return "string" if isinstance(value, str) else "null" if value is None else "other"

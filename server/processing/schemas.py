"""Narrows a JSON schema to the values that its author meant, since a small model runs on in any others."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from .task import Json

# One optional space after each separator is all the whitespace there is.
STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}
COMBINERS = {"$ref", "anyOf", "oneOf"}
ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
# They rule out nothing, but llguidance refuses them.
IDLE: list[tuple[str, Any]] = [("propertyNames", {"type": "string"}), ("uniqueItems", False)]
IDLE += [("format", name) for name in ("path", "file-path", "directory-path", "binary", "password")]
LOOK_AROUND = re.compile(r"\(\?<?[=!]")


def narrowed(schema: Json, lenient: bool = False) -> Json:
    """An object that lists its properties gets no others, unless it says that it may.

    A `lenient` schema goes without the keywords that cannot be enforced.
    """
    schema = deepcopy(schema)
    nodes = list(_subschemas(schema))
    for node in nodes:
        for keyword in [keyword for keyword, value in IDLE if node.get(keyword) == value]:
            del node[keyword]
        if lenient and LOOK_AROUND.search(str(node.get("pattern"))):
            del node["pattern"]
    # Where several nodes describe one object, closing one would shut out the properties of the others.
    if not any("allOf" in node or ("properties" in node and COMBINERS & node.keys()) for node in nodes):
        for node in filter(_lists_its_keys, nodes):
            node["additionalProperties"] = False
    return schema | {"x-guidance": STYLE | {"lenient": lenient}}


def _lists_its_keys(node: Json) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    if not (properties and isinstance(properties, dict) and isinstance(required, list)):
        return False
    return all(str(key) in properties for key in required) and not ABOUT_OTHER_KEYS & node.keys()


def _subschemas(node: Any) -> Iterator[Json]:
    if not isinstance(node, dict):
        return
    yield node
    children = [node.get("items"), node.get("additionalProperties")]
    for keyword in ("properties", "$defs", "definitions", "allOf", "anyOf", "oneOf", "prefixItems"):
        match node.get(keyword):
            case dict(named):
                children += named.values()
            case list(listed):
                children += listed
    for child in children:
        yield from _subschemas(child)

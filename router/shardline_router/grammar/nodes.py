"""A JSON schema in normal form, and ways to walk it.

In normal form a schema has only keywords that llguidance knows, each well formed. It has no annotations and no `oneOf`.
Every `$ref` is `#/$defs/NAME`, and only the root has `$defs`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Node = dict[str, Any]
Schema = Node | bool
Definitions = Mapping[str, Schema]

TYPES = ("null", "boolean", "number", "string", "array", "object")
DEFINED = "#/$defs/"
LARGEST_EXACT = 2**53
"""llguidance holds numbers as doubles."""
ROOT_KEYWORDS = {"$defs", "x-guidance"}


def target(node: Node, definitions: Definitions) -> Schema:
    return definitions[node["$ref"].removeprefix(DEFINED)]


def resolved(schema: Schema, definitions: Definitions) -> Schema:
    """Follow references that have nothing beside them."""
    while isinstance(schema, dict) and schema.keys() == {"$ref"}:
        schema = target(schema, definitions)
    return schema


def branches(node: Node, definitions: Definitions) -> list[Schema]:
    """The schemas that apply to the same value as `node`."""
    referred = [target(node, definitions)] if "$ref" in node else []
    return [*referred, *node.get("allOf", ()), *node.get("anyOf", ())]


def reach(starts: Iterable[Schema], definitions: Definitions) -> Iterator[Node]:
    """Yield each node that is one of `starts`, lies within one, or is referred to from there. It may be changed."""
    pending, seen = list(starts), {}
    while pending:
        node = pending.pop()
        if isinstance(node, bool) or id(node) in seen:
            continue
        seen[id(node)] = node
        yield node
        pending += branches(node, definitions)
        pending += node.get("prefixItems", ())
        pending += [node[keyword] for keyword in ("items", "additionalProperties") if keyword in node]
        for keyword in ("properties", "patternProperties"):
            pending += node.get(keyword, {}).values()


def standalone(node: Node, definitions: Definitions) -> Node:
    """`node` as a document, with the definitions that it needs."""
    references = (each["$ref"] for each in reach([node], definitions) if "$ref" in each)
    names = [reference.removeprefix(DEFINED) for reference in references]
    return node | {"$defs": {name: definitions[name] for name in names}} if names else node


def types_of(node: Node) -> list[str]:
    types = node.get("type", TYPES)
    return [types] if isinstance(types, str) else list(types)


def constants(node: Node) -> list[Any] | None:
    """The values that `const` or `enum` lists."""
    return [node["const"]] if "const" in node else node.get("enum")


def is_inexact(value: Any) -> bool:
    """Whether a value holds a number that llguidance might write with other digits."""
    if isinstance(value, dict | list):
        return any(map(is_inexact, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float) and float(f"{value:.15g}") != value:
        return True
    return isinstance(value, int | float) and abs(value) > LARGEST_EXACT


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def has_type(value: Any, types: list[str]) -> bool:
    return type_of(value) in types or (type_of(value) == "integer" and "number" in types)

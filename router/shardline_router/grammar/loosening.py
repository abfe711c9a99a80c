"""A client's schema to the strictest one that llguidance compiles, with the names of the keywords that it gave up."""

from collections.abc import Callable, Iterator

from shardline_router.core.request import JsonSchema, Lark
from shardline_router.grammar.cleaning import BOUNDS, COUNTS, SchemaError
from shardline_router.grammar.lark import lark_expression
from shardline_router.grammar.nodes import Node, standalone
from shardline_router.grammar.normal import NormalForm
from shardline_router.grammar.structure import is_plain, json_expression

FALLIBLE = ("pattern", "patternProperties", "multipleOf", "format", *COUNTS, *BOUNDS)
"""Keywords that llguidance refuses with some values. Of those in one place, the earlier are given up first."""
STRUCTURAL = ("enum", "const", "allOf", "anyOf", "oneOf", "$ref", "prefixItems")

Compile = Callable[[Lark], str]
"""Returns llguidance's complaint about a grammar, or nothing."""


def loosen(document: Node, complaint_of: Compile, forgiving: bool, coarse: bool = False) -> tuple[Node, set[str]]:
    """Return a normal form and the keywords that it does not enforce, or raise SchemaError.

    `coarse` skips the attempts that keep patterns and bounds, for a schema on which those have run out of time.
    """
    complaint = ""
    for form in _attempts(document, complaint_of, forgiving, coarse):
        schema = standalone(form.root, form.definitions)
        if "x-guidance" in document and not forgiving:
            schema = schema | {"x-guidance": document["x-guidance"]}
        complaint = complaint_of(_grammar(schema, forgiving))
        if not complaint:
            return schema, form.unenforced
        if _is_unsatisfiable(complaint) and not forgiving:
            break
    raise SchemaError(complaint)


def _attempts(document: Node, complaint_of: Compile, forgiving: bool, coarse: bool) -> Iterator[NormalForm]:
    if not coarse:
        form = NormalForm(document, forgiving)
        yield form
        _drop_refused(form, complaint_of, forgiving)
        yield form
        form.separate()
        yield form
    if forgiving:
        yield NormalForm(document, forgiving, FALLIBLE)
        yield NormalForm(document, forgiving, FALLIBLE + STRUCTURAL)


def _grammar(schema: Node, is_arguments: bool) -> Lark:
    """Some reply formats embed each argument by itself, so each must compile by itself."""
    parts = [schema]
    if is_arguments and not is_plain(schema):
        definitions = {"$defs": schema.get("$defs", {})}
        parts += [part | definitions for part in schema.get("properties", {}).values() if isinstance(part, dict)]
    return Lark("start: " + " | ".join(lark_expression(JsonSchema(part, any_order=is_arguments)) for part in parts))


def _drop_refused(form: NormalForm, complaint_of: Compile, forgiving: bool) -> None:
    """Compile the fallible keywords of each place by themselves, and drop those that fail."""

    def fails(node: Node, keywords: list[str]) -> bool:
        sample = {keyword: node[keyword] for keyword in ("type", *keywords) if keyword in node}
        if "patternProperties" in sample:
            sample["patternProperties"] = dict.fromkeys(sample["patternProperties"], True)
        complaint = complaint_of(Lark(f"start: {json_expression(sample)}"))
        return bool(complaint) and (forgiving or not _is_unsatisfiable(complaint))

    for node in form.nodes():
        keywords = [keyword for keyword in ("const", "enum", *reversed(FALLIBLE)) if keyword in node]
        if keywords and fails(node, keywords):
            kept: list[str] = []
            for keyword in keywords:
                if fails(node, [*kept, keyword]):
                    form.drop(node, keyword)
                else:
                    kept.append(keyword)


def _is_unsatisfiable(complaint: str) -> bool:
    return "Unsatisfiable schema" in complaint

"""The Lark grammar of a whole reply: reasoning, then text, an answer in a given format, or tool calls.

The shard knows nothing of reasoning or tools. That constraints begin after the reasoning, and that free text
turns into a well-formed call as soon as it announces one, is all said here.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline_router.chat.formats import CallFormat
from shardline_router.chat.parser import END_THINK, THINK, ReplyShape, Thinking
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Grammar, JsonSchema, Lark
from shardline_router.grammar.lark import lark_expression, parse_schema
from shardline_router.grammar.structure import json_expression

MOST_CALLS = 16
"""In one reply. Left alone, a small model repeats a call until the context is full."""
# Keywords that can ask for properties other than those listed beside them.
_WIDENING = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf", "if"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Calls:
    """The calls that a reply may make."""

    parameters: Mapping[str, Mapping[str, Any] | None]
    """The schema of each function that may be called, by name."""
    required: bool
    parallel: bool


def reply_grammar(
    shape: ReplyShape, answer: Grammar | None, calls: Calls | None, marker_ids: Mapping[str, int]
) -> Grammar | None:
    """`marker_ids` has the markers that are tokens of their own. No text matches a special token."""
    if calls is None and (answer is None or shape.thinking is Thinking.NEVER):
        return answer
    rules = _Rules(marker_ids)
    is_free = shape.text_before_calls
    options = []
    if calls is None or not calls.required:
        options.append("TEXT?" if answer is None else rules.embed(answer))
    if calls is not None and shape.call_format is not None:
        options.append(rules.calls(calls, shape.call_format, after="TEXT" if is_free else ""))
    body = rules.add(" | ".join(options))

    if shape.thinking is Thinking.NEVER:
        return rules.finish(body)
    thought = rules.marker(END_THINK, after="TEXT") + ("" if is_free else " BREAKS?")
    if shape.thinking is Thinking.MAY_BEGIN:
        thought = f"({rules.marker(THINK, after='BLANKS' if is_free else '')} {thought})?"
    return rules.finish(f"{thought} {body}")


def _arguments_schema(name: str, parameters: Mapping[str, Any] | None) -> JsonSchema:
    schema = {"type": "object", **({"properties": {}} if parameters is None else parameters)}
    if schema["type"] != "object":
        raise InvalidRequest(f"the `parameters` of the function {name!r} must have the type `object`", "tools")
    # JSON Schema lets in any further key unless told otherwise, but a function takes only the arguments it lists.
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    if lists_all and not _WIDENING & schema.keys():
        schema["additionalProperties"] = False
    return JsonSchema(schema)


class _Rules:
    """Collects rules. Each method returns a Lark expression."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._lines = [r"TEXT: /(?s:.*)/", r"BLANKS: /[ \n]*/", r"BREAKS: /\n{1,2}/"]

    def finish(self, start: str) -> Lark:
        return Lark("\n".join([f"start: {start}", *self._lines]))

    def add(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {expression}")
        return name

    def embed(self, grammar: Grammar) -> str:
        """Each schema stays a document of its own, so its `$ref`s keep their meaning."""
        if isinstance(grammar, JsonSchema):
            return self.add(json_expression(parse_schema(grammar.schema)))
        return self.add(lark_expression(grammar))

    def literal(self, text: str) -> str:
        markers = "|".join(map(re.escape, self._marker_ids))
        parts = filter(None, re.split(f"({markers})", text) if markers else [text])
        return " ".join(f"<[{self._marker_ids[part]}]>" if part in self._marker_ids else _quote(part) for part in parts)

    def spelled(self, text: str, after: str) -> str:
        """`text` in ordinary tokens, after the terminal `after`. Being lazy, it wins over free text."""
        return self.add(f"{after} {_quote(text)}", "[lazy]")

    def marker(self, text: str, after: str) -> str:
        if text not in self._marker_ids:
            return self.spelled(text, after)
        if not after:
            return self.literal(text)
        # Free text can also spell the marker out, and a reader of the text cannot tell the difference.
        return f"({after}? {self.literal(text)} | {self.spelled(text, after)})"

    def calls(self, calls: Calls, form: CallFormat, after: str) -> str:
        """One call or several, after the terminal `after`."""
        endings = {
            name: f"{self.embed(_arguments_schema(name, parameters))} {self.literal(form.tail)}"
            for name, parameters in calls.parameters.items()
        }

        def call(leads: Sequence[str], write: Callable[[str], str]) -> str:
            # The lexer never backtracks, so what leads up to the arguments is one literal.
            ways = (f"{write(lead + form.head(name))} {ending}" for lead in leads for name, ending in endings.items())
            return self.add(" | ".join(ways))

        first = f"{self.marker(form.marker, after)} {call(form.openings, self.literal)}"
        if form.marker_is_optional:
            first += f" | {call(form.openings, lambda text: self.spelled(text, after))}"
        more = f"{call([form.separator], self.literal)}{{0,{MOST_CALLS - 1}}}" if calls.parallel else ""
        return f"({first}) {more} {self.literal(form.closing)}"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""The ways in which OpenAI, TGI, LoRAX and LightLLM ask for constrained output."""

from typing import Any, Literal

from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax
from pydantic import Field

from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import ANY_JSON_OBJECT, Choices, Grammar, JsonSchema, Lark, Regex
from shardline_router.http.body import Body, Integers
from shardline_router.http.call import Call

# The converter is written in Python, and its time grows faster than its input.
LONGEST_GBNF = 16_384
_NAMED_SCHEMA = {"name", "description", "strict", "schema"}
_WANTED = {"regex": "a string in `value`", "lark": "a string in `value`", "choice": "a list of strings in `value`"}


class GrammarBody(Body):
    type: Literal["regex", "json", "json_object", "json_schema", "choice", "lark", "text"]
    value: str | bool | dict[str, Any] | list[Any] | None = None
    """A pattern, a schema (or JSON text of one), a list of strings, or a Lark grammar. No schema means any object."""
    schema_: str | dict[str, Any] | None = Field(None, alias="schema")
    """LoRAX's name for `value`."""
    json_schema: dict[str, Any] | None = None
    """OpenAI's name for `value`: an object with a `name` and the `schema`."""

    def to_grammar(self, name: str) -> Grammar | None:
        values = [value for value in (self.json_schema, self.value, self.schema_) if value is not None]
        match self.type, values:
            case "text", _:
                return None
            case "regex", [str(pattern), *_]:
                return Regex(pattern)
            case "lark", [str(text), *_]:
                return Lark(text)
            case "choice", [list(options), *_] if all(isinstance(option, str) for option in options):
                return Choices(options)
            case "json" | "json_object", []:
                return ANY_JSON_OBJECT
            case "json_schema", [{"schema": str() | bool() | dict() as schema}, *_]:
                return JsonSchema(schema)
            case "json_schema", [dict(named), *_] if named is self.json_schema and named.keys() <= _NAMED_SCHEMA:
                return ANY_JSON_OBJECT
            case "json" | "json_object" | "json_schema", [str() | bool() | dict() as schema, *_]:
                return JsonSchema(schema)
        expected = _WANTED.get(self.type, "a JSON schema in `json_schema` or `value`")
        raise InvalidRequest(f"grammar is not valid: `{name}` of type `{self.type}` takes {expected}", name)


class Constraints(Body):
    """The parameters that constrain the output. At most one grammar may be given."""

    grammar: GrammarBody | None = None
    response_format: GrammarBody | None = None
    """LoRAX's name for `grammar`."""
    regular_constraint: str = ""
    """A regular expression."""
    guided_json: str | dict[str, Any] = ""
    """A JSON schema."""
    guided_grammar: str = ""
    """A grammar in GBNF or Lark, or `json` for any object."""
    allowed_token_ids: Integers = Field(default_factory=list)

    async def to_grammar(self, call: Call) -> Grammar | None:
        found: dict[str, Grammar | None] = {
            "grammar": self.grammar.to_grammar("grammar") if self.grammar else None,
            "response_format": self.response_format.to_grammar("response_format") if self.response_format else None,
            "regular_constraint": Regex(self.regular_constraint) if self.regular_constraint else None,
            "guided_json": JsonSchema(self.guided_json) if self.guided_json != "" else None,
        }
        if self.guided_grammar:
            found["guided_grammar"] = await call.service.offload(_guided_grammar, self.guided_grammar)
        given = {name: grammar for name, grammar in found.items() if grammar is not None}
        if len(given) > 1:
            raise InvalidRequest(f"give one constraint, not {' and '.join(f'`{name}`' for name in given)}")
        return next(iter(given.values()), None)


def _guided_grammar(text: str) -> Grammar:
    if text == "json":
        return ANY_JSON_OBJECT
    if "::=" not in text:
        return Lark(text)
    if len(text) > LONGEST_GBNF:
        raise InvalidRequest(f"a GBNF grammar may have {LONGEST_GBNF} characters; send a longer one as Lark")
    try:
        return Lark(text if is_lark_syntax(text) else gbnf_to_lark(text))
    except Exception as error:  # the converter raises plain `Exception`, among others
        raise InvalidRequest(f"grammar is not valid: {str(error)[:200]}", "guided_grammar") from error

"""A chat request as every dialect hands it over: the messages, the tools, and the options of the next turn."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from shardline_router.chat.template import Message
from shardline_router.core.errors import InvalidRequest

LONGEST_NAME = 256
"""Of a function or a special token. A prompt may repeat it for every message."""
MOST_TOOLS = 2048
"""Each schema is compiled by itself."""
# Keywords that can ask for properties other than those listed beside them.
_WIDENING = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf", "if"}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    """A JSON schema. None is a function without arguments."""
    strict: bool | None = None
    listed: bool = True
    """It is in the list at the prompt's start. Otherwise a message has its definition."""
    withdrawn: bool = False
    """It stays in the prompt, but may not be called."""
    exact_parameters: Mapping[str, Any] | None = None
    """Enforced in place of `parameters` and never loosened. The model is not shown it."""

    def for_template(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("name", "description", "parameters", "strict")}
        return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}

    def arguments_schema(self) -> dict[str, Any]:
        schema = dict(self.exact_parameters or self.parameters or {"properties": {}})
        if schema.get("type") in ("string", "integer", "number", "boolean", "array"):
            problem = f"the `parameters` of the function {self.name!r} must have the type `object`"
            raise InvalidRequest(f"{problem}, at #/type. Given: {schema['type']}", "tools")
        if schema.get("properties") == {} and not schema.get("required") and not _WIDENING & schema.keys():
            schema["additionalProperties"] = False
        return schema | {"type": "object"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """Raises InvalidRequest if its fields contradict each other."""

    messages: Sequence[Message]
    """As transformers' templates take them, without null fields.

    `content` is a text, or a list of `{"type": "text", "text": ...}` and `{"type": "image", "url": ...}`, or
    `content.unserved_part`. An assistant's message may have `reasoning_content` and `tool_calls`, and a tool's
    has a `tool_call_id`.
    """
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    """With `none` the model is not shown the tools."""
    allowed_tools: Collection[str] | None = None
    """The model is shown all the tools, but may call only these."""
    parallel_calls: bool = True
    tool_prompt: str | None = None
    """Appended to the last message when tools may be called."""
    reasoning_effort: str | None = None
    """`none` turns reasoning off. Any other turns it on, and is the template's to interpret."""
    reasoning_budget: int | None = None
    """The reasoning is closed after this many tokens."""
    continue_final_message: bool | None = None
    """By default, a final assistant message with text and no calls is continued."""
    add_generation_prompt: bool = True
    """Begin an assistant's turn, unless a message is continued."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template."""
    now: datetime | None = None
    """What the template takes for the present, in place of the clock."""

    def __post_init__(self) -> None:
        if not self.messages:
            raise InvalidRequest("`messages` cannot be empty", "messages")
        last = self.messages[-1]
        if self.continue_final_message and (last["role"] != "assistant" or "tool_calls" in last):
            problem = "`continue_final_message` needs a final assistant message without calls"
            raise InvalidRequest(problem, "continue_final_message")
        self._check_tools()
        self._check_variables()

    @property
    def continues(self) -> bool:
        last = self.messages[-1]
        can_continue = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
        return can_continue and self.continue_final_message is not False

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        tools = [tool for tool in self.tools if not tool.withdrawn]
        if self.allowed_tools is None:
            return tools
        allowed = set(self.allowed_tools)
        return [tool for tool in tools if tool.name in allowed]

    def _check_tools(self) -> None:
        if len(self.tools) > MOST_TOOLS:
            raise InvalidRequest(f"`tools` may have {MOST_TOOLS} entries at most. Given: {len(self.tools)}", "tools")
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise InvalidRequest("each function in `tools` must have a name of its own", "tools")
        for name in self.allowed_tools or ():
            if name not in names:
                shown = name[:LONGEST_NAME]
                raise InvalidRequest(f"`tool_choice` names {shown!r}, which is not in `tools`", "tool_choice")
        if self.tool_choice == "required" and not self.callable_tools:
            problem = "`tool_choice` requires a call, but there are no `tools` that can be served"
            raise InvalidRequest(problem, "tool_choice")

    def _check_variables(self) -> None:
        field = "chat_template_kwargs"
        for name, value in self.variables.items():
            if name in ("messages", "tools"):
                raise InvalidRequest(f"`{name}` belongs in the body, not in `{field}`", field)
            # A template may write a special token once for each message, which would multiply a long one.
            if name.endswith("_token") and len(str(value)) > LONGEST_NAME:
                raise InvalidRequest(f"a token in `{field}` may have {LONGEST_NAME} characters at most", field)

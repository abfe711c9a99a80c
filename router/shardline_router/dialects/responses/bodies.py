"""The body of `/v1/responses`, and the conversation that it spells."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from shardline_router.chat.conversation import Conversation, Tool
from shardline_router.chat.template import Message
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import ANY_JSON_OBJECT, Grammar, JsonSchema
from shardline_router.dialects.responses.items import Item, MessageItem
from shardline_router.dialects.turns import FunctionName, Name, TurnFields, only_tools_of_type
from shardline_router.http.body import Body, Integer, Strings


class FunctionTool(Body):
    type: Literal["function"] = "function"
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    """Arguments fit the schema with or without this."""


class FunctionChoice(Body):
    type: Literal["function"]
    name: str


class SomeFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionChoice] = Field(fail_fast=True)


ToolChoice = (
    Annotated[FunctionChoice | SomeFunctions, Field(discriminator="type")] | Literal["auto", "required", "none"]
)


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None
    """The answer fits the schema with or without this."""

    def to_grammar(self) -> Grammar | None:
        if self.type != "json_schema":
            return ANY_JSON_OBJECT if self.type == "json_object" else None
        if self.schema_ is None:
            raise InvalidRequest("`text.format.schema` is required", "text.format.schema")
        return JsonSchema(self.schema_)


class TextOptions(Body):
    format: TextFormat = Field(default_factory=TextFormat)


class ReasoningOptions(Body):
    effort: Name | None = None
    """`none` turns reasoning off. Any other value turns it on, and goes to the template."""
    summary: Name | None = None
    """With any value, a reasoning item has its whole text in `summary` and not in `content`."""


class ResponseRequest(TurnFields):
    input: Annotated[list[Item], Field(fail_fast=True)] | str = Field(default_factory=list, examples=["Name a river."])
    instructions: str | None = None
    """A system message, which a later response does not inherit."""
    previous_response_id: str | None = None
    """A stored response, whose input and output come before `input`."""
    store: bool = True
    max_output_tokens: Annotated[Integer, Field(ge=1)] | None = Field(None, examples=[20])
    """By default the answer may fill the context."""
    tools: list[Annotated[FunctionTool, only_tools_of_type("function")]] = Field(default_factory=list, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Strings = Field(default_factory=list)
    """Only `message.output_text.logprobs` has an effect."""
    top_logprobs: Annotated[Integer, Field(ge=0)] = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    """Nothing is ever dropped from a conversation, so `auto` is reported as ignored."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    """Comes back in the response."""

    background: bool = False
    """Not supported, nor are the two after it."""
    conversation: Any = None
    prompt: Any = None

    user: Any = None
    """Bookkeeping, without effect, as are the fields after it."""
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    @property
    def items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def to_conversation(self, history: Sequence[Message]) -> Conversation:
        """`history` has the messages of the previous response and of `input`."""
        if not history:
            raise InvalidRequest("`input` cannot be empty", "input")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        mode, allowed = self._choice()
        return Conversation(
            messages=[*system, *history],
            tools=[Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, FunctionChoice),
            reasoning_effort=self.reasoning.effort,
            continue_final_message=None if self._ends_unfinished() else False,
            variables=self.chat_template_kwargs,
        )

    def _ends_unfinished(self) -> bool:
        last = self.items[-1] if self.items else None
        return isinstance(last, MessageItem) and last.status in ("in_progress", "incomplete")

    def _choice(self) -> tuple[Literal["auto", "required", "none"], list[str] | None]:
        choice = self.tool_choice
        if isinstance(choice, FunctionChoice):
            return "required", [choice.name]
        if isinstance(choice, SomeFunctions):
            return choice.mode, [tool.name for tool in choice.tools]
        return choice, None

"""The bodies of `/v1/messages` and of its `count_tokens`, and the conversation that they spell."""

from typing import Annotated, Any, Literal

from pydantic import Field

from shardline_router.chat.abilities import THINKING
from shardline_router.chat.conversation import Conversation, Tool
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Grammar, JsonSchema
from shardline_router.dialects.anthropic.content import Cacheable, InputMessage, TextBlock
from shardline_router.dialects.turns import FunctionName, Name, TurnFields, only_tools_of_type
from shardline_router.http.body import Body, Integer, Strings


class ClientTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    """Arguments fit the schema with or without this."""
    eager_input_streaming: Any = None
    """Arguments are always streamed as they come."""


class ToolUseChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    """For the type `tool`."""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"
    """Any but `disabled` turns reasoning on."""


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Name | None = None
    """With `thinking`, the template's `reasoning_effort`."""
    format: OutputFormat | None = None


class CountTokensRequest(TurnFields, Cacheable):
    messages: list[InputMessage] = Field(fail_fast=True, examples=[[{"role": "user", "content": "Name a river."}]])
    """A final `assistant` message is continued."""
    system: Annotated[list[TextBlock], Field(fail_fast=True)] | str = ""
    tools: list[Annotated[ClientTool, only_tools_of_type("custom")]] = Field(default_factory=list, fail_fast=True)
    tool_choice: ToolUseChoice = Field(default_factory=ToolUseChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    """The older name of `output_config.format`."""
    metadata: Any = None
    """Bookkeeping, without effect, as is `service_tier`."""
    service_tier: Any = None

    def to_grammar(self) -> Grammar | None:
        wanted = self.output_config.format or self.output_format
        return JsonSchema(wanted.schema_) if wanted else None

    def to_conversation(self) -> Conversation:
        if not self.messages:
            raise InvalidRequest("`messages` cannot be empty", "messages")
        system = self.system if isinstance(self.system, str) else "\n\n".join(block.text for block in self.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += (message for given in self.messages for message in given.to_messages())
        thinks = self.thinking.type != "disabled"
        mode, allowed = self._choice()
        return Conversation(
            messages=messages,
            tools=[Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_calls=allowed is None and not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort if thinks else "none",
            variables={**dict.fromkeys(THINKING, thinks), **self.chat_template_kwargs},
        )

    def _choice(self) -> tuple[Literal["auto", "required", "none"], list[str] | None]:
        choice = self.tool_choice
        if choice.type == "any":
            return "required", None
        if choice.type != "tool":
            return choice.type, None
        if choice.name is None:
            raise InvalidRequest("`tool_choice.name` is required", "tool_choice.name")
        return "required", [choice.name]


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[Integer, Field(ge=1)] | None = Field(None, examples=[20])
    """By default the answer may fill the context."""
    stop_sequences: Strings = Field(default_factory=list)

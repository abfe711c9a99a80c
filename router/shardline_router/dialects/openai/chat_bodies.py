"""The body of `/v1/chat/completions`, and the conversation that it spells."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from shardline_router.chat import conversation
from shardline_router.chat.conversation import LONGEST_NAME, Conversation
from shardline_router.chat.template import Message
from shardline_router.core.errors import InvalidRequest
from shardline_router.dialects.openai.bodies import GenerationBody
from shardline_router.http.body import Body, Integer

Schema = dict[str, Any]


class ImageUrl(Body):
    url: str
    detail: str | None = None


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | str


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class CalledFunction(Body):
    name: str = Field(max_length=LONGEST_NAME)
    arguments: str | Schema = Field("{}", validation_alias=AliasChoices("arguments", "parameters"))
    description: Any = None


class PastToolCall(Body):
    id: str | int = ""
    type: str = "function"
    function: CalledFunction
    index: Any = None


class ChatMessage(Body):
    role: str
    """`system`, `developer`, `user`, `assistant`, `tool`, or another role that the model's template knows."""
    content: Annotated[list[Part], Field(fail_fast=True)] | str | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[PastToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str | int | None = None
    refusal: Any = None
    annotations: Any = None


class Function(Body):
    name: str = Field(pattern=r'^[^"\\\x00-\x1f]+$', max_length=LONGEST_NAME)
    description: str | None = None
    parameters: Schema | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool | None = None
    """Arguments fit the schema with or without this."""


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(GenerationBody):
    messages: list[ChatMessage] = Field(fail_fast=True, examples=[[{"role": "user", "content": "Name a river."}]])
    """A final `assistant` message is continued."""
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0)] = 0
    tools: list[Tool] = Field(default_factory=list, fail_fast=True)
    tool_choice: Tool | str = "auto"
    """`auto`, `required`, `none`, or a function, which may also be given by its bare name."""
    parallel_tool_calls: bool = True
    tool_prompt: str | None = None
    """Appended to the last message when tools may be called."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0

    @property
    def forced_function(self) -> str | None:
        if isinstance(self.tool_choice, Tool):
            return self.tool_choice.function.name
        return None if self.tool_choice in ("auto", "none", "required") else self.tool_choice

    def to_conversation(self) -> Conversation:
        forced = self.forced_function
        functions = [tool.function for tool in self.tools]
        return Conversation(
            messages=[_message(message, position) for position, message in enumerate(self.messages)],
            tools=[conversation.Tool(f.name, f.description, f.parameters, f.strict) for f in functions],
            tool_choice="auto" if self.tool_choice == "auto" else "none" if self.tool_choice == "none" else "required",
            allowed_tools=None if forced is None else [forced],
            parallel_calls=self.parallel_tool_calls and forced is None,
            tool_prompt=self.tool_prompt,
            variables=self.chat_template_kwargs,
        )


def _message(message: ChatMessage, position: int) -> Message:
    if message.content is None and message.role != "assistant":
        raise InvalidRequest(f"`messages[{position}].content` is required", f"messages[{position}].content")
    content = message.content or ""
    calls = [
        {"id": str(call.id), "type": "function", "function": call.function.model_dump(include={"name", "arguments"})}
        for call in message.tool_calls
    ]
    fields = {
        "role": message.role,
        "content": content if isinstance(content, str) else [_part(part) for part in content],
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": calls or None,
        "tool_call_id": None if message.tool_call_id is None else str(message.tool_call_id),
    }
    # Templates ask whether a key is there, not whether its value is null.
    return {name: value for name, value in fields.items() if value is not None}


def _part(part: Part) -> dict[str, str]:
    if isinstance(part, ImagePart):
        return {"type": "image", "url": part.image_url if isinstance(part.image_url, str) else part.image_url.url}
    return {"type": "text", "text": part.text}

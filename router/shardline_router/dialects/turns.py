"""The fields and message builders that OpenAI's Responses and Anthropic's Messages share."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from shardline_router.chat.content import Content, joined, parts_of
from shardline_router.chat.conversation import LONGEST_NAME
from shardline_router.chat.template import Message
from shardline_router.core.prompt import Parts
from shardline_router.core.request import Beams, Request
from shardline_router.dialects.sampling import OpenAiSampling
from shardline_router.dialects.tokens import token_ids
from shardline_router.http.body import Tenancy
from shardline_router.http.call import Call

Name = Annotated[str, Field(max_length=LONGEST_NAME)]
FunctionName = Annotated[Name, Field(pattern=r'^[^"\\\x00-\x1f]+$')]
TEXT_ARGUMENT = "input"


class TurnFields(OpenAiSampling, Tenancy):
    model: str | None = None
    """An adapter's name. Anything else is served by the base model, unless the server has --served-model-name."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template."""
    stream: bool = False

    async def to_request(self, call: Call) -> Request:
        """The request without its prompt and its length limits."""
        return Request(
            prompt="",
            adapter_id=await call.adapter_of(self.model),
            cache_salt=self.cache_salt,
            priority=self.priority,
            sampling=self.to_sampling(),
            beams=Beams(),
            cut_stop=True,
        )


def concatenated(contents: Sequence[Content]) -> Content:
    """Flatten contents into the parts that chat completions would get, so every route renders the same prompt."""
    parts = [part for content in contents if content for part in parts_of(content)]
    if not parts:
        return ""
    return parts


def with_images(text: str, images: Sequence[str]) -> Content:
    """Put images, in bare base64 or as `data:` links, before a text."""
    if not images:
        return text
    return [*({"type": "image", "url": image_link(image)} for image in images), *parts_of(text)]


def image_link(image: str) -> str:
    """The link needs no media type, since the file itself says what it is."""
    return image if image.startswith("data:") else f"data:;base64,{image}"


def assistant_message(content: Content, reasoning_texts: Sequence[str], calls: Sequence[Message]) -> Message:
    # Templates ask whether a key is there, not whether its value is empty.
    message: Message = {"role": "assistant", "content": content}
    reasoning = joined("\n\n", *reasoning_texts)
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def past_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_call(call_id: str, name: str, text: str) -> Message:
    """A past call of a tool that takes text. The model knows such a tool as a function of one string."""
    return past_call(call_id, name, {TEXT_ARGUMENT: text})


def served_name(call: Call, request: Request) -> str:
    return request.adapter_id or call.settings.model_names[0]


async def count_tokens(call: Call, request: Request) -> int:
    return len(await token_ids(call, Parts.of(request.prompt), request.add_special_tokens))

"""From a conversation to the prompt of the assistant's next turn."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from shardline_router.chat import history, tools
from shardline_router.chat.capabilities import Capabilities
from shardline_router.chat.content import joined
from shardline_router.chat.conversation import Conversation, Tool
from shardline_router.chat.escaping import Escaper
from shardline_router.chat.formats.description import CallStyle
from shardline_router.chat.template import ChatTemplate, Message, TemplateError
from shardline_router.chat.unreadable import image_links
from shardline_router.core.prompt import Parts
from shardline_router.core.request import Grammar


@dataclass(frozen=True, slots=True)
class Prompter:
    template: ChatTemplate
    capabilities: Capabilities
    escaper: Escaper

    def prompt(self, conversation: Conversation, style: CallStyle, answer: Grammar | None) -> str | Parts:
        offered = conversation.tools if conversation.callable_tools else ()
        listed = [self.escaper.tool(tool) for tool in offered if tool.listed]
        messages = self._with_tools(conversation, listed, style, answer)
        messages = history.with_known_roles(messages, self.capabilities)
        messages = [self.escaper.images(message, self.capabilities.image_roles) for message in messages]
        variables: dict[str, object] = {
            "add_generation_prompt": conversation.add_generation_prompt and not conversation.continues
        }
        if conversation.reasoning_effort:
            variables |= self.capabilities.reasoning_variables(conversation.reasoning_effort)
        if conversation.now:
            variables["strftime_now"] = conversation.now.strftime
        variables |= conversation.variables
        if "documents" in variables:
            variables["documents"] = self.escaper.value(variables["documents"])
        messages = history.with_native_fields(messages, self.capabilities)
        render = partial(
            self.template.render,
            [self.escaper.calls(message) for message in messages],
            variables=variables,
            continue_final_message=conversation.continues,
        )
        if listed and style.template_lists_tools:
            text = _with_listed_tools(render, listed)
        else:
            text = render(tools=self.capabilities.no_tools)
        return self.escaper.parts(text, image_links(conversation.messages))

    def _with_tools(
        self, conversation: Conversation, listed: Sequence[Tool], style: CallStyle, answer: Grammar | None
    ) -> list[Message]:
        """The escaped messages, and what the template does not write about tools, which may hold special tokens."""
        messages = [self.escaper.message(message) for message in conversation.messages]
        last = messages[-1]
        is_empty_reply = last["role"] == "assistant" and not last["content"] and "tool_calls" not in last
        if is_empty_reply and len(messages) > 1:
            messages.pop()
        asking = len(messages) - 1  # The message that the reply answers.
        if conversation.continues and asking > 0:
            asking -= 1

        def append(separator: str, text: str) -> None:
            content = joined(separator, messages[asking]["content"], self.escaper.text(text))
            messages[asking] = messages[asking] | {"content": content}

        if listed and conversation.tool_prompt:
            append("\n---\n", conversation.tool_prompt)
        calls = self.capabilities.calls
        template_writes_calls = style.template_writes_calls and calls and (listed or calls.without_tools)
        if not template_writes_calls:
            may_conclude = messages[asking]["role"] == "tool" and conversation.tool_choice != "required"
            if listed and may_conclude and not style.template_lists_tools:
                append("\n\n", tools.how_to_conclude(answer))
            messages = tools.with_calls_as_text(messages, style.text_opening, style.text_calls)
        if listed and not style.template_lists_tools:
            messages = tools.with_listing(messages, listed, style.example)
        return messages


def _with_listed_tools(render: Callable[..., str], listed: Sequence[Tool]) -> str:
    """Many templates fail on a missing description, a union or a reference, so simpler schemas are tried next."""
    with suppress(TemplateError):
        return render(tools=[tool.for_template() for tool in listed])
    with suppress(TemplateError):
        return render(tools=[tools.simplified(tool, "any").for_template() for tool in listed])
    return render(tools=[tools.simplified(tool, "string").for_template() for tool in listed])

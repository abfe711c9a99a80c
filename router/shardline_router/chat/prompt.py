"""From a conversation to the prompt of the assistant's next turn."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from shardline_router.chat import history, tools
from shardline_router.chat.abilities import Abilities
from shardline_router.chat.content import image_urls, joined
from shardline_router.chat.conversation import Conversation, Tool
from shardline_router.chat.formats.description import CallStyle
from shardline_router.chat.template import ChatTemplate, Message, TemplateError
from shardline_router.chat.typed import Marks
from shardline_router.core.prompt import Parts
from shardline_router.core.request import Grammar


@dataclass(frozen=True, slots=True)
class Prompter:
    template: ChatTemplate
    abilities: Abilities
    marks: Marks

    def prompt(self, conversation: Conversation, style: CallStyle, answer: Grammar | None) -> str | Parts:
        listed = conversation.tools if conversation.callable_tools else ()
        if not (listed and style.template_lists_tools):
            return self._render(conversation, listed, style, answer)
        # Many templates fail on a missing description, a union or a reference, which the user cannot help.
        with suppress(TemplateError):
            return self._render(conversation, listed, style, answer)
        with suppress(TemplateError):
            return self._render(conversation, [tools.simplified(tool, "any") for tool in listed], style, answer)
        return self._render(conversation, [tools.simplified(tool, "string") for tool in listed], style, answer)

    def _render(
        self, conversation: Conversation, listed: Sequence[Tool], style: CallStyle, answer: Grammar | None
    ) -> str | Parts:
        messages = history.with_known_roles(self._with_tools(conversation, listed, style, answer), self.abilities)
        shown = [tool.for_template() for tool in listed if style.template_lists_tools]
        variables: dict[str, object] = {
            "add_generation_prompt": conversation.add_generation_prompt and not conversation.continues
        }
        if effort := conversation.reasoning_effort:
            variables |= self.abilities.reasoning_variables(effort)
        text = self.template.render(
            history.spelled([self.marks.message(message) for message in messages], self.abilities),
            tools=self.marks.tools(shown) or self.abilities.no_tools,
            variables={**variables, **conversation.variables},
            continue_final_message=conversation.continues,
        )
        return self.marks.parts(text, [url for message in messages for url in image_urls(message["content"])])

    def _with_tools(
        self, conversation: Conversation, listed: Sequence[Tool], style: CallStyle, answer: Grammar | None
    ) -> list[Message]:
        """The messages, with all that the template does not say about tools."""
        messages = list(conversation.messages)
        last = messages[-1]
        if last["role"] == "assistant" and not (last["content"] or "tool_calls" in last):
            messages = messages[:-1] or messages
        asking = max(len(messages) - 2, 0) if conversation.continues else len(messages) - 1

        def append(separator: str, text: str) -> None:
            messages[asking] = messages[asking] | {"content": joined(separator, messages[asking]["content"], text)}

        if listed and conversation.tool_prompt:
            append("\n---\n", conversation.tool_prompt)
        native = self.abilities.calls
        if not (style.template_writes_calls and native and (listed or native.without_tools)):
            may_conclude = messages[asking]["role"] == "tool" and conversation.tool_choice != "required"
            if listed and may_conclude and not style.template_lists_tools:
                append("\n\n", tools.how_to_conclude(answer))
            messages = tools.with_calls_as_text(messages, *style.as_text)
        if listed and not style.template_lists_tools:
            messages = tools.with_listing(messages, listed, style.example)
        return messages

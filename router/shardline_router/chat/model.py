"""From a conversation to the prompt, the grammar and the shape of the assistant's next turn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardline_router.chat.content import text_of
from shardline_router.chat.conversation import Conversation
from shardline_router.chat.escaping import Escaper
from shardline_router.chat.formats.description import CallStyle, Markers, ReplyFormat, ReplyShape, Stage
from shardline_router.chat.formats.learn import generic_style, learn_style
from shardline_router.chat.probe import Prober
from shardline_router.chat.prompt import Prompter
from shardline_router.chat.reader import ReplyReader
from shardline_router.chat.results import in_call_order
from shardline_router.chat.template import ChatTemplate
from shardline_router.chat.unreadable import without_unreadable
from shardline_router.core.prompt import Parts
from shardline_router.core.request import Grammar, JsonSchema, ReasoningBudget, Request
from shardline_router.text.controls import control_tokens
from shardline_router.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Turn:
    """The prompt of the assistant's next turn, and what its reply may hold."""

    prompt: str | Parts
    shape: ReplyShape
    continued_text: str
    """The answer's text so far, where a message is continued."""
    extra_eos_token_ids: Sequence[int]
    """The template's EOS, if it is not the model's: an adapter may bring ChatML to a base model."""
    reasoning_budget: ReasoningBudget | None

    def request(self, base: Request, grammar: Grammar | None) -> Request:
        extra_eos_token_ids = base.extra_eos_token_ids
        if self.extra_eos_token_ids and not base.ignore_eos:
            extra_eos_token_ids = [*extra_eos_token_ids, *self.extra_eos_token_ids]
        return replace(
            base,
            extra_eos_token_ids=extra_eos_token_ids,
            prompt=self.prompt,
            add_special_tokens=False,  # the template has written them
            grammar=grammar,
            reasoning_budget=self.reasoning_budget,
            grammar_prefix="" if self.shape.free_text else self.continued_text,
            reader=partial(ReplyReader, self.shape, self.shape.marker_ids()),
        )


class ChatModel:
    """A chat template, and all that was learned from it when it was loaded."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        *,
        accepts_images: bool = False,
        allow_control_tokens: bool = False,
    ) -> None:
        self._accepts_images = accepts_images
        self._markers = Markers.of(tokenizer)
        self._extra_eos_token_ids = []
        template_eos = tokenizer.token_id(template.special_tokens.get("eos_token", ""))
        if template_eos is not None and template_eos not in tokenizer.eos_token_ids:
            self._extra_eos_token_ids.append(template_eos)
        end_ids = [*tokenizer.eos_token_ids, *self._extra_eos_token_ids]

        prober = Prober(template, self._markers, [tokenizer.token_text(token_id) for token_id in end_ids])
        capabilities = prober.capabilities
        self._style = learn_style(prober, tokenizer.config.get("response_template"))
        self._generic = generic_style(self._style.form)

        escaped_tokens: list[str] = []
        if not allow_control_tokens:
            escaped_tokens += control_tokens(tokenizer.backend, tokenizer.special_ids).values()
            if accepts_images and capabilities.image_token:
                escaped_tokens.append(capabilities.image_token)
        tags = self._style.form.reasoning
        reasoning_tags = tags.open + tags.close if tags else ""
        escaper = Escaper(escaped_tokens, reasoning_tags, capabilities.image_token)
        self._prompter = Prompter(template, capabilities, escaper)

    @property
    def reasons(self) -> bool:
        """Whether its replies can begin with reasoning."""
        return self._style.form.reasoning is not None

    def turn(
        self, conversation: Conversation, functions: Mapping[str, Mapping[str, Any]], answer: Grammar | None = None
    ) -> Turn:
        """Render the prompt, which blocks.

        `functions` has the callable tools' schemas in normal form. `answer` formats a reply without a tool call.
        """
        conversation = without_unreadable(conversation, self._accepts_images)
        # Moving results can leave an assistant's message last. Only one that the client sent last is continued.
        messages = in_call_order(conversation.messages)
        conversation = replace(conversation, messages=messages, continue_final_message=conversation.continues)
        style = self._style_for(conversation, answer)
        form = style.form
        prompt = self._prompter.prompt(conversation, style, answer)
        continued_text = trimmed_whitespace = ""
        if conversation.continues:
            message = text_of(conversation.messages[-1]["content"])
            stage, continued_text = _stage_within(message.rstrip(), form)
            trimmed_whitespace = message.removeprefix(message.rstrip())
        else:
            stage = _stage_after(Parts.of(prompt).text, form)
            empty_reasoning = _empty_reasoning(stage, form)
            if conversation.reasoning_effort == "none" and empty_reasoning:
                prompt = _extended(prompt, empty_reasoning)
                stage = Stage.AFTER_REASONING
        call_required = conversation.tool_choice == "required"
        shape = ReplyShape(
            form=form,
            markers=self._markers,
            stage=stage,
            functions=functions,
            call_required=call_required,
            parallel_calls=conversation.parallel_calls,
            free_text=answer is None and not call_required,
            trimmed_whitespace=trimmed_whitespace,
        )
        budget = _reasoning_budget(conversation.reasoning_budget, stage, form)
        return Turn(prompt, shape, continued_text, self._extra_eos_token_ids, budget)

    def _style_for(self, conversation: Conversation, answer: Grammar | None) -> CallStyle:
        may_choose = conversation.tool_choice == "auto" and conversation.callable_tools
        opening = self._style.form.at_start.calls[0]
        if may_choose and isinstance(answer, JsonSchema) and opening.lstrip().startswith(("{", "[{")):
            return self._generic  # The model's own calls are bare JSON, and could not be told from the answer.
        return self._style


def _extended(prompt: str | Parts, text: str) -> str | Parts:
    if isinstance(prompt, str):
        return prompt + text
    return Parts([*prompt.parts, text])


def _reasoning_budget(tokens: int | None, stage: Stage, form: ReplyFormat) -> ReasoningBudget | None:
    tags = form.reasoning
    if tokens is None or tags is None or stage not in (Stage.START, Stage.REASONING):
        return None
    return ReasoningBudget(tokens=tokens, start=tags.open, end=tags.close, opened=stage is Stage.REASONING)


def _stage_after(prompt: str, form: ReplyFormat) -> Stage:
    """A generation prompt may already have opened or closed the reasoning, or opened the text."""
    prompt, tags = prompt.rstrip(), form.reasoning
    # Where text has a channel, the marker that closes the reasoning closes every message, so it tells nothing.
    if tags and form.at_start.text_is_bare and prompt.endswith(tags.close):
        return Stage.AFTER_REASONING
    if tags and prompt.endswith(tags.open.strip()):
        return Stage.REASONING
    if not form.at_start.text_is_bare and prompt.endswith(form.at_start.text[0].strip()):
        return Stage.TEXT
    return Stage.START


def _stage_within(message: str, form: ReplyFormat) -> tuple[Stage, str]:
    """The stage at the end of a message that is continued, and the answer's text so far."""
    if form.reasoning is None:
        return Stage.TEXT, message
    _, closed, text = message.rpartition(form.reasoning.close)
    if form.reasoning.open.strip() in text:
        return Stage.REASONING, ""
    if closed and not text:
        return Stage.AFTER_REASONING, ""
    if closed:
        return Stage.TEXT, text.lstrip()
    return Stage.TEXT, message


def _empty_reasoning(stage: Stage, form: ReplyFormat) -> str:
    """What skips the reasoning where the template has no switch: it opens the reasoning itself, or has a channel."""
    if form.reasoning and stage is Stage.REASONING:
        return form.reasoning.close
    if form.reasoning and stage is Stage.START and not form.at_start.text_is_bare:
        return form.reasoning.open + form.reasoning.close
    return ""

"""Tokenizes what a classifier or a reward model reads: texts, pairs of texts, and conversations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shardline_common.settings import RouterSettings
from shardline_router.admission.framing import EncodedInput, SpecialTokens
from shardline_router.admission.inputs import InputEncoder, InputOptions, check_count
from shardline_router.chat.escaping import Escaper
from shardline_router.chat.template import ChatTemplate, Message
from shardline_router.core.errors import InvalidRequest, Phrase
from shardline_router.core.prompt import Parts
from shardline_router.text.controls import control_tokens


@dataclass(frozen=True, slots=True)
class Pair:
    first: str
    second: str


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    add_generation_prompt: bool = False


ClassifierInput = str | Sequence[int] | Pair | Chat


class ClassifierEncoder:
    def __init__(self, inputs: InputEncoder, settings: RouterSettings) -> None:
        self._settings = settings
        self._pairs = self._singles = inputs
        template = inputs.pooling.template
        if template is not None and not template.required:
            # As in transformers, a text stays plain. A client that wants the chat template sends a conversation.
            self._singles = replace(inputs, framing=SpecialTokens(inputs.pooling, inputs.tokenizer))

    def encode(self, inputs: Sequence[ClassifierInput], options: InputOptions) -> list[EncodedInput]:
        """This tokenizes, so call it off the event loop."""
        check_count(len(inputs))
        return [self._encode(each, index, options) for index, each in enumerate(inputs)]

    def _encode(self, given: ClassifierInput, index: int, options: InputOptions) -> EncodedInput:
        if isinstance(given, Pair):
            if not given.first:
                raise InvalidRequest(Phrase("{prompt} has a pair without a first text at index {}", index), "prompt")
            (pair,) = self._pairs.pairs(given.first, [given.second], options, index)
            return pair
        if isinstance(given, Chat):
            given = self._render(given)
            options = replace(options, add_special_tokens=False)  # The template has written them.
        (single,) = self._singles.single([given], options, index)
        if not single.token_ids:
            raise InvalidRequest(Phrase("{prompt} has no tokens at index {}", index), "prompt")
        # It may be in a batch with pairs, and a model reads token types only if every input has them.
        token_types = [0] * len(single.token_ids)
        return replace(single, pooled=replace(single.pooled, token_types=token_types))

    def _render(self, chat: Chat) -> list[int]:
        messages = [self._escaper.value(message) for message in chat.messages]
        text = self._template.render(messages, variables={"add_generation_prompt": chat.add_generation_prompt})
        prompt = Parts.of(self._escaper.parts(text, links=()))
        return self._singles.tokenizer.encode_parts(prompt, add_special_tokens=False)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate.load(self._settings.model_path, self._settings.tokenizer_config_path)

    @cached_property
    def _escaper(self) -> Escaper:
        tokenizer = self._singles.tokenizer
        escaped: list[str] = []
        if not self._settings.allow_control_tokens:
            escaped += control_tokens(tokenizer.backend, tokenizer.special_ids).values()
        return Escaper(escaped, reasoning_tags="", image_token=None)

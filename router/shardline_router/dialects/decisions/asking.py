"""Asks a chat model multiple-choice questions about one state, and reads the answers off its next token.

The state comes first in every prompt, so it is computed once. Options are labelled with letters, the assistant's turn
is begun up to the letter, and the letters' probabilities are normalized.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from string import ascii_uppercase
from typing import NamedTuple

from shardline_router.chat.content import Content, joined, parts_of
from shardline_router.chat.conversation import Conversation
from shardline_router.chat.template import Message
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.prompt import MediaLink, Parts
from shardline_router.core.request import Request, Result
from shardline_router.dialects.turns import served_name
from shardline_router.http.body import Tenancy
from shardline_router.http.call import Call
from shardline_router.text.tokenizer import Tokenizer

MOST_QUESTIONS = 400
MOST_OPTIONS = 255
MOST_LEVELS = 10
"""These three are OpenAI's limits."""
MOST_REPEATED_CHARACTERS = 2**25
"""The size of a body bounds the state, but not its copies in every question's prompt."""
REPLY_START = "Answer:"


class DecisionFields(Tenancy):
    model: str | None = None
    """The model's name or an adapter's."""


class Option(NamedTuple):
    name: str
    description: str | None = None


@dataclass(frozen=True, slots=True)
class Question:
    instructions: Content
    options: Sequence[Option]

    @staticmethod
    def yes_or_no(instructions: Content, if_true: str | None = None, if_false: str | None = None) -> "Question":
        """Its first option is yes."""
        return Question(instructions, [Option("Yes", if_true), Option("No", if_false)])


@dataclass(frozen=True, slots=True)
class Decision:
    probabilities: list[float]
    """One for each option. They add up to 1."""
    confidence: float
    """The model's own probability of the best option's letter, out of all that it could have written."""

    @property
    def best(self) -> int:
        return self.probabilities.index(max(self.probabilities))

    @property
    def expected_level(self) -> float:
        return sum(level * probability for level, probability in enumerate(self.probabilities))


@dataclass(frozen=True, slots=True)
class Decisions:
    model: str
    answers: list[Decision]
    input_tokens: int
    """Of all the prompts together."""
    cached_tokens: int
    """Those of them that were not computed for their own prompt."""


class Label(NamedTuple):
    text: str
    token_ids: frozenset[int]
    """Its spellings as one token, with and without a leading space."""


async def decide(
    call: Call, body: DecisionFields, state: Sequence[Message], questions: Sequence[Question]
) -> Decisions:
    _check_size(state, len(questions))
    for content in [*(message["content"] for message in state), *(each.instructions for each in questions)]:
        _check_readable(content, call.service.accepts_images)
    most_options = max(len(question.options) for question in questions)
    labels = await call.offload(_labels, call.service.tokenizer, most_options)
    base = Request(
        prompt="",
        adapter_id=await call.adapter_of(body.model),
        cache_salt=body.cache_salt,
        priority=body.priority,
        max_new_tokens=1,
        shares_prefix=True,
    )
    requests = []
    for question in questions:
        token_ids = [token_id for label in labels[: len(question.options)] for token_id in label.token_ids]
        request = await call.chat_request(partial(_conversation, state, question, labels), base)
        requests.append(replace(request, prompt=_with_required_media(request.prompt), label_token_ids=token_ids))
    results = await call.generate(requests)
    answered = zip(questions, results, strict=True)
    return Decisions(
        model=served_name(call, base),
        answers=[_read(result, labels[: len(question.options)]) for question, result in answered],
        input_tokens=sum(len(result.prompt.token_ids) for result in results),
        cached_tokens=sum(result.answers[0].finish.cached_tokens for result in results),
    )


def as_text(value: object) -> str:
    """A state or an instruction may be any JSON value."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _check_size(state: Sequence[Message], copies: int) -> None:
    size = len(json.dumps(state, ensure_ascii=False))
    if size * copies > MOST_REPEATED_CHARACTERS:
        raise InvalidRequest(
            f"the input's characters, counted once for each of `questions`, must be at most "
            f"{MOST_REPEATED_CHARACTERS}. Given: {size} times {copies}. Send the questions in several calls",
            "questions",
        )


def _check_readable(content: Content, accepts_images: bool) -> None:
    """A chat would go on with a note in place of such a part. A decision without its evidence would mislead."""
    for part in parts_of(content):
        if part["type"] == "unserved":
            raise InvalidRequest(f"content of type {part['kind']!r} is not served; send it as text", "prompt")
        if part["type"] == "image" and not accepts_images:
            raise InvalidRequest("this model takes no images", "prompt")


def _with_required_media(prompt: str | Sequence[int] | Parts) -> Parts:
    parts = Parts.of(prompt).parts
    return Parts([replace(part, fallback=None) if isinstance(part, MediaLink) else part for part in parts])


def _labels(tokenizer: Tokenizer, count: int) -> list[Label]:
    """A to Z and then AA, AB and so on, but only those that the tokenizer has as one token."""
    labels = []
    for text in chain(ascii_uppercase, map("".join, product(ascii_uppercase, repeat=2))):
        spellings = (tokenizer.encode(each, add_special_tokens=False) for each in (text, " " + text))
        token_ids = {ids[0] for ids in spellings if len(ids) == 1} - tokenizer.special_ids  # without the unknown token
        if token_ids:
            labels.append(Label(text, frozenset(token_ids)))
        if len(labels) == count:
            return labels
    rule = f"this model has tokens to label only {len(labels)} options of a question. Given: {count}"
    raise InvalidRequest(rule, "questions")


def _conversation(state: Sequence[Message], question: Question, labels: Sequence[Label]) -> Conversation:
    lines = []
    for label, option in zip(labels, question.options, strict=False):
        description = f": {option.description}" if option.description else ""
        lines.append(f"{label.text}. {option.name}{description}")
    lines.append("Answer with the letter of the best option.")
    asked = joined("\n", joined(" ", "Question:", question.instructions), "\n".join(lines))
    messages = list(state)
    if messages and messages[-1]["role"] == "user":
        asked = joined("\n\n", messages.pop()["content"], asked)
    messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": REPLY_START}]
    return Conversation(messages=messages, reasoning_effort="none")


def _read(result: Result, labels: Sequence[Label]) -> Decision:
    (token,) = result.answers[0].tokens
    # Relative to the best label, so that the sum cannot underflow however unlikely they all are.
    odds = {each.id: math.exp(each.logprob - token.logprob) for each in token.alternatives}
    weights = [sum(odds.get(token_id, 0.0) for token_id in sorted(label.token_ids)) for label in labels]
    total = sum(weights)
    return Decision([weight / total for weight in weights], min(max(weights) * math.exp(token.logprob), 1.0))

"""`/v1/decisions`, as OpenAI's client sends and reads it."""

from typing import Annotated, Literal

from aiohttp import web
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictStr

from shardline_router.chat.template import Message
from shardline_router.dialects.decisions.asking import (
    MOST_LEVELS,
    MOST_OPTIONS,
    MOST_QUESTIONS,
    Decision,
    DecisionFields,
    Option,
    Question,
    as_text,
    decide,
)
from shardline_router.dialects.responses.items import (
    CallItem,
    CallOutputItem,
    CustomCallItem,
    ItemContent,
    MessageItem,
    content_of,
    messages_of,
)
from shardline_router.dialects.unserved import ByType, Unserved
from shardline_router.http.body import Body
from shardline_router.http.call import Call
from shardline_router.http.encoding import JsonObject


def _json_as_text(content: object) -> object:
    """Only this route has parts of the type `input_json`."""
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        if isinstance(part, dict) and part.get("type") == "input_json":
            part = {"type": "input_text", "text": as_text(part.get("data"))}
        parts.append(part)
    return parts


DecisionContent = Annotated[ItemContent, BeforeValidator(_json_as_text)]


class InputMessage(MessageItem):
    content: DecisionContent


InputItem = Annotated[InputMessage | CallItem | CustomCallItem | CallOutputItem | Unserved, ByType(default="message")]


class QuestionFields(Body):
    name: str | None = None
    instructions: DecisionContent


class PredicateAnswer(JsonObject):
    type: Literal["predicate"]
    name: str | None
    probability: float


class PredicateQuestion(QuestionFields):
    type: Literal["predicate"]

    def to_question(self) -> Question:
        return Question.yes_or_no(content_of(self.instructions))

    def answer(self, decision: Decision) -> PredicateAnswer:
        return {"type": "predicate", "name": self.name, "probability": decision.probabilities[0]}


class ChoiceOption(Body):
    value: StrictStr | StrictBool
    description: str | None = None


class ChoiceProbability(JsonObject):
    value: str | bool
    probability: float


class ChoiceAnswer(JsonObject):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    probabilities: list[ChoiceProbability]
    confidence: float


def _distinct(choices: list[ChoiceOption]) -> list[ChoiceOption]:
    if len({choice.value for choice in choices}) < len(choices):
        raise ValueError("each choice must have a `value` of its own")
    return choices


class ChoiceQuestion(QuestionFields):
    type: Literal["choice"]
    choices: Annotated[
        list[ChoiceOption], Field(min_length=2, max_length=MOST_OPTIONS, fail_fast=True), AfterValidator(_distinct)
    ]

    def to_question(self) -> Question:
        options = [Option(as_text(choice.value), choice.description) for choice in self.choices]
        return Question(content_of(self.instructions), options)

    def answer(self, decision: Decision) -> ChoiceAnswer:
        paired = zip(self.choices, decision.probabilities, strict=True)
        return {
            "type": "choice",
            "name": self.name,
            "choice": self.choices[decision.best].value,
            "probabilities": [{"value": choice.value, "probability": probability} for choice, probability in paired],
            "confidence": decision.confidence,
        }


class Level(Body):
    label: str
    description: str | None = None


class LevelProbability(JsonObject):
    value: int
    label: str
    probability: float


class ScoreAnswer(JsonObject):
    type: Literal["score"]
    name: str | None
    score: float
    """The expected level, counted from 0."""
    probabilities: list[LevelProbability]
    confidence: float


class ScoreQuestion(QuestionFields):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=2, max_length=MOST_LEVELS, fail_fast=True)
    """Lowest first."""

    def to_question(self) -> Question:
        options = [Option(level.label, level.description) for level in self.levels]
        return Question(content_of(self.instructions), options)

    def answer(self, decision: Decision) -> ScoreAnswer:
        probabilities = [
            LevelProbability(value=index, label=level.label, probability=decision.probabilities[index])
            for index, level in enumerate(self.levels)
        ]
        return {
            "type": "score",
            "name": self.name,
            "score": decision.expected_level,
            "probabilities": probabilities,
            "confidence": decision.confidence,
        }


AnyQuestion = Annotated[PredicateQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]


class DecisionsRequest(DecisionFields):
    input: str | Annotated[list[InputItem], Field(fail_fast=True)] = Field(examples=["I was charged twice."])
    questions: list[AnyQuestion] = Field(
        min_length=1,
        max_length=MOST_QUESTIONS,
        fail_fast=True,
        examples=[[{"type": "predicate", "name": "billing", "instructions": "Is this about a payment?"}]],
    )
    safety_identifier: str | None = None
    """Bookkeeping, without effect, as is the next."""
    prompt_cache_key: str | None = None

    def to_state(self) -> list[Message]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return list(messages_of(self.input))


class InputDetails(JsonObject):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(JsonObject):
    reasoning_tokens: int


class DecisionUsage(JsonObject):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class DecisionsReply(JsonObject):
    model: str
    answers: list[PredicateAnswer | ChoiceAnswer | ScoreAnswer]
    usage: DecisionUsage


async def decisions(call: Call, body: DecisionsRequest) -> web.Response:
    decided = await decide(call, body, body.to_state(), [question.to_question() for question in body.questions])
    usage: DecisionUsage = {
        "input_tokens": decided.input_tokens,
        "input_tokens_details": {"cached_tokens": decided.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": decided.input_tokens,
    }
    answers = [question.answer(answer) for question, answer in zip(body.questions, decided.answers, strict=True)]
    return call.json(DecisionsReply(model=decided.model, answers=answers, usage=usage))

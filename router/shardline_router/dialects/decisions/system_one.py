"""`/v1/systemone`, as Ollama's client sends and reads it."""

from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field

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
from shardline_router.dialects.ollama.bodies import KeepAlive
from shardline_router.dialects.turns import with_images
from shardline_router.http.body import Body, Strings
from shardline_router.http.call import Call
from shardline_router.http.encoding import JsonObject

TextOrJson = str | dict[str, Any] | list[Any]


class NoulCriteria(Body):
    true: str | None = None
    false: str | None = None


class NoulResult(JsonObject):
    type: Literal["noul"]
    noul: float
    """The probability of true."""


class Noul(Body):
    type: Literal["noul"]
    instructions: TextOrJson
    criteria: NoulCriteria = Field(default_factory=NoulCriteria)

    def to_question(self) -> Question:
        return Question.yes_or_no(as_text(self.instructions), self.criteria.true, self.criteria.false)

    def answer(self, decision: Decision) -> NoulResult:
        return {"type": "noul", "noul": decision.probabilities[0]}


class ChoiceResult(JsonObject):
    type: Literal["choice"]
    choice: str
    probabilities: dict[str, float]
    confidence: float


class NamedChoice(Body):
    type: Literal["choice"]
    instructions: TextOrJson
    criteria: dict[str, str | None] = Field(min_length=2, max_length=MOST_OPTIONS)
    """Each option's name and description."""

    def to_question(self) -> Question:
        return Question(as_text(self.instructions), [Option(*entry) for entry in self.criteria.items()])

    def answer(self, decision: Decision) -> ChoiceResult:
        return {
            "type": "choice",
            "choice": list(self.criteria)[decision.best],
            "probabilities": dict(zip(self.criteria, decision.probabilities, strict=True)),
            "confidence": decision.confidence,
        }


class ScoreResult(JsonObject):
    type: Literal["score"]
    score: float
    """The expected level, counted from 0."""
    legend: dict[str, str]
    probabilities: dict[str, float]
    confidence: float


class LevelScore(Body):
    type: Literal["score"]
    instructions: TextOrJson
    criteria: list[str] = Field(min_length=2, max_length=MOST_LEVELS, fail_fast=True)
    """Each level's description, lowest first."""

    def to_question(self) -> Question:
        return Question(as_text(self.instructions), [Option(level) for level in self.criteria])

    def answer(self, decision: Decision) -> ScoreResult:
        levels = [str(index) for index in range(len(self.criteria))]
        return {
            "type": "score",
            "score": decision.expected_level,
            "legend": dict(zip(levels, self.criteria, strict=True)),
            "probabilities": dict(zip(levels, decision.probabilities, strict=True)),
            "confidence": decision.confidence,
        }


class SystemOneRequest(DecisionFields, KeepAlive):
    state: TextOrJson = Field(examples=["I was charged twice."])
    questions: dict[str, Annotated[Noul | NamedChoice | LevelScore, Field(discriminator="type")]] = Field(
        min_length=1,
        max_length=MOST_QUESTIONS,
        examples=[{"billing": {"type": "noul", "instructions": "Is this about a payment?"}}],
    )
    images: Strings = Field(default_factory=list)
    """In base64, or as `data:` links."""

    def to_state(self) -> list[Message]:
        return [{"role": "user", "content": with_images(as_text(self.state), self.images)}]


class SystemOneUsage(JsonObject):
    input_tokens: int
    output_tokens: int


class SystemOneReply(JsonObject):
    model: str
    answers: dict[str, NoulResult | ChoiceResult | ScoreResult]
    usage: SystemOneUsage


async def system_one(call: Call, body: SystemOneRequest) -> web.Response:
    body.apply_keep_alive(call)
    questions = [question.to_question() for question in body.questions.values()]
    decided = await decide(call, body, body.to_state(), questions)
    answered = zip(body.questions.items(), decided.answers, strict=True)
    answers = {name: question.answer(answer) for (name, question), answer in answered}
    usage = SystemOneUsage(input_tokens=decided.input_tokens, output_tokens=0)
    return call.json(SystemOneReply(model=decided.model, answers=answers, usage=usage))

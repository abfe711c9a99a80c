"""Classification: Text Embeddings Inference's `/predict`, vLLM's `/classify`, and the Hub's text classification."""

import time
from collections.abc import Sequence
from typing import Annotated, Literal, cast

from aiohttp import web
from pydantic import Field

from shardline_router.admission.classifier_inputs import Chat, ClassifierInput, Pair
from shardline_router.core.errors import InvalidRequest
from shardline_router.dialects.embeddings.bodies import EmbeddingUsage, ModelFields, Reading, TextReading, Texts
from shardline_router.dialects.embeddings.handlers import encode_entries, model_name, report_truncation, usage_of
from shardline_router.http.body import Body, Integer
from shardline_router.http.call import Call
from shardline_router.http.encoding import Encoded, JsonObject
from shardline_router.service.embedder import Activation, Vectors

TextOrPair = Annotated[list[str], Field(min_length=1, max_length=2, fail_fast=True)]
TextsOrPairs = Annotated[list[TextOrPair], Field(fail_fast=True)]


class PredictRequest(ModelFields, Reading):
    inputs: str | TextOrPair | TextsOrPairs = Field(examples=["The crossing was lovely."])
    """A text, a pair `[a, b]`, or a batch such as `[[a], [a, b]]`. Two bare strings are a pair, and not a batch."""
    raw_scores: bool = False
    """Logits, without the softmax or the sigmoid."""

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, list) and all(isinstance(entry, list) for entry in self.inputs)

    def to_inputs(self) -> Sequence[ClassifierInput]:
        if isinstance(self.inputs, str):
            return [self.inputs]
        batch = cast("list[list[str]]", self.inputs if self.is_batch else [self.inputs])
        return [Pair(*texts) if len(texts) == 2 else texts[0] for texts in batch]


class PipelineParameters(Body):
    top_k: Annotated[Integer, Field(ge=1)] | None = None
    function_to_apply: Activation | None = None


class PipelineRequest(ModelFields, Reading):
    """What `huggingface_hub` sends to `POST /`."""

    inputs: Texts
    parameters: PipelineParameters


class TextMessage(Body):
    role: str
    content: str


class ClassifyRequest(ModelFields, TextReading):
    input: Texts | None = Field(None, examples=[["The crossing was lovely."]])
    messages: list[TextMessage] = Field(default_factory=list, fail_fast=True)
    """In place of `input`: one conversation, which goes through the chat template, as reward models expect."""
    add_generation_prompt: bool = False
    truncate: bool = False
    """Cut an input that is too long, which is otherwise refused."""
    use_activation: bool = True
    """If false, `probs` has the logits."""
    user: str | None = None

    def to_inputs(self) -> Sequence[ClassifierInput]:
        if (self.input is None) == (not self.messages):
            raise InvalidRequest("give either `input` or `messages`", "input")
        if self.input is not None:
            return self.input
        messages = [{"role": message.role, "content": message.content} for message in self.messages]
        return [Chat(messages, self.add_generation_prompt)]


class Prediction(JsonObject):
    label: str
    score: float


class Classification(JsonObject):
    index: int
    label: str
    """The one with the highest score."""
    probs: list[float]
    num_classes: int


class ClassificationList(JsonObject):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Encoded[Classification]]
    usage: EmbeddingUsage


async def predict(call: Call, body: PredictRequest) -> web.Response:
    scores = await _classify(call, body, body.to_inputs(), "none" if body.raw_scores else None)
    if not body.is_batch:
        return call.json(_predictions(call, scores.values[0].tolist()))
    return call.json(await encode_entries(call, (_predictions(call, row.tolist()) for row in scores.values), scores))


async def pipeline(call: Call, body: PipelineRequest) -> web.Response:
    scores = await _classify(call, body, body.inputs, body.parameters.function_to_apply)
    best = (_predictions(call, row.tolist())[: body.parameters.top_k] for row in scores.values)
    return call.json(await encode_entries(call, best, scores))


async def classify(call: Call, body: ClassifyRequest) -> web.Response:
    scores = await _classify(call, body, body.to_inputs(), None if body.use_activation else "none")
    labels = call.service.embedder.labels
    entries = (
        Classification(index=index, label=labels[row.argmax()], probs=row.tolist(), num_classes=len(labels))
        for index, row in enumerate(scores.values)
    )
    reply: ClassificationList = {
        "id": f"classify-{call.caller.request_id}",
        "object": "list",
        "created": int(time.time()),
        "model": model_name(call, await body.request_fields(call)),
        "data": await encode_entries(call, entries, scores),
        "usage": usage_of(scores),
    }
    return call.json(reply)


async def _classify(
    call: Call,
    body: PredictRequest | PipelineRequest | ClassifyRequest,
    inputs: Sequence[ClassifierInput],
    activation: Activation | None,
) -> Vectors:
    fields = await body.request_fields(call)
    embedder = call.service.embedder
    scores = await embedder.classify(call.generate, inputs, body.to_options(), activation=activation, **fields)
    report_truncation(call, scores)
    return scores


def _predictions(call: Call, scores: Sequence[float]) -> list[Prediction]:
    """Best first. Ties keep the labels' order."""
    labels = call.service.embedder.labels
    predictions = [Prediction(label=label, score=score) for label, score in zip(labels, scores, strict=True)]
    return sorted(predictions, key=lambda prediction: -prediction["score"])

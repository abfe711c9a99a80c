"""Embeddings, reranking and classification: texts become requests that pool, and their results vectors or scores."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardline_common.pooling import Pooling, read_pooling
from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.classifier_inputs import Chat, ClassifierEncoder, ClassifierInput, Pair
from shardline_router.admission.framing import EncodedInput, Framing, SpecialTokens, Templated
from shardline_router.admission.input_template import load_input_template
from shardline_router.admission.inputs import InputEncoder, InputOptions
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.limits import Limits
from shardline_router.core.request import Request, Result
from shardline_router.core.workers import Offload, Workers
from shardline_router.text.tokenizer import Tokenizer

Run = Callable[[Sequence[Request]], Awaitable[list[Result]]]
"""`Service.generate`, or what stands in front of it."""

Activation = Literal["softmax", "sigmoid", "none"]

CHARACTERS_PER_INPUT = 64
"""An input costs about as much to prepare as so many characters of text, however short it is."""


@dataclass(frozen=True, slots=True)
class Vectors:
    values: NDArray[np.float32]
    """A row for each input or, from a reranker, a number."""
    tokens: int
    """Of all the inputs together."""
    truncated: int
    """The inputs that were cut to fit."""


class Embedder:
    """The `fields` of its methods are those of `Request`: an adapter, a salt, a priority."""

    def __init__(
        self, settings: RouterSettings, info: pb.InfoResponse, limits: Limits, tokenizer: Tokenizer, workers: Workers
    ) -> None:
        self._workers, self._width = workers, info.pooler.width
        self.inputs: InputEncoder | None = None
        self.labels: Sequence[str] = ()
        """Of a classifier's scores."""
        pooling = read_pooling(settings.model_path) if info.HasField("pooler") else None
        if pooling is None:
            return
        # The length that the model was trained for holds unless a flag gives another.
        wanted = settings.max_input_tokens or settings.max_total_tokens or pooling.max_length
        most = min(wanted or limits.max_total_tokens, limits.max_total_tokens)
        if info.pooler.whole_inputs:
            most = min(most, info.max_step_rows)
        framing: Framing = SpecialTokens(pooling, tokenizer)
        if template := load_input_template(pooling, settings.model_path, settings.tokenizer_config_path):
            framing = Templated(template, tokenizer, settings.allow_control_tokens)
        self.inputs = InputEncoder(pooling, tokenizer, framing, info.vocab_size, most)
        self.labels = pooling.labels
        self._classifier_inputs = ClassifierEncoder(self.inputs, settings)

    @property
    def purpose(self) -> str:
        """What the model is for, to tell a caller who asked it for something else."""
        if self.inputs is None:
            return "it generates text, and has no pooling in sentence-transformers' modules.json"
        if self.inputs.pooling.reranks:
            return "it is a reranker; use /v1/rerank"
        if self.labels:
            return "it is a classifier; use /classify or /predict"
        return "it embeds; use /v1/embeddings"

    async def embed(
        self,
        run: Run,
        texts: Sequence[str | Sequence[int]],
        options: InputOptions,
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        **fields: Any,
    ) -> Vectors:
        """Vectors are cut to `dimensions` and then normalized. The checkpoint has the defaults of both."""
        inputs = self.inputs
        if inputs is None or inputs.pooling.reranks or self.labels:
            raise InvalidRequest(f"this model makes no embeddings: {self.purpose}")
        if dimensions is not None and not 0 < dimensions <= self._width:
            raise InvalidRequest(f"`dimensions` must be from 1 to {self._width}. Given: {dimensions}", "dimensions")
        if normalize is None:
            normalize = inputs.pooling.normalize
        offload = self._offload_for(sum(map(len, texts)), len(texts))
        pooled = await self._pool(run, offload, lambda: inputs.single(texts, options), fields)
        kept = pooled.values[:, : dimensions or inputs.pooling.dimensions]
        return replace(pooled, values=await offload(_unit_length if normalize else np.ascontiguousarray, kept))

    async def rerank(
        self, run: Run, query: str, texts: Sequence[str], options: InputOptions, *, raw: bool = False, **fields: Any
    ) -> Vectors:
        """Scores lie between 0 and 1 or, if `raw`, are the logits of those."""
        inputs = self.inputs
        if inputs is None or not inputs.pooling.reranks:
            raise InvalidRequest(f"this model is no reranker: {self.purpose}")
        repeated = len(query) + len(options.instruction or "")
        offload = self._offload_for(repeated * len(texts) + sum(map(len, texts)), len(texts))
        pooled = await self._pool(run, offload, lambda: inputs.pairs(query, texts, options), fields)
        scores = _activate(pooled.values, "none" if raw else "sigmoid")
        return replace(pooled, values=scores[:, 0])

    async def classify(
        self,
        run: Run,
        given: Sequence[ClassifierInput],
        options: InputOptions,
        *,
        activation: Activation | None = None,
        **fields: Any,
    ) -> Vectors:
        """A score for each of `labels`. By default the activation is the one that the checkpoint calls for."""
        if self.inputs is None or not self.labels:
            raise InvalidRequest(f"this model is no classifier: {self.purpose}")
        offload = self._offload_for(sum(map(_size, given)), len(given))
        pooled = await self._pool(run, offload, lambda: self._classifier_inputs.encode(given, options), fields)
        scores = _activate(pooled.values, activation or _default_activation(self.inputs.pooling))
        return replace(pooled, values=scores)

    def _offload_for(self, characters: int, count: int) -> Offload:
        return self._workers.for_size(characters + CHARACTERS_PER_INPUT * count)

    async def _pool(
        self, run: Run, offload: Offload, read: Callable[[], list[EncodedInput]], fields: dict[str, Any]
    ) -> Vectors:
        """An input without a token to pool gets zeros."""

        def prepare() -> tuple[list[EncodedInput], dict[int, Request]]:
            inputs = read()
            requests = {
                index: Request(prompt=each.token_ids, max_new_tokens=0, pooled=each.pooled, **fields)
                for index, each in enumerate(inputs)
                if len(each.token_ids) > each.pooled.skip
            }
            return inputs, requests

        def collect() -> Vectors:
            values = np.zeros((len(inputs), self._width), np.float32)
            for index, result in zip(requests, results, strict=True):
                values[index] = np.frombuffer(result.answers[0].finish.vector, "<f4")
            return Vectors(values, sum(len(each.token_ids) for each in inputs), sum(each.truncated for each in inputs))

        inputs, requests = await offload(prepare)
        results = await run(list(requests.values())) if requests else []
        return await offload(collect)


def _size(given: ClassifierInput) -> int:
    if isinstance(given, Pair):
        return len(given.first) + len(given.second)
    if isinstance(given, Chat):
        return sum(len(message["content"]) + CHARACTERS_PER_INPUT for message in given.messages)
    return len(given)


def _default_activation(pooling: Pooling) -> Activation:
    """The choice that transformers' text classification pipeline makes."""
    if pooling.problem_type == "regression":
        return "none"
    if pooling.problem_type == "multi_label_classification" or len(pooling.labels) == 1:
        return "sigmoid"
    return "softmax"


def _activate(logits: NDArray[np.float32], activation: Activation) -> NDArray[np.float32]:
    if activation == "none":
        return logits
    wide = logits.astype(np.float64)
    if activation == "sigmoid":
        log_total = np.logaddexp(0, wide)
    else:
        log_total = np.logaddexp.reduce(wide, axis=1, keepdims=True)
    scores: NDArray[np.float32] = np.exp(wide - log_total).astype(np.float32)
    return scores


def _unit_length(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return np.ascontiguousarray(vectors / lengths, np.float32)

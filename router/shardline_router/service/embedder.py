"""Embeddings and reranking: texts become requests that pool, and their results vectors or scores."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline_common.pooling import read_pooling
from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.inputs import Input, Inputs, Side
from shardline_router.admission.validation import SHORT_PROMPT
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.limits import Limits
from shardline_router.core.request import Request, Result
from shardline_router.core.workers import Workers
from shardline_router.text.tokenizer import Tokenizer

Run = Callable[[Sequence[Request]], Awaitable[list[Result]]]
"""`Service.generate`, or what stands in front of it."""


@dataclass(frozen=True, slots=True)
class Vectors:
    values: NDArray[np.float32]
    """A row for each input or, from a reranker, a number."""
    tokens: int
    """Of all the inputs together."""


class Embedder:
    """The `fields` of its methods are those of `Request`: an adapter, a salt, a priority."""

    def __init__(
        self, settings: RouterSettings, info: pb.InfoResponse, limits: Limits, tokenizer: Tokenizer, workers: Workers
    ) -> None:
        self._workers, self._width = workers, info.pooler.width
        self.inputs: Inputs | None = None
        if info.HasField("pooler") and (pooling := read_pooling(settings.model_path)):
            # The length that the model was trained for holds unless a flag gives another.
            wanted = settings.max_input_tokens or settings.max_total_tokens or pooling.max_length
            most = min(wanted or limits.max_total_tokens, limits.max_total_tokens)
            if info.pooler.whole_inputs:
                most = min(most, info.max_step_rows)
            self.inputs = Inputs(pooling, tokenizer.backend, info.vocab_size, most)

    async def embed(
        self,
        run: Run,
        texts: Sequence[str | Sequence[int]],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        truncate: Side | None = None,
        **fields: Any,
    ) -> Vectors:
        """Vectors are cut to `dimensions` and then normalized, by default only if the checkpoint says so."""
        if self.inputs is None or self.inputs.pooling.reranks:
            raise InvalidRequest(f"this model makes no embeddings: {self._purpose()}")
        if dimensions is not None and not 0 < dimensions <= self._width:
            raise InvalidRequest(f"`dimensions` must be from 1 to {self._width}. Given: {dimensions}", "dimensions")
        offload = self._workers.run_short if sum(map(len, texts)) <= SHORT_PROMPT else self._workers.run
        pooled = await _pool(run, await offload(self.inputs.single, texts, prompt_name, truncate), fields)
        vectors = np.ascontiguousarray(pooled.values[:, :dimensions])
        if self.inputs.pooling.normalize if normalize is None else normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return Vectors(vectors, pooled.tokens)

    async def rerank(
        self,
        run: Run,
        query: str,
        texts: Sequence[str],
        *,
        raw: bool = False,
        truncate: Side | None = None,
        **fields: Any,
    ) -> Vectors:
        """Scores lie between 0 and 1 or, if `raw`, are the logits of those."""
        if self.inputs is None or not self.inputs.pooling.reranks:
            raise InvalidRequest(f"this model is no reranker: {self._purpose()}")
        characters = sum(len(query) + len(text) for text in texts)
        offload = self._workers.run_short if characters <= SHORT_PROMPT else self._workers.run
        pooled = await _pool(run, await offload(self.inputs.pairs, query, texts, truncate), fields)
        logits = pooled.values[:, 0]
        scores = logits if raw else np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        return Vectors(scores.astype(np.float32), pooled.tokens)

    def _purpose(self) -> str:
        if self.inputs is None:
            return "it generates text, and has no pooling in sentence-transformers' modules.json"
        return "it is a reranker; use /v1/rerank" if self.inputs.pooling.reranks else "it embeds; use /v1/embeddings"


async def _pool(run: Run, inputs: list[Input], fields: dict[str, Any]) -> Vectors:
    results = await run([Request(prompt=ids, max_new_tokens=0, pooled=pooled, **fields) for ids, pooled in inputs])
    joined = b"".join(result.answers[0].finish.vector for result in results)
    return Vectors(np.frombuffer(joined, "<f4").reshape(len(results), -1), sum(len(ids) for ids, _ in inputs))

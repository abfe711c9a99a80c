"""Embeddings and reranking: OpenAI's route, Cohere's and Jina's, and those of Text Embeddings Inference."""

import base64
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from aiohttp import web
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, Field, StrictInt

from shardline_router.admission.inputs import Side
from shardline_router.dialects import openai
from shardline_router.http.body import Body, Integer, Tenancy
from shardline_router.http.call import Call
from shardline_router.http.encoding import encoded
from shardline_router.http.errors import NATIVE_ERRORS, ErrorFormat
from shardline_router.http.routes import Route
from shardline_router.service.embedder import Vectors

MOST_INLINE_VALUES = 50_000


def _batched(value: object) -> object:
    """One text, or one list of token ids, stands for a list of one."""
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_ids else value


TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[
    list[str | TokenIds],
    Field(fail_fast=True, examples=[["What is deep learning?"]]),
    BeforeValidator(_batched, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]
Query = Annotated[str, Field(examples=["What is deep learning?"])]
EXAMPLE_TEXTS = [["Deep learning trains networks of many layers.", "Cheese is made of milk."]]


class Truncating(Tenancy):
    model: str | None = None
    """The name of an adapter; any other is the base model."""
    truncate: bool = False
    """Cut an input that is too long, which is otherwise refused."""
    truncation_direction: Literal["Left", "Right", "left", "right"] = "Right"
    """The side that such an input loses."""

    async def fields(self, call: Call) -> dict[str, Any]:
        side: Side = "left" if self.truncation_direction.lower() == "left" else "right"
        return {
            "truncate": side if self.truncate else None,
            "adapter_id": await call.adapter_of(self.model),
            "cache_salt": self.cache_salt,
            "priority": self.priority,
        }


class Embedding(Truncating):
    dimensions: Integer | None = None
    """Keep so many leading values, for a model that was trained for that."""
    prompt_name: str | None = None
    """Put this one of the checkpoint's prompts before each text."""


class EmbeddingsRequest(Embedding):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = None


class EmbedRequest(Embedding):
    inputs: Texts
    normalize: bool = True


class Document(Body):
    text: str


class RerankRequest(Truncating):
    query: Query
    documents: list[str | Document] = Field(fail_fast=True, examples=EXAMPLE_TEXTS)
    top_n: Annotated[Integer, Field(ge=0)] = 0
    """0 is all."""
    return_documents: bool = True
    raw_scores: bool = False


class RankRequest(Truncating):
    query: Query
    texts: list[str] = Field(fail_fast=True, examples=EXAMPLE_TEXTS)
    return_text: bool = False
    raw_scores: bool = False
    """Logits, in place of their sigmoids."""


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingEntry(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(BaseModel):
    object: Literal["list"]
    model: str
    data: list[EmbeddingEntry]
    usage: EmbeddingUsage


class RankedDocument(BaseModel):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(BaseModel):
    id: str
    model: str
    results: list[RankedDocument]
    usage: EmbeddingUsage


class Rank(BaseModel):
    index: int
    score: float
    text: str | None = None


async def embeddings(call: Call, body: EmbeddingsRequest) -> web.Response:
    fields = await body.fields(call)
    vectors = await call.service.embedder.embed(
        call.generate, body.input, dimensions=body.dimensions, prompt_name=body.prompt_name, **fields
    )
    spell = _as_base64 if body.encoding_format == "base64" else _as_floats
    entries = ({"object": "embedding", "index": at, "embedding": spell(row)} for at, row in enumerate(vectors.values))
    data = await _encode(call, entries, vectors)
    return call.json({"object": "list", "model": _name(call, fields), "data": data, "usage": _usage(vectors)})


async def embed(call: Call, body: EmbedRequest) -> web.Response:
    fields = await body.fields(call)
    fields.update(normalize=body.normalize, prompt_name=body.prompt_name)
    vectors = await call.service.embedder.embed(call.generate, body.inputs, dimensions=body.dimensions, **fields)
    return call.json(await _encode(call, map(_as_floats, vectors.values), vectors))


async def rerank(call: Call, body: RerankRequest) -> web.Response:
    fields = await body.fields(call)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    scores = await call.service.embedder.rerank(call.generate, body.query, texts, raw=body.raw_scores, **fields)
    results: list[dict[str, Any]] = []
    for index, score in _ranked(scores)[: body.top_n or None]:
        results.append({"index": index, "relevance_score": score})
        if body.return_documents:
            results[-1]["document"] = {"text": texts[index]}
    reply = {"id": call.caller.request_id, "model": _name(call, fields), "results": results, "usage": _usage(scores)}
    return call.json(reply)


async def rank(call: Call, body: RankRequest) -> web.Response:
    fields = await body.fields(call)
    scores = await call.service.embedder.rerank(call.generate, body.query, body.texts, raw=body.raw_scores, **fields)
    ranks: list[dict[str, Any]] = [{"index": index, "score": score} for index, score in _ranked(scores)]
    if body.return_text:
        ranks = [entry | {"text": body.texts[entry["index"]]} for entry in ranks]
    return call.json(ranks)


def _ranked(scores: Vectors) -> list[tuple[int, float]]:
    """Best first, and the earlier first among equals."""
    return sorted(enumerate(scores.values.tolist()), key=lambda entry: -entry[1])


def _as_floats(row: NDArray[np.float32]) -> orjson.Fragment:
    """With the fewest digits that give each float32 back."""
    return orjson.Fragment(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY))


def _as_base64(row: NDArray[np.float32]) -> str:
    return base64.b64encode(row.astype("<f4").tobytes()).decode()


async def _encode(call: Call, entries: Iterable[object], vectors: Vectors) -> list[orjson.Fragment]:
    if vectors.values.size <= MOST_INLINE_VALUES:
        return encoded(entries)
    return await call.service.offload(encoded, entries)


def _name(call: Call, fields: dict[str, Any]) -> str:
    return str(fields["adapter_id"] or call.settings.model_names[0])


def _usage(vectors: Vectors) -> dict[str, int]:
    return {"prompt_tokens": vectors.tokens, "total_tokens": vectors.tokens}


def _naming(errors: ErrorFormat, field: str) -> ErrorFormat:
    return replace(errors, names={**errors.names, "prompt": field, "adapter_id": "model"})


ROUTES = [
    Route(
        "POST",
        "/v1/embeddings",
        embeddings,
        "Embed texts",
        body=EmbeddingsRequest,
        reply=EmbeddingList,
        errors=_naming(openai.ERRORS, "input"),
    ),
    Route(
        "POST",
        "/embed",
        embed,
        "Embed texts, as Text Embeddings Inference does",
        body=EmbedRequest,
        reply=list[list[float]],
        errors=_naming(NATIVE_ERRORS, "inputs"),
    ),
    Route(
        "POST",
        "/v1/rerank",
        rerank,
        "Order documents by their relevance to a query",
        body=RerankRequest,
        reply=Ranking,
        errors=_naming(openai.ERRORS, "documents"),
    ),
    Route(
        "POST",
        "/rerank",
        rank,
        "Order texts by their relevance to a query, as Text Embeddings Inference does",
        body=RankRequest,
        reply=list[Rank],
        errors=_naming(NATIVE_ERRORS, "texts"),
    ),
]

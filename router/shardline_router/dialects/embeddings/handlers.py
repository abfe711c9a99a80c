"""From bodies to vectors and scores, in the shape of each API."""

import base64
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import orjson
from aiohttp import web
from numpy.typing import NDArray

from shardline_router.dialects.embeddings.bodies import (
    EmbeddingEntry,
    EmbeddingFields,
    EmbeddingList,
    EmbeddingsRequest,
    EmbeddingUsage,
    EmbedRequest,
    Rank,
    RankedDocument,
    Ranking,
    RankRequest,
    RerankFields,
    RerankRequest,
    SimilarityRequest,
)
from shardline_router.http.call import Call
from shardline_router.http.encoding import Encoded, encoded, raw_json
from shardline_router.service.embedder import Vectors

MOST_INLINE_VALUES = 50_000
_Value = TypeVar("_Value")


async def embeddings(call: Call, body: EmbeddingsRequest) -> web.Response:
    fields = await body.request_fields(call)
    vectors = await _embed(call, body, body.input, fields)
    serialize: Callable[[NDArray[np.float32]], Encoded[list[float]] | str] = as_floats
    if body.encoding_format == "base64":
        serialize = partial(_as_base64, np.dtype(body.embed_dtype).newbyteorder(body.endianness))
    entries: Iterable[EmbeddingEntry] = (
        {"object": "embedding", "index": at, "embedding": serialize(row)} for at, row in enumerate(vectors.values)
    )
    data = await encode_entries(call, entries, vectors)
    return call.json(EmbeddingList(object="list", model=model_name(call, fields), data=data, usage=usage_of(vectors)))


async def embed(call: Call, body: EmbedRequest) -> web.Response:
    vectors = await _embed(call, body, body.inputs, await body.request_fields(call))
    return call.json(await encode_entries(call, map(as_floats, vectors.values), vectors))


async def similarity(call: Call, body: SimilarityRequest) -> web.Response:
    texts, options = [body.inputs.source_sentence, *body.inputs.sentences], body.parameters.to_options()
    fields = await body.request_fields(call)
    vectors = await call.service.embedder.embed(call.generate, texts, options, normalize=True, **fields)
    report_truncation(call, vectors)
    source, others = vectors.values[0], vectors.values[1:]
    # A matrix product would round each cosine differently, depending on the number of sentences.
    return call.json(await call.offload(lambda: as_floats((others * source).sum(axis=1))))


async def rerank(call: Call, body: RerankRequest) -> web.Response:
    fields = await body.request_fields(call)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    scores = await _score(call, body, texts, fields)
    results: list[RankedDocument] = []
    for index, score in _ranked(scores)[: body.top_n or None]:
        results.append({"index": index, "relevance_score": score})
        if body.return_documents:
            results[-1]["document"] = {"text": texts[index]}
    reply: Ranking = {
        "id": call.caller.request_id,
        "model": model_name(call, fields),
        "results": results,
        "usage": usage_of(scores),
        "meta": {"tokens": {"input_tokens": scores.tokens}},
    }
    return call.json(reply)


async def rank(call: Call, body: RankRequest) -> web.Response:
    scores = await _score(call, body, body.texts, await body.request_fields(call))
    ranks: list[Rank] = [{"index": index, "score": score} for index, score in _ranked(scores)]
    if body.return_text:
        for entry in ranks:
            entry["text"] = body.texts[entry["index"]]
    return call.json(ranks)


async def _embed(
    call: Call, body: EmbeddingFields, texts: Sequence[str | list[int]], fields: dict[str, Any]
) -> Vectors:
    vectors = await call.service.embedder.embed(
        call.generate, texts, body.to_options(), dimensions=body.dimensions, normalize=body.normalizes, **fields
    )
    report_truncation(call, vectors)
    return vectors


async def _score(call: Call, body: RerankFields, texts: Sequence[str], fields: dict[str, Any]) -> Vectors:
    embedder = call.service.embedder
    scores = await embedder.rerank(call.generate, body.query, texts, body.to_options(), raw=body.is_raw, **fields)
    report_truncation(call, scores)
    return scores


def report_truncation(call: Call, vectors: Vectors) -> None:
    if vectors.truncated:
        call.headers["x-truncated-inputs"] = str(vectors.truncated)


def _ranked(scores: Vectors) -> list[tuple[int, float]]:
    """Each index with its score, best first. Ties keep their order."""
    return sorted(enumerate(scores.values.tolist()), key=lambda entry: -entry[1])


def as_floats(row: NDArray[np.float32]) -> Encoded[list[float]]:
    """With the fewest digits that give each float32 back."""
    return raw_json(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY))


def _as_base64(dtype: np.dtype[Any], row: NDArray[np.float32]) -> str:
    return base64.b64encode(row.astype(dtype).tobytes()).decode()


async def encode_entries(call: Call, entries: Iterable[_Value], vectors: Vectors) -> list[Encoded[_Value]]:
    if vectors.values.size <= MOST_INLINE_VALUES:
        return encoded(entries)
    return await call.service.offload(encoded, entries)


def model_name(call: Call, fields: dict[str, Any]) -> str:
    return str(fields["adapter_id"] or call.settings.model_names[0])


def usage_of(vectors: Vectors) -> EmbeddingUsage:
    return {"prompt_tokens": vectors.tokens, "total_tokens": vectors.tokens}

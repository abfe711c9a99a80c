"""The routes of embeddings, reranking and classification, and what `POST /` means on a model that has them."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated, Any

from aiohttp import web
from pydantic import Discriminator, Tag

from shardline_router.dialects import openai
from shardline_router.dialects.embeddings import classify, handlers
from shardline_router.dialects.embeddings.bodies import (
    EmbeddingList,
    EmbeddingsRequest,
    EmbedRequest,
    Rank,
    Ranking,
    RankRequest,
    RerankRequest,
    RerankRequestV2,
    SimilarityRequest,
)
from shardline_router.dialects.tgi import handlers as tgi
from shardline_router.dialects.tgi.bodies import RootRequest
from shardline_router.http.body import Body
from shardline_router.http.call import Call
from shardline_router.http.errors import NATIVE_ERRORS, ErrorFormat
from shardline_router.http.routes import Route
from shardline_router.service.service import Service


def _naming(errors: ErrorFormat, field: str) -> ErrorFormat:
    """The same errors, with the prompt called `field` in their messages."""
    return replace(errors, names={**errors.names, "prompt": field, "adapter_id": "model"})


EMBED = Route(
    "POST",
    "/embed",
    handlers.embed,
    "Embed texts, as Text Embeddings Inference does",
    task="embed",
    body=EmbedRequest,
    reply=list[list[float]],
    errors=_naming(NATIVE_ERRORS, "inputs"),
)
RANK = Route(
    "POST",
    "/rerank",
    handlers.rank,
    "Order texts by their relevance to a query, as Text Embeddings Inference does",
    task="rerank",
    body=RankRequest,
    reply=list[Rank],
    errors=_naming(NATIVE_ERRORS, "texts"),
)
RERANK = Route(
    "POST",
    "/v1/rerank",
    handlers.rerank,
    "Order documents by their relevance to a query",
    task="rerank",
    body=RerankRequest,
    reply=Ranking,
    errors=_naming(openai.ERRORS, "documents"),
)
PREDICT = Route(
    "POST",
    "/predict",
    classify.predict,
    "Classify texts or pairs, as Text Embeddings Inference does",
    task="classify",
    body=classify.PredictRequest,
    reply=list[classify.Prediction] | list[list[classify.Prediction]],
    errors=_naming(NATIVE_ERRORS, "inputs"),
)
CLASSIFY = Route(
    "POST",
    "/classify",
    classify.classify,
    "Classify texts, or score a conversation with a reward model",
    task="classify",
    body=classify.ClassifyRequest,
    reply=classify.ClassificationList,
    errors=_naming(openai.ERRORS, "input"),
)
ROUTES = [
    Route(
        "POST",
        "/v1/embeddings",
        handlers.embeddings,
        "Embed texts",
        task="embed",
        body=EmbeddingsRequest,
        reply=EmbeddingList,
        errors=_naming(openai.ERRORS, "input"),
    ),
    EMBED,
    Route(
        "POST",
        "/similarity",
        handlers.similarity,
        "Give the cosine between a sentence and each of some others",
        task="embed",
        body=SimilarityRequest,
        reply=list[float],
        errors=EMBED.errors,
    ),
    RERANK,
    replace(RERANK, path="/v2/rerank", summary="Order documents, as Cohere's second API does", body=RerankRequestV2),
    RANK,
    PREDICT,
    CLASSIFY,
    replace(CLASSIFY, path="/v1/classify", summary="As /classify, for SGLang's clients"),
]
_ROOT_HANDLERS: dict[type, Callable[[Call, Any], Awaitable[web.Response]]] = {
    EmbedRequest: handlers.embed,
    SimilarityRequest: handlers.similarity,
    RankRequest: handlers.rank,
    classify.PredictRequest: classify.predict,
    classify.PipelineRequest: classify.pipeline,
}


def root_routes(service: Service) -> list[Route]:
    """Return what replaces TGI's `POST /` and SageMaker's `/invocations`, if this model pools."""
    inputs = service.embedder.inputs
    if inputs is None:
        return []
    reranks, generates = inputs.pooling.reranks, inputs.pooling.generates

    def task_of(body: object) -> str:
        fields = body if isinstance(body, dict) else {}
        if inputs.pooling.labels and ("inputs" in fields or not reranks):
            # `huggingface_hub` always sends `parameters`, and expects a list for each text even if there is one.
            return "pipeline" if "parameters" in fields else "predict"
        if reranks:
            if generates and "inputs" in fields:
                return "generate"
            return "rank"
        if isinstance(fields.get("inputs"), dict):
            return "compare"
        # TGI's clients always send one of these, and Text Embeddings Inference's never do.
        if generates and ("parameters" in fields or "stream" in fields):
            return "generate"
        return "embed"

    body = Annotated[
        Annotated[EmbedRequest, Tag("embed")]
        | Annotated[SimilarityRequest, Tag("compare")]
        | Annotated[RankRequest, Tag("rank")]
        | Annotated[classify.PredictRequest, Tag("predict")]
        | Annotated[classify.PipelineRequest, Tag("pipeline")]
        | Annotated[RootRequest, Tag("generate")],
        Discriminator(task_of),
    ]
    usual = RANK if reranks else EMBED
    paths = ["/"] if generates else ["/", "/invocations"]
    return [replace(usual, path=path, handler=_root, body=body) for path in paths]


async def _root(call: Call, body: Body) -> web.StreamResponse:
    if isinstance(body, RootRequest):
        call.errors = NATIVE_ERRORS
        return await tgi.root(call, body)
    return await _ROOT_HANDLERS[type(body)](call, body)

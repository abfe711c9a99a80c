"""Ollama's API, without its model store."""

from aiohttp import web

from shardline_router.dialects import openai
from shardline_router.dialects.ollama import bodies, catalog, handlers, replies
from shardline_router.http.call import Call
from shardline_router.http.errors import ApiError, ErrorFormat
from shardline_router.http.routes import Route
from shardline_router.http.sse import NDJSON

_NAMES = {
    "adapter_id": "model",
    "grammar": "format",
    "max_new_tokens": "options.num_predict",
    "repetition_penalty": "repeat_penalty",
}


def _error_body(error: ApiError) -> replies.OllamaError:
    return {"error": error.message}


def _errors(prompt: str = "prompt") -> ErrorFormat:
    return ErrorFormat(replies.OllamaError, _error_body, openai.ERRORS.kinds, {**_NAMES, "prompt": prompt})


ROUTES = [
    Route(
        "POST",
        "/api/chat",
        handlers.chat,
        "Answer a conversation",
        body=bodies.OllamaChatRequest,
        has_history=True,
        reply=replies.OllamaChatReply,
        event=replies.OllamaChatReply,
        framing=NDJSON,
        errors=_errors("messages"),
        loads=False,
    ),
    Route(
        "POST",
        "/api/generate",
        handlers.generate,
        "Answer a prompt, continue it, or fill in the middle",
        body=bodies.OllamaGenerateRequest,
        reply=replies.OllamaGenerateReply,
        event=replies.OllamaGenerateReply,
        framing=NDJSON,
        errors=_errors(),
        loads=False,
    ),
    Route(
        "POST",
        "/api/embed",
        handlers.embed,
        "Embed texts",
        body=bodies.OllamaEmbedRequest,
        reply=replies.OllamaEmbedReply,
        errors=_errors("input"),
        task="embed",
    ),
    Route(
        "POST",
        "/api/embeddings",
        handlers.embeddings,
        "Embed one text, without normalizing it",
        body=bodies.OllamaEmbeddingsRequest,
        reply=replies.OllamaEmbeddingsReply,
        errors=_errors(),
        task="embed",
    ),
    Route(
        "POST",
        "/api/show",
        catalog.show,
        "Describe a model",
        body=bodies.ShowRequest,
        reply=replies.Shown,
        errors=_errors(),
        generates=False,
        loads=False,
    ),
    Route("GET", "/api/tags", catalog.tags, "List the models", reply=replies.Tags, errors=_errors(), task=None),
    Route("GET", "/api/ps", catalog.ps, "List the loaded models", reply=replies.Running, errors=_errors(), task=None),
    Route(
        "GET",
        "/api/version",
        catalog.version,
        "The release of Ollama whose API is served",
        reply=replies.Version,
        errors=_errors(),
        open=True,
        task=None,
    ),
]


async def _refuse_store(call: Call) -> web.Response:
    advice = "The server's --model-id or --models says which models it has, and /api/tags lists them"
    raise ApiError(501, "not_implemented", f"{call.caller.route} is not served: there is no model store. {advice}")


STORE_ROUTES = [
    Route("DELETE", "/api/delete", _refuse_store, "Not served", errors=_errors(), task=None),
    *(
        Route("POST", f"/api/{name}", _refuse_store, "Not served", errors=_errors(), task=None)
        for name in ("pull", "push", "create", "copy", "blobs/{digest}")
    ),
]

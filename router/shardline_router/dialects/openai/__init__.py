"""OpenAI's API under `/v1`, and TGI's `/chat_tokenize`, which takes the same body as chat."""

from shardline_router.dialects.openai import replies
from shardline_router.dialects.openai.bodies import CompletionRequest
from shardline_router.dialects.openai.chat_bodies import ChatRequest
from shardline_router.dialects.openai.chat_completions import (
    ChatTokens,
    chat,
    chat_request,
    chat_text,
    chat_tokenize,
    template_source,
)
from shardline_router.dialects.openai.errors import ERRORS
from shardline_router.dialects.openai.models import list_models, retrieve_model
from shardline_router.dialects.openai.replies import ChatCompletion, ChatCompletionChunk, Completion, CompletionChunk
from shardline_router.dialects.openai.text_completions import completions
from shardline_router.http.routes import Route

__all__ = [
    "ERRORS",
    "ROUTES",
    "ChatCompletion",
    "ChatCompletionChunk",
    "ChatRequest",
    "Completion",
    "CompletionChunk",
    "CompletionRequest",
    "chat",
    "chat_request",
    "chat_text",
    "completions",
    "template_source",
]


ROUTES = [
    Route(
        "POST",
        "/v1/chat/completions",
        chat,
        "Answer a conversation",
        body=ChatRequest,
        has_history=True,
        reply=ChatCompletion,
        event=ChatCompletionChunk,
        errors=ERRORS,
    ),
    Route(
        "POST",
        "/v1/completions",
        completions,
        "Continue or score prompts",
        body=CompletionRequest,
        reply=Completion,
        event=CompletionChunk,
        errors=ERRORS,
    ),
    Route(
        "GET",
        "/v1/models",
        list_models,
        "List the models and adapters",
        reply=replies.ModelList,
        errors=ERRORS,
        task=None,
    ),
    Route(
        "GET",
        "/v1/models/{model:.+}",
        retrieve_model,
        "Describe a model",
        reply=replies.ModelCard,
        errors=ERRORS,
        task=None,
    ),
    Route(
        "POST",
        "/chat_tokenize",
        chat_tokenize,
        "Show the prompt that a conversation becomes, and its tokens",
        body=ChatRequest,
        has_history=True,
        reply=ChatTokens,
        generates=False,
    ),
]

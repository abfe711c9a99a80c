"""OpenAI's Responses API."""

from dataclasses import replace

from shardline_common.settings import RouterSettings
from shardline_router.dialects import openai
from shardline_router.dialects.responses.bodies import ResponseRequest
from shardline_router.dialects.responses.handlers import Responses
from shardline_router.dialects.responses.replies import DeletedResponse, InputTokens, Response, ResponseEvent
from shardline_router.dialects.responses.store import Store
from shardline_router.http.routes import Route

_NAMES = {"max_new_tokens": "max_output_tokens", "prompt": "input", "messages": "input", "grammar": "text.format"}
ERRORS = replace(openai.ERRORS, names={**openai.ERRORS.names, **_NAMES})


def routes(settings: RouterSettings) -> list[Route]:
    responses = Responses(Store(settings.max_stored_response_bytes, settings.state_dir))
    one = "/v1/responses/{id:[^/]+}"
    return [
        Route(
            "POST",
            "/v1/responses",
            responses.create,
            "Answer a conversation of items",
            body=ResponseRequest,
            has_history=True,
            reply=Response,
            event=ResponseEvent,
            errors=ERRORS,
        ),
        Route(
            "POST",
            "/v1/responses/input_tokens",
            responses.input_tokens,
            "Count the tokens of a response's prompt",
            body=ResponseRequest,
            has_history=True,
            reply=InputTokens,
            errors=ERRORS,
            generates=False,
        ),
        Route("GET", one, responses.retrieve, "Read a stored response", reply=Response, errors=ERRORS, task=None),
        Route(
            "DELETE", one, responses.delete, "Delete a stored response", reply=DeletedResponse, errors=ERRORS, task=None
        ),
    ]

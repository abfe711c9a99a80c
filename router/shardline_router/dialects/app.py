"""All dialects as one application."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_common.settings import RouterSettings
from shardline_router.dialects import (
    anthropic,
    audio,
    bloom,
    decisions,
    embeddings,
    lightllm,
    ollama,
    openai,
    platforms,
    remote_tokenizer,
    responses,
    status,
    token_route,
    training,
)
from shardline_router.dialects.tgi import handlers as tgi
from shardline_router.http.call import Call
from shardline_router.http.endpoint import Endpoint
from shardline_router.http.errors import NATIVE_ERRORS, ApiError
from shardline_router.http.frontend import Frontend
from shardline_router.http.pages import page_routes
from shardline_router.http.routes import Route
from shardline_router.service.models import Models
from shardline_router.service.served import ServedModel
from shardline_router.service.service import Service


def build_app(models: Models | Service) -> web.Application:
    if isinstance(models, Service):
        models = Models([ServedModel.of(models)])
    settings = models.settings
    # What `POST /` means depends on the model, so among several it always generates.
    only = models.only_service
    sections = {
        "Generation": tgi.ROUTES,
        "OpenAI": [*openai.ROUTES, *responses.routes(settings)],
        "Rollouts": token_route.ROUTES,
        "Anthropic": anthropic.ROUTES,
        "Ollama": ollama.ROUTES,
        "Embeddings, reranking and classification": embeddings.ROUTES,
        "Decisions": decisions.ROUTES,
        "Speech to text": audio.ROUTES,
        "Tokens": remote_tokenizer.ROUTES,
        "Status": status.ROUTES,
        "SageMaker and Vertex AI": platforms.ROUTES,
        "transformers-bloom-inference": bloom.routes(),
        "LightLLM": lightllm.ROUTES,
    }
    control_routes = training.routes(settings)
    if settings.enable_training_api:
        sections["Training"] = control_routes
    documented = [route for section in sections.values() for route in section]
    served = [
        *control_routes,
        *_unversioned(documented),
        *documented,
        *ollama.STORE_ROUTES,
        *(embeddings.root_routes(only) if only else ()),
        *_aliases(settings, sections["OpenAI"]),
    ]
    routes = {(route.method, route.path): route for route in served}
    frontend = Frontend(models)

    @web.middleware
    async def answer_unrouted(request: web.Request, handler: Handler) -> web.StreamResponse:
        refusal = request.match_info.http_exception
        if refusal is None:
            return await handler(request)
        errors = openai.ERRORS if request.path.startswith("/v1/") else NATIVE_ERRORS
        call = frontend.begin(request, errors)
        try:
            frontend.check_access(call, needs_key=False)
            return _unrouted(call, refusal)
        except ApiError as error:
            return call.fail(error)

    async def close(_: web.Application) -> None:
        frontend.workers.close()

    app = web.Application(middlewares=[answer_unrouted])
    app.on_cleanup.append(close)
    app.on_response_prepare.append(frontend.cors.add_headers)
    app.add_routes(web.route(*key, Endpoint(route, frontend).handle) for key, route in routes.items())
    app.add_routes(page_routes(sections, needs_key=settings.needs_key))
    return app


def _unversioned(routes: Iterable[Route]) -> Iterator[Route]:
    """For a client whose base address lacks the `/v1`. Any other route of such a name replaces these."""
    return (replace(route, path=route.path.removeprefix("/v1")) for route in routes if route.path.startswith("/v1/"))


def _aliases(settings: RouterSettings, openai_routes: Iterable[Route]) -> Iterator[Route]:
    """Yield second names of routes. One that the operator chose replaces whatever had that name."""
    # LightLLM has these too, and its clients reach all of its routes through one base address.
    yield from (replace(route, path=lightllm.PREFIX + route.path) for route in openai_routes if "/v1/" in route.path)
    if settings.vertex_predict_route:
        yield replace(platforms.VERTEX, path="/" + settings.vertex_predict_route.lstrip("/"))
    if settings.vertex_health_route:
        yield replace(status.HEALTH, path="/" + settings.vertex_health_route.lstrip("/"))


def _unrouted(call: Call, refusal: web.HTTPException) -> web.Response:
    """Answer a preflight request. Any other that has no route is an ApiError."""
    method, path = call.http.method, call.http.rel_url.raw_path
    if not isinstance(refusal, web.HTTPMethodNotAllowed):
        raise ApiError(404, "not_found", f"nothing is served at {path!r}; /docs lists the routes")
    allowed = call.headers["Allow"] = ", ".join(sorted(refusal.allowed_methods))
    if method == "OPTIONS":
        return web.Response(status=204, headers=call.headers)
    raise ApiError(405, "method_not_allowed", f"{path} takes {allowed}, not {method}")

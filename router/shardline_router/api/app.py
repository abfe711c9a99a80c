"""All dialects as one application."""

from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_router.api import status, tokens
from shardline_router.api.call import Call
from shardline_router.api.cors import Cors
from shardline_router.api.endpoint import Endpoint
from shardline_router.api.errors import NATIVE_ERRORS, ApiError
from shardline_router.api.native import handlers as native
from shardline_router.api.routes import Route
from shardline_router.service import Service


def list_routes(service: Service) -> dict[str, list[Route]]:
    """Return what is served, by the heading that it has in the OpenAPI document."""
    return {"Generation": native.ROUTES, "Tokens": tokens.ROUTES, "Status": status.ROUTES}


def build_app(service: Service) -> web.Application:
    logged_names: set[str] = set()

    @web.middleware
    async def answer_unrouted(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (refusal := request.match_info.http_exception) is None:
            return await handler(request)
        errors = NATIVE_ERRORS
        return _unrouted(Call(service, request, errors, logged_names), refusal)

    app = web.Application(middlewares=[answer_unrouted])
    app.on_response_prepare.append(Cors(service.settings.cors_allow_origin).add_headers)
    sections = list_routes(service)
    routes = [route for section in sections.values() for route in section]
    app.add_routes(web.route(r.method, r.path, Endpoint(r, service, logged_names).handle) for r in routes)
    return app


def _unrouted(call: Call, refusal: web.HTTPException) -> web.Response:
    method, path = call.http.method, call.http.rel_url.raw_path
    if not isinstance(refusal, web.HTTPMethodNotAllowed):
        return call.fail(ApiError(404, "not_found", f"nothing is served at {path}; /docs lists the routes"))
    allowed = call.headers["Allow"] = ", ".join(sorted(refusal.allowed_methods))
    if method == "OPTIONS":
        return web.Response(status=204, headers=call.headers)
    return call.fail(ApiError(405, "method_not_allowed", f"{path} takes {allowed}, not {method}"))

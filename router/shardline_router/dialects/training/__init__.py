"""The routes through which an RL trainer controls the server, as vLLM and SGLang have them."""

from dataclasses import replace

from aiohttp import web

from shardline_common.settings import RouterSettings
from shardline_router.dialects.training import sglang, vllm
from shardline_router.dialects.training.replies import ERRORS
from shardline_router.http.call import Call
from shardline_router.http.errors import ApiError
from shardline_router.http.routes import Route


def routes(settings: RouterSettings) -> list[Route]:
    """Without the flag they are there only to name it."""
    table = [replace(route, errors=ERRORS, generates=False) for route in (*vllm.ROUTES, *sglang.ROUTES)]
    if not settings.enable_training_api:
        return [replace(route, handler=_disabled, body=None, task=None, open=True) for route in table]
    return [replace(route, for_operator=True, body_may_be_empty=True) for route in table]


async def _disabled(call: Call) -> web.StreamResponse:
    raise ApiError(404, "not_found", f"{call.http.path} is served only with --enable-training-api")

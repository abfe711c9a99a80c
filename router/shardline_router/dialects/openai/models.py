"""`/v1/models`: the base model, then the adapters."""

import asyncio
from typing import Any

from aiohttp import web

from shardline_router.http.call import Call
from shardline_router.http.errors import ApiError


async def list_models(call: Call) -> web.Response:
    names = [call.settings.model_id, *await asyncio.to_thread(call.service.adapters.names)]
    return call.json({"object": "list", "data": [_card(call, name) for name in names]})


async def retrieve_model(call: Call) -> web.Response:
    name = call.http.match_info["model"]
    if name != call.settings.model_id and not await call.service.adapters.knows(name):
        raise ApiError(404, "not_found", f"There is no model {name[:200]!r} here; /v1/models lists them", "model")
    return call.json(_card(call, name))


def _card(call: Call, name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": call.settings.model_id}

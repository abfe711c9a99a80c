"""`/v1/models`: each model, and then its adapters."""

from aiohttp import web

from shardline_router.dialects.openai.replies import ModelCard, ModelList
from shardline_router.http.call import Call
from shardline_router.http.choice import model_named
from shardline_router.service.served import ServedModel


async def list_models(call: Call) -> web.Response:
    cards = []
    for model in call.models:
        names = [*model.settings.model_names, *await model.adapter_names(call.tenant)]
        cards += [_card(model, name) for name in names]
    return call.json(ModelList(object="list", data=cards))


async def retrieve_model(call: Call) -> web.Response:
    name = call.http.match_info["model"]
    return call.json(_card(await model_named(call.models, name, call.tenant), name))


def _card(model: ServedModel, name: str) -> ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": model.name,
        "max_model_len": model.max_total_tokens,
        "tasks": sorted(model.tasks),
    }

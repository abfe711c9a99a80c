"""Ollama's routes that list and describe models. None of them loads one."""

import asyncio
import hashlib

from aiohttp import web

from shardline_router.core.errors import Unavailable
from shardline_router.dialects.ollama.bodies import ShowRequest
from shardline_router.dialects.ollama.facts import Abilities, Facts, read_abilities, read_facts
from shardline_router.dialects.ollama.replies import (
    ListedModel,
    ModelDetails,
    Running,
    RunningModel,
    Shown,
    Tags,
    Version,
)
from shardline_router.dialects.ollama.writer import timestamp
from shardline_router.http.call import Call
from shardline_router.service.served import ServedModel

OLLAMA_VERSION = "0.12.11"
"""Clients turn features on by it, and some can read nothing but three integers."""
NEVER_EXPIRES = "2262-01-01T00:00:00Z"
INFILL_NOTE = "{# This model also takes a .Suffix #}"
"""Continue looks for that name in a template, to learn whether the model can fill in the middle."""


async def version(call: Call) -> web.Response:
    return call.json(Version(version=OLLAMA_VERSION))


async def tags(call: Call) -> web.Response:
    listed = []
    for model in call.models:
        if model.tasks.isdisjoint(("generate", "embed")):
            continue  # Ollama's API has no use for it, and its clients would offer it for chat.
        facts = await asyncio.to_thread(read_facts, model.settings.model_path)
        names = [*model.settings.model_names, *await model.adapter_names(call.tenant)]
        listed += [_listed(model, facts, name) for name in names]
    return call.json(Tags(models=listed))


async def ps(call: Call) -> web.Response:
    running: list[RunningModel] = []
    for model in call.models:
        service, expires_at = model.service, model.expires_at  # It may be unloaded while its files are read.
        if not model.loaded or service is None:
            continue
        listed = _listed(model, await asyncio.to_thread(read_facts, model.settings.model_path), model.name)
        running.append(
            {
                **listed,
                "expires_at": NEVER_EXPIRES if expires_at is None else timestamp(expires_at),
                "size_vram": 0 if service.info.device == "cpu" else listed["size"],
                "context_length": model.max_total_tokens,
            }
        )
    return call.json(Running(models=running))


async def show(call: Call, body: ShowRequest) -> web.Response:
    model = call.model
    if model.settings.download_failure:
        raise Unavailable(f"Model is unavailable: {model.failure}")
    name = body.model or model.name
    if model.service is not None:
        name = await call.adapter_of(body.model) or model.name
    facts = await asyncio.to_thread(read_facts, model.settings.model_path)
    abilities = await asyncio.to_thread(read_abilities, model)
    context_length = model.max_total_tokens
    model_info: dict[str, str | int] = {"general.architecture": facts.family, "general.basename": model.name}
    if facts.parameters:
        model_info["general.parameter_count"] = facts.parameters
    if facts.width:
        model_info[f"{facts.family}.embedding_length"] = facts.width
    parameters = ""
    if context_length:
        model_info[f"{facts.family}.context_length"] = context_length
        parameters = f"num_ctx {context_length}"
    reply: Shown = {
        "template": abilities.template + (INFILL_NOTE if abilities.infills else ""),
        "parameters": parameters,
        "details": _details(model, facts, name),
        "model_info": model_info,
        "capabilities": _capabilities(model, facts, abilities),
        "modified_at": timestamp(facts.modified),
    }
    return call.json(reply)


def _tagged(name: str) -> str:
    """Ollama's names always have a tag, and its clients count on that."""
    return name if ":" in name else f"{name}:latest"


def _listed(model: ServedModel, facts: Facts, name: str) -> ListedModel:
    settings = model.settings
    return {
        "name": _tagged(name),
        "model": _tagged(name),
        "modified_at": timestamp(facts.modified),
        "size": facts.size,
        "digest": hashlib.sha256(f"{name} {settings.model_id} {settings.model_sha}".encode()).hexdigest(),
        "details": _details(model, facts, name),
    }


def _details(model: ServedModel, facts: Facts, name: str) -> ModelDetails:
    quantization = model.service.info.quantization if model.service is not None else ""
    return {
        "parent_model": "" if model.is_named(name) else _tagged(model.name),
        "format": facts.format,
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": _parameter_size(facts.parameters),
        "quantization_level": facts.precision if facts.format == "gguf" else quantization or facts.precision,
    }


def _parameter_size(count: int) -> str:
    if not count:
        return ""
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _capabilities(model: ServedModel, facts: Facts, abilities: Abilities) -> list[str]:
    has = {
        "completion": "generate" in model.tasks,
        "tools": bool(abilities.template),  # A model whose template has no syntax for calls is taught one.
        "insert": abilities.infills,
        "vision": facts.has_vision if model.service is None else model.service.accepts_images,
        "embedding": "embed" in model.tasks,
        "thinking": abilities.reasons,
        "audio": "transcribe" in model.tasks,
    }
    return [name for name, present in has.items() if present]

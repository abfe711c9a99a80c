"""What probes, scrapers and clients ask about the server. None of it waits for the queue or needs the key."""

from functools import cache
from importlib.metadata import version

from aiohttp import web
from prometheus_client.metrics_core import Metric
from pydantic import BaseModel, Field

from shardline_common.settings import TGI_MOST_ALTERNATIVES, TGI_MOST_ANSWERS
from shardline_router.core.limits import cache_tokens
from shardline_router.http.call import Call, unknown_model
from shardline_router.http.errors import ApiError
from shardline_router.http.routes import Route
from shardline_router.service.served import ServedModel
from shardline_router.telemetry.metrics import CONTENT_TYPE, exposition
from shardline_router.telemetry.several import labelled, model_state

TGI_VERSION = "3.3.6"


class Info(BaseModel):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str | None
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str = "text-generation-router"
    version: str = Field(description="The TGI release whose API is served, then shardline's own version.")
    sha: str | None = None
    docker_label: str | None = None

    fingerprint: str = Field(description="A hash of all that determines answers, weights included.")
    model_type: str
    implementation: str = Field(description="The lane that the model runs in: `native`, `paged` or `stock`.")
    accepts_images: bool
    model_dtype: str
    model_device_type: str
    device_name: str
    num_shard: int
    backend: str = Field(description="`cpu` or `triton` for shardline's kernels, `reference` for plain torch.")
    instruction_set: str
    quantization: str | None
    speculator: str | None
    speculate: int = Field(description="The most drafts in a step.")
    cache_tokens: int = Field(description="The capacity of the KV cache.")


@cache
def server_version() -> str:
    # LlamaIndex reads this as a PEP 440 version of TGI, and turns tools off if it is low or does not parse.
    return f"{TGI_VERSION}+shardline.{version('shardline').replace('+', '.')}"


async def info(call: Call) -> web.Response:
    settings, limits, shard = call.settings, call.service.limits, call.service.info
    facts = Info(
        model_id=settings.model_id,
        model_sha=settings.model_sha,
        model_pipeline_tag=settings.model_pipeline_tag,
        max_concurrent_requests=settings.max_concurrent_requests,
        max_best_of=settings.most_answers(TGI_MOST_ANSWERS),
        max_stop_sequences=settings.max_stop_sequences,
        max_top_n_tokens=settings.most_alternatives(TGI_MOST_ALTERNATIVES),
        max_input_tokens=limits.max_input_tokens,
        max_total_tokens=limits.max_total_tokens,
        validation_workers=settings.validation_workers,
        max_client_batch_size=settings.max_client_batch_size,
        version=server_version(),
        fingerprint=call.service.fingerprint,
        model_type=shard.model_type,
        implementation=shard.implementation,
        accepts_images=call.service.accepts_images,
        model_dtype=shard.dtype,
        model_device_type=shard.device,
        device_name=shard.device_name,
        num_shard=len(shard.addresses),
        backend=shard.backend,
        instruction_set=shard.instruction_set,
        quantization=shard.quantization or None,
        speculator=shard.speculator or None,
        speculate=shard.max_drafts,
        cache_tokens=cache_tokens(shard),
    )
    return call.json(facts.model_dump())


def require_health(call: Call) -> None:
    """A server is healthy while any of its models is, since the others must not lose their traffic."""
    models = list(call.models)
    name = call.http.query.get("model")
    if name and call.settings.models:
        models = [model for model in models if model.is_named(name)]
        if not models:
            raise unknown_model(name)
    if call.models.draining or all(model.failure for model in models):
        raise ApiError(503, "healthcheck", "unhealthy")
    if not any(model.ready for model in models):
        raise ApiError(503, "healthcheck", "the shards are restarting")


async def health(call: Call) -> web.Response:
    require_health(call)
    return await live(call)


async def live(call: Call) -> web.Response:
    return web.Response(headers=call.headers)


async def home(call: Call) -> web.Response:
    call.headers["Vary"] = "Accept"
    asked = call.http.headers
    # Java's HTTP client also accepts HTML by default, and a probe written with it wants the health check.
    if "text/html" in asked.get("Accept", "") and asked.get("User-Agent", "").startswith("Mozilla"):
        # Relative, so that it holds behind a proxy that adds a prefix.
        return web.Response(status=302, headers={**call.headers, "Location": "playground"})
    return await health(call)


async def metrics(call: Call) -> web.Response:
    if call.settings.models:
        # A histogram has up to a thousand buckets, so the text of several models is written on a thread.
        by_model = {model.name: _families(call, model) for model in call.models}
        body = await call.offload(lambda: exposition(labelled(by_model)))
    else:
        body = call.service.metrics.render(call.tenant)
    return web.Response(body=body, headers={**call.headers, "Content-Type": CONTENT_TYPE})


def _families(call: Call, model: ServedModel) -> list[Metric]:
    families = list(model_state(loaded=model.loaded, failed=bool(model.failure)))
    if model.service:
        families += model.service.metrics.families(call.tenant)
    return families


HEALTH = Route(
    "GET", "/health", health, "200 while serving; 503 when draining, restarting or broken", task=None, open=True
)
ROUTES = [
    Route("GET", "/info", info, "The model, the limits and the back end", reply=Info, loads=False, open=True),
    HEALTH,
    Route("GET", "/ping", health, "As /health, for SageMaker", task=None, open=True),
    Route("GET", "/", home, "As /health; a browser is sent to the playground", task=None, open=True),
    Route("GET", "/live", live, "200 as long as the router answers", task=None, open=True),
    Route("GET", "/metrics", metrics, "Prometheus metrics", media_type="text/plain", task=None, open=True),
]

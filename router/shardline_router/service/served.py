"""One model of a server, which has shards only while it is loaded."""

import asyncio
import math
from contextlib import AsyncExitStack
from enum import Enum, auto
from functools import cached_property
from time import monotonic, time
from typing import Literal, Self

from shardline_common.pooling import read_pooling
from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_common.speech import is_speech_model
from shardline_common.tenants import Tenant
from shardline_router.backend.adapter_sources import AdapterSources
from shardline_router.backend.launcher import LaunchedShards, ShardSource
from shardline_router.service.connect import connected
from shardline_router.service.service import Service

Task = Literal["generate", "embed", "rerank", "classify", "transcribe"]


def untagged(name: str) -> str:
    """Ollama's clients add this tag to a name that has none, also on the routes of other APIs."""
    return name.removesuffix(":latest")


class State(Enum):
    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()


class ServedModel:
    """`Models` decides when it loads and unloads, and keeps its state."""

    def __init__(self, settings: RouterSettings, source: ShardSource | None = None) -> None:
        self.settings = settings
        self.name = settings.model_names[0]
        self.service: Service | None = None
        """None until the first load. It outlives an unload, and so do its metrics and its fingerprint."""
        self.state = State.UNLOADED
        self.calls = 0
        """Those that use the model, or wait for it to load."""
        self.held_back = 0
        """Calls that wait for it to make room for another model, and will then load it again."""
        self.last_used = monotonic()
        self.keep_alive: float | None = None
        """Seconds that replace `--model-idle-timeout` until the model is unloaded."""
        self.last_failure = settings.download_failure
        self.retry_at = math.inf
        """From then on, a call may try to load it again after `last_failure`."""
        self._source = source or LaunchedShards(settings)
        self._adapter_sources = AdapterSources(settings)
        self._connection = AsyncExitStack()

    @classmethod
    def of(cls, service: Service) -> Self:
        """For a service that the caller has connected, and will close."""
        model = cls(service.settings)
        model.service, model.state = service, State.LOADED
        return model

    @cached_property
    def tasks(self) -> set[Task]:
        """What its files say that it is for."""
        if self.settings.download_failure:
            return set()
        try:
            if is_speech_model(self.settings.model_path):
                return {"transcribe"}
            pooling = read_pooling(self.settings.model_path)
        except LaunchError:  # It cannot load either.
            return set()
        if pooling is None:
            return {"generate"}
        tasks: set[Task] = {"generate"} if pooling.generates else set()
        if pooling.reranks:
            tasks.add("rerank")
        elif pooling.labels:
            tasks.add("classify")
        else:
            tasks.add("embed")
        return tasks

    def is_named(self, name: str) -> bool:
        return any(untagged(name) == untagged(own) for own in self.settings.model_names)

    @property
    def loaded(self) -> bool:
        return self.state is State.LOADED

    @property
    def failure(self) -> str | None:
        if self.service and self.service.failure:
            return self.service.failure
        return self.last_failure

    @property
    def ready(self) -> bool:
        """Whether a call would be served, once the model is loaded."""
        return not self.failure and not (self.service and self.service.dispatcher.recovering)

    @property
    def paused(self) -> bool:
        """Whether a trainer has stopped its steps, or is changing it. That can outlast the trainer's call."""
        return self.service is not None and (self.service.dispatcher.paused or self.service.control.lock.locked())

    @property
    def idle(self) -> bool:
        """Whether it could be unloaded now."""
        return self.loaded and not self.calls and not self.paused

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if no call comes."""
        allowed = self.keep_alive
        if allowed is None:
            allowed = self.settings.model_idle_timeout or math.inf
        if self.calls:
            return allowed
        return self.last_used + allowed - monotonic()

    @property
    def expires_at(self) -> float | None:
        """The same as a Unix time, or None if it is not loaded or stays loaded."""
        if not self.loaded or self.seconds_left == math.inf:
            return None
        return time() + self.seconds_left

    @property
    def max_total_tokens(self) -> int:
        """Before the first load, the size of the cache is not known yet, and may lower this."""
        if self.service:
            return self.service.limits.max_total_tokens
        return self.settings.max_total_tokens or self.settings.max_positions

    async def adapter_names(self, tenant: Tenant) -> list[str]:
        if self.service:
            return await asyncio.to_thread(self.service.adapters.names, tenant)
        return [name for name in await asyncio.to_thread(self._adapter_sources.names) if tenant.may_use(name)]

    async def has_adapter(self, name: str, tenant: Tenant) -> bool:
        if self.service:
            return await self.service.adapters.knows(name, tenant)
        return tenant.may_use(name) and await asyncio.to_thread(self._adapter_sources.knows, name)

    async def load(self) -> Service:
        if self.service is None:
            self.service = await self._connection.enter_async_context(connected(self.settings, self._source))
        else:
            await self.service.use_shards(await self._source.start())
            self.service.dispatcher.resume()
        return self.service

    async def unload(self) -> None:
        """Return once the shards' memory is free. This also clears up after a failure."""
        if self.service and not self.service.failure:
            await self.service.dispatcher.save_prefixes()
            await self.service.dispatcher.pause()
            await self._source.finish()
        await self._source.stop()

    async def close(self) -> None:
        """The next load begins with a new service."""
        await self._connection.aclose()
        self.service = None

"""The models of a server, and which of them are loaded."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from operator import attrgetter
from time import monotonic
from typing import Self

from shardline_common.process.errors import LaunchError
from shardline_router.backend.shards import ShardFailure
from shardline_router.core.errors import Overloaded, Unavailable
from shardline_router.service.served import ServedModel, State
from shardline_router.service.service import Service

logger = logging.getLogger(__name__)

RETRY_SECONDS = 30.0
"""For this long after a model has failed, calls get its error and do not load it again."""
PATIENCE_SECONDS = 30.0
"""After a load has waited this long for a model to become idle, one gets no new calls until it has left."""
RECHECK_SECONDS = 1.0
"""For the changes that nothing announces, such as the end of a pause."""


class Models:
    """An asynchronous context manager. While it is entered, each model has a task that loads and unloads it."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.first = models[0]
        self.settings = self.first.settings
        """For the flags that apply to the whole server, which all models have alike."""
        self._models = models
        self._draining = False
        self._changed = asyncio.Event()
        self._turn_to_load = asyncio.Lock()
        self._leaving: ServedModel | None = None
        """The model that is to make room for another."""
        self._tasks: list[asyncio.Task[None]] = []

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    async def __aenter__(self) -> Self:
        """Return once the models that do not wait for their first call have loaded or failed."""
        self._tasks = [asyncio.create_task(self._run(model)) for model in self if not model.failure]
        await asyncio.gather(*(self._preload(model) for model in self if not model.settings.loads_on_demand))
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(model.close() for model in self))

    @property
    def only_service(self) -> Service | None:
        """That of a server without `--models`, which is known before any body is read."""
        return None if self.settings.models else self.first.service

    @property
    def draining(self) -> bool:
        return self._draining or any(service.draining for service in self._services)

    @property
    def failure(self) -> str | None:
        """Why no model can serve any more."""
        if not all(model.failure for model in self):
            return None
        if not self.settings.models:
            return self.first.failure
        return " ".join(["Every model has failed.", *(f"[{model.name}] {model.failure}" for model in self)])

    def find(self, name: str) -> ServedModel | None:
        return next((model for model in self if model.is_named(name)), None)

    async def failed(self) -> None:
        await self._until(lambda: self.failure)

    def check_accepting(self) -> None:
        if self.draining:
            raise Unavailable("Model is unavailable: the server is shutting down")

    async def hold(self, model: ServedModel) -> ExitStack:
        """Return once the model is loaded, which it stays until the result is closed. Raises a RequestError."""
        must_wait = not model.loaded or self._leaving is model
        if must_wait and model.calls + model.held_back >= model.settings.max_concurrent_requests:
            raise Overloaded
        await self._wait_while_leaving(model)
        if model.last_failure and monotonic() >= model.retry_at:
            model.last_failure = None
        with ExitStack() as held:
            model.calls += 1
            held.callback(self._release, model)
            if model.loaded:
                return held.pop_all()
            self._notify()
            await self._until(lambda: model.loaded or model.last_failure or self._draining)
            self.check_accepting()
            if not model.loaded:
                raise Unavailable(f"Model is unavailable: {model.last_failure}")
            return held.pop_all()

    def keep_alive(self, model: ServedModel, seconds: float) -> None:
        """Let the model be idle this long before it is unloaded. A plain server of one model never unloads it."""
        if model.settings.models or model.settings.model_idle_timeout:
            model.keep_alive = seconds
            self._notify()

    async def unload(self, model: ServedModel) -> None:
        """Return once an idle model has left. A busy one leaves when its calls have ended."""
        if model.state in (State.LOADING, State.LOADED):
            self.keep_alive(model, 0)
        await self._until(lambda: model.state is not State.UNLOADING and not self._is_due(model))

    async def drain(self) -> None:
        """Refuse new calls and those that wait for a load, and return when the others have ended."""
        self._draining = True
        self._notify()
        await asyncio.gather(*(service.drain() for service in self._services))

    def cut_off(self) -> None:
        for service in self._services:
            service.cut_off()

    @property
    def _services(self) -> list[Service]:
        return [model.service for model in self if model.service]

    async def _wait_while_leaving(self, model: ServedModel) -> None:
        model.held_back += 1
        try:
            await self._until(lambda: self._leaving is not model or self._draining)
        finally:
            model.held_back -= 1

    async def _preload(self, model: ServedModel) -> None:
        with suppress(Unavailable):
            (await self.hold(model)).close()

    def _release(self, model: ServedModel) -> None:
        model.calls -= 1
        model.last_used = monotonic()
        if not model.calls:
            self._notify()

    async def _run(self, model: ServedModel) -> None:
        while True:
            await self._until(lambda: model.calls and not model.last_failure and not self._draining)
            if not await self._make_room_for(model):
                continue
            try:
                await self._serve(model, await model.load())
            except (LaunchError, ShardFailure) as error:
                self._fail(model, str(error))
            except Exception:
                logger.exception("Loading a model failed")
                self._fail(model, "internal error in the router")
            await self._leave(model)

    async def _make_room_for(self, model: ServedModel) -> bool:
        """Wait until the model may load, and mark it as loading. Return False if its callers have left by then."""
        most = self.settings.max_loaded_models or math.inf
        async with self._turn_to_load:
            deadline = monotonic() + PATIENCE_SECONDS
            while model.calls and sum(other.state is not State.UNLOADED for other in self) >= most:
                self._set_leaving(self._choose_leaving(may_be_busy=monotonic() >= deadline))
                await self._next_change(RECHECK_SECONDS)
            self._set_leaving(None)
            if not model.calls:
                return False
            self._set_state(model, State.LOADING)
            return True

    def _choose_leaving(self, may_be_busy: bool) -> ServedModel | None:
        if any(model.state is State.UNLOADING for model in self):
            return None
        candidates = [model for model in self if model.idle]
        if not candidates and may_be_busy:
            candidates = [model for model in self if model.loaded and not model.paused]
            if self._leaving in candidates:
                return self._leaving
        return min(candidates, key=attrgetter("last_used"), default=None)

    async def _serve(self, model: ServedModel, service: Service) -> None:
        """Return when the model is to be unloaded, or raise ShardFailure when it has lost its shards for good."""
        model.last_used = monotonic()
        self._set_state(model, State.LOADED)
        stopped = asyncio.create_task(service.stopped())
        stopped.add_done_callback(lambda _: self._notify())
        try:
            while not service.failure:
                if self._is_due(model):
                    logger.info("Unloading", extra={"model": model.name})
                    return
                if model.idle and not self._draining:
                    await self._next_change(model.seconds_left)
                else:
                    await self._next_change(RECHECK_SECONDS)
        finally:
            stopped.cancel()
        raise ShardFailure(service.failure)

    def _is_due(self, model: ServedModel) -> bool:
        return model.idle and not self._draining and (self._leaving is model or model.seconds_left <= 0)

    async def _leave(self, model: ServedModel) -> None:
        model.keep_alive = None
        self._set_state(model, State.UNLOADING)
        with suppress(LaunchError):  # The launcher is ending all its children anyway.
            await model.unload()
        self._set_state(model, State.UNLOADED)
        if model.service and model.service.failure:
            await model.service.wait_for_calls()
            await model.close()

    def _fail(self, model: ServedModel, cause: str) -> None:
        model.last_failure, model.retry_at = cause, monotonic() + RETRY_SECONDS
        if not self.failure:  # Otherwise the server ends with that message.
            logger.error("The model %s is unavailable: %s", model.name, cause)

    def _set_state(self, model: ServedModel, state: State) -> None:
        model.state = state
        self._notify()

    def _set_leaving(self, model: ServedModel | None) -> None:
        if model is not self._leaving:
            self._leaving = model
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _next_change(self, seconds: float = math.inf) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self._changed.wait()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._next_change()

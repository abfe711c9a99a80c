"""What a trainer can do to the step loop: pause it, abort its requests, and put the shards to sleep."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine
from contextlib import asynccontextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, get_args

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.errors import InvalidRequest, Unavailable
from shardline_router.core.limits import derive_capacity

if TYPE_CHECKING:
    from shardline_router.service.service import Service

DRAIN_CHECK_SECONDS = 0.05
OVERWRITTEN = (
    "the files of the weights were overwritten during the sleep, so the server stays asleep; "
    "update the weights, and then wake it"
)

PauseMode = Literal["abort", "wait", "keep"]
"""What the requests in flight do: end with the tokens that they have, run to their ends, or stand still."""
WakeTag = Literal["weights", "kv_cache", "scheduling"]


class _HasLock(Protocol):
    lock: asyncio.Lock


_Owner = TypeVar("_Owner", bound=_HasLock)
_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


def exclusive(
    method: Callable[Concatenate[_Owner, _Arguments], Awaitable[_Value]],
) -> Callable[Concatenate[_Owner, _Arguments], Coroutine[Any, Any, _Value]]:
    """Run one such method at a time, and each to its end, also if the client that asked for it leaves."""

    @wraps(method)
    async def run(owner: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        async def locked() -> _Value:
            async with owner.lock:
                return await method(owner, *args, **kwargs)

        return await asyncio.shield(locked())

    return run


class Control:
    """Requests queue while the server is paused or asleep."""

    def __init__(self, service: "Service") -> None:
        self._service = service
        self.lock = asyncio.Lock()
        self.paused = False
        self.asleep: set[WakeTag] = set()
        """What `wake` has yet to bring back."""
        self.needs_update = False
        """It has woken with other weights than it had. They may be updated, but must not serve."""
        self.queue_is_open = asyncio.Event()
        """Cleared while the requests in flight run to their ends, so that new ones wait outside the queue."""
        self.queue_is_open.set()

    @exclusive
    async def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        async with self.between_streams(mode):
            self.paused = True
            if clear_cache:
                self.clear_cache()

    @exclusive
    async def resume(self) -> None:
        self.paused = False
        self._resume_steps()

    def abort(self, request_ids: Collection[str] = ()) -> int:
        """End the calls with these ids, or all calls. Return how many answers that ended."""
        dispatcher = self._service.dispatcher
        writers = dispatcher.writers
        if request_ids:
            writers = [writer for writer in writers if writer.context.request_id in request_ids]
        for writer in dispatcher.remove(writers):
            writer.abort()
        return len(writers)

    @exclusive
    async def reset_prefix_cache(self) -> None:
        """The requests in flight compute their tokens again, and go on."""
        async with self.between_streams("keep"):
            self.clear_cache()

    @exclusive
    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Level 0 only stops the steps. Levels 1 and 2 both free the weights and the cache: waking reads the disk."""
        if level not in (0, 1, 2):
            raise InvalidRequest(f"`level` must be 0, 1 or 2. Given: {level}", "level")
        async with self.between_streams(mode):
            self.asleep.add("scheduling")
            if level > 0:
                await self._unload()

    @exclusive
    async def wake(self, tags: Collection[str] = ()) -> None:
        """Bring back what `tags` names, or everything. The weights can be updated before the cache takes its memory."""
        known = get_args(WakeTag)
        if not set(tags) <= set(known):
            raise InvalidRequest(f"`tags` may hold only {', '.join(known)}. Given: {list(tags)}", "tags")
        wanted = self.asleep.intersection(tags or known)
        if "weights" in self.asleep and wanted & {"weights", "kv_cache"}:
            await self._load_weights()
        if self.needs_update:
            if set(tags) == {"weights"}:
                return
            raise InvalidRequest(OVERWRITTEN)
        if "kv_cache" in wanted:
            await self._start_engine()
        self.asleep.discard("scheduling")
        self._resume_steps()

    def check_has_weights(self) -> None:
        if "weights" in self.asleep:
            raise InvalidRequest("the server is asleep; wake its weights first, with /wake_up?tags=weights")

    def note_new_shards(self) -> None:
        """Restarted shards are awake. Their steps still wait for `wake`."""
        if "kv_cache" in self.asleep:
            self.asleep = {"scheduling"}
            self._service.adapters.release_loads()

    async def end_stranded_requests(self) -> None:
        """Run this during a drain, when nobody will resume the server. A pause or a request may yet be on its way."""
        while True:
            if self.paused or self.asleep:
                self.abort()
            if "weights" in self.asleep:
                self._service.adapters.release_loads(Unavailable("Model is unavailable: the server is shutting down"))
            await asyncio.sleep(DRAIN_CHECK_SECONDS)

    @asynccontextmanager
    async def between_streams(self, mode: PauseMode) -> AsyncIterator[None]:
        """No step runs within the block. Steps go on after it, unless the server is paused or asleep by then."""
        if mode not in get_args(PauseMode):
            raise InvalidRequest(f"`mode` must be abort, wait or keep. Given: {mode!r}", "mode")
        dispatcher = self._service.dispatcher
        if mode == "abort":
            self.abort()
        elif mode == "wait" and not (self.paused or self.asleep):
            await self._finish_requests()
        try:
            await dispatcher.pause()
            if dispatcher.failure:
                raise Unavailable(f"Model is unavailable: {dispatcher.failure}")
            yield
        finally:
            self._resume_steps()

    def clear_cache(self) -> None:
        """Call between streams."""
        service = self._service
        service.dispatcher.use_shards(service.shards, derive_capacity(service.settings, service.shards.info))

    @asynccontextmanager
    async def holding_adapter_loads(self) -> AsyncIterator[None]:
        """No adapter is loaded within the block, nor after it while the weights are asleep."""
        adapters = self._service.adapters
        try:
            await adapters.hold_loads()
            yield
        finally:
            if "weights" not in self.asleep:
                adapters.release_loads()

    async def reload_adapters(self) -> None:
        """Call between streams."""
        service = self._service
        await service.dispatcher.call(lambda shards: service.adapters.reload(shards.load_adapter))

    async def send(self, request: pb.ControlRequest) -> pb.InfoResponse:
        """Have every rank carry out an action, and return what they are afterwards."""
        return await self._service.dispatcher.call(lambda shards: shards.control(request))

    async def _finish_requests(self) -> None:
        dispatcher = self._service.dispatcher
        self.queue_is_open.clear()
        try:
            while dispatcher.writers:
                await dispatcher.has_no_writers.wait()
        finally:
            self.queue_is_open.set()

    def _resume_steps(self) -> None:
        if not self.paused and not self.asleep:
            self._service.dispatcher.resume()

    async def _unload(self) -> None:
        async with self.holding_adapter_loads():
            await self.send(pb.ControlRequest(sleep=True))
            self.asleep |= {"weights", "kv_cache"}
        self.clear_cache()

    async def _load_weights(self) -> None:
        service = self._service
        info = await self.send(pb.ControlRequest(load_weights=True))
        self.asleep.discard("weights")
        if info.fingerprint != service.info.fingerprint:
            self.needs_update = True
            service.weights.note_new_weights(info.fingerprint)
        service.adapters.release_loads()
        await self.reload_adapters()

    async def _start_engine(self) -> None:
        info = await self.send(pb.ControlRequest(start_engine=True))
        self._service.shards.info = info  # The cache has fewer layers if an update has dropped the prediction head.
        self.clear_cache()
        self.asleep.discard("kv_cache")

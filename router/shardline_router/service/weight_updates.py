"""Replaces the weights of the running model, on all ranks or on none.

Whatever its source, an update first becomes a checkpoint in a directory of each node's, while the old weights serve.
Every rank then checks it, and only if all accept it do they load it. The directory stays until the next update, for
shards that are restarted.
"""

import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.backend.shards import Shards
from shardline_router.core.errors import InvalidRequest, RequestError
from shardline_router.service.control import PauseMode, exclusive

if TYPE_CHECKING:
    from shardline_router.service.service import Service

logger = logging.getLogger(__name__)

FIRST_VERSION = "default"
"""What vLLM and SGLang call the weights that a server was started with."""


@dataclass(slots=True)
class _Update:
    origin: str
    """What error messages call it."""
    version: str | None = None
    ends_at_resume: bool = False
    groups: set[str] = field(default_factory=set)
    """Those over which its tensors have been sent."""
    failure: RequestError | None = None
    """A part of it was lost, so the rest must not be applied."""
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)


class WeightUpdates:
    """An update lets the requests in flight finish first. Those that a pause has kept go on with the new weights."""

    def __init__(self, service: "Service") -> None:
        self._service, self._control = service, service.control
        self.lock = service.control.lock
        self.version = FIRST_VERSION
        self._committed: str | None = None
        """The name of the update that the shards hold."""
        self._open: _Update | None = None
        """The update whose tensors are arriving."""

    @exclusive
    async def load_checkpoint(self, path: str, version: str | None = None, mode: PauseMode = "wait") -> None:
        self._control.check_has_weights()
        update = _Update(path, version)
        async with self._discarding_on_failure(update):
            await self._control.send(pb.ControlRequest(update=update.name, copy_checkpoint=path))
            await self._apply(update, mode)

    @exclusive
    async def begin(self, origin: str) -> None:
        """Open an update for `add_tensors`. One that was left open is dropped."""
        await self._drop_open_update()
        self._open = _Update(origin)

    @exclusive
    async def add_tensors(self, tensors: pb.TensorList) -> None:
        """Receive tensors from a group or, if `tensors` names none, announce those that `add_bytes` brings."""
        await self._add(pb.ControlRequest(add_tensors=tensors))

    @exclusive
    async def add_bytes(self, index: int, data: bytes) -> None:
        await self._add(pb.ControlRequest(tensor_bytes=pb.TensorBytes(index=index, data=data)))

    @exclusive
    async def finish(self, version: str | None = None) -> None:
        update = self._open_update()
        update.version = version or update.version
        await self._finish("wait")

    @exclusive
    async def add_bucket(self, tensors: pb.TensorList, version: str | None, mode: PauseMode) -> None:
        """As `add_tensors`, but `begin` is optional. Without it, the buckets of one pause are one update.

        Outside a pause, such a bucket is an update of its own.
        """
        if self._open is None:
            self._open = _Update("the broadcast", ends_at_resume=True)
        update = self._open
        update.version = version or update.version
        is_alone = update.ends_at_resume and not self._control.paused
        try:
            await self._add(pb.ControlRequest(add_tensors=tensors))
        finally:
            if is_alone:
                await self._finish(mode)

    @exclusive
    async def finish_buckets(self) -> None:
        """Call before a resume."""
        if self._open is not None and self._open.ends_at_resume:
            await self._finish("keep")

    @exclusive
    async def join_group(self, group: pb.TrainerGroup) -> None:
        ranks = len(self._service.info.addresses)
        if group.rank_offset + ranks > group.world_size:
            raise InvalidRequest(
                f"`world_size` must be at least {group.rank_offset + ranks}: `rank_offset`, plus the server's {ranks} "
                f"shards. Given: {group.world_size}",
                "world_size",
            )
        if self._open is not None and group.name in self._open.groups:
            await self._drop_open_update()  # Its trainer has died halfway, and this is the next one.
        await self._control.send(pb.ControlRequest(join=group))

    @exclusive
    async def leave_group(self, name: str) -> None:
        await self._control.send(pb.ControlRequest(leave=name))

    async def restore(self, shards: Shards) -> None:
        """Give restarted shards the weights that their predecessors had."""
        self._control.note_new_shards()
        if self._committed is not None:
            info = await shards.control(pb.ControlRequest(update=self._committed, commit=True))
            shards.info.fingerprint = info.fingerprint

    def note_new_weights(self, fingerprint: str, version: str | None = None) -> None:
        """Without a version from the trainer, the fingerprint tells the new weights from the old."""
        self._service.note_new_weights(fingerprint)
        self.version = version or fingerprint

    def _open_update(self) -> _Update:
        if self._open is None:
            raise InvalidRequest("no weight update is open; call /start_weight_update first")
        return self._open

    async def _drop_open_update(self) -> None:
        update, self._open = self._open, None
        if update is not None:
            await self._discard(update.name)

    async def _add(self, request: pb.ControlRequest) -> None:
        update = self._open_update()
        request.update = update.name
        if request.add_tensors.HasField("group"):
            update.groups.add(request.add_tensors.group)
        try:
            await self._control.send(request)
        except RequestError as error:
            update.failure = update.failure or error
            raise

    async def _finish(self, mode: PauseMode) -> None:
        update = self._open_update()
        self._open = None
        async with self._discarding_on_failure(update):
            if update.failure is not None:
                raise update.failure
            self._control.check_has_weights()
            await self._control.send(pb.ControlRequest(update=update.name, complete=True))
            await self._apply(update, mode)

    async def _apply(self, update: _Update, mode: PauseMode) -> None:
        control = self._control
        # The check comes before `mode` takes effect, so that no request is aborted or held up for a bad checkpoint.
        async with control.between_streams("keep"):
            await control.send(pb.ControlRequest(update=update.name, prepare=update.origin))
        async with control.between_streams(mode), control.holding_adapter_loads():
            info = await control.send(pb.ControlRequest(update=update.name, commit=True))
            previous, self._committed = self._committed, update.name
            self.note_new_weights(info.fingerprint, update.version)
            control.needs_update = False
            control.clear_cache()
            await control.reload_adapters()  # What a DoRA adapter adds depends on the base weights.
        seconds = round(time.monotonic() - update.started, 3)
        logger.info("Updated the weights", extra={"weight_version": self.version, "total_time": seconds})
        if previous is not None:
            await self._discard(previous)

    @asynccontextmanager
    async def _discarding_on_failure(self, update: _Update) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if self._committed != update.name:
                await self._discard(update.name)

    async def _discard(self, name: str) -> None:
        with suppress(RequestError):  # The shards are gone for good, and the launcher removes their files.
            await self._control.send(pb.ControlRequest(update=name, discard=True))

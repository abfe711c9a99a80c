"""A call's hold on its adapter's slot, which a more urgent call can take away for a while."""

import asyncio
from collections.abc import Sequence

from shardline_router.backend.adapters import AdapterPool, Lease
from shardline_router.backend.dispatcher import Dispatcher
from shardline_router.backend.writer import Writer
from shardline_router.core.errors import GenerationFailed, RequestError, Unavailable


class AdapterUse:
    """Losing the slot is a preemption: the answers leave the batch, and go on once the adapter is loaded again."""

    def __init__(self, adapters: AdapterPool, dispatcher: Dispatcher, lease: Lease) -> None:
        self._adapters = adapters
        self._dispatcher = dispatcher
        self._lease = lease
        self.contents = lease.found.contents
        self.version = lease.found.version
        self._writers: Sequence[Writer] = ()
        self._returning: asyncio.Task[None] | None = None

    def start(self, writers: Sequence[Writer]) -> None:
        """The answers have been queued, so from now on they can be displaced."""
        self._writers = writers
        self._lease.allow_displacing(self._step_aside)

    def stop(self) -> None:
        """The call has ended."""
        self._writers = ()
        if self._returning:
            self._returning.cancel()

    def release(self) -> None:
        """The shards have forgotten the call's sequences."""
        self._lease.release()

    def _step_aside(self) -> None:
        if not self._writers:
            return
        unfinished = self._dispatcher.remove(self._writers)
        self._dispatcher.after_releases(self._lease.release)
        if unfinished:
            self._returning = asyncio.create_task(self._come_back(unfinished))

    async def _come_back(self, writers: Sequence[Writer]) -> None:
        for writer in writers:
            writer.sequence.preemptions += 1
        try:
            self._lease = await self._adapters.renew(self._lease)
            if self._dispatcher.failure:
                raise Unavailable(self._dispatcher.failure)
        except RequestError as error:
            writers[0].context.fail(GenerationFailed(error.detail))
            return
        for writer in writers:
            if writer.sequence.admit.adapter_slot:
                writer.sequence.admit.adapter_slot = self._lease.slot
        self._dispatcher.add(writers)
        self._lease.allow_displacing(self._step_aside)

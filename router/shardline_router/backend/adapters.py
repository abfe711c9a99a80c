"""Which adapter is in which slot of the shards, and who is using it."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_router.backend.adapter_sources import AdapterSources, Found, fingerprint
from shardline_router.core.errors import GenerationFailed, InvalidRequest, RequestError
from shardline_router.core.request import Merge

Load = Callable[[int, str, Sequence[tuple[Path, float]]], Awaitable[None]]
"""Fills a slot on every rank, given a name and `Found.parts`. Raises `InvalidRequest` for a bad adapter."""


@dataclass(slots=True)
class Slot:
    number: int
    name: str
    users: int = 0
    filled: asyncio.Task[None] = field(init=False)


class Lease:
    """Keeps an adapter in its slot until it is released."""

    def __init__(self, slot: int, digest: bytes, give_back: Callable[[], None]) -> None:
        self.slot = slot
        self.digest = digest
        """Stands for the adapter's weights, in the prefix cache."""
        self._give_back: Callable[[], None] | None = give_back

    def release(self) -> None:
        give_back, self._give_back = self._give_back, None
        if give_back is not None:
            give_back()


class Adapters:
    """Loads adapters when they are asked for, in place of the one that has gone unused longest.

    Slots are keyed by digest, so an adapter whose files were replaced is loaded anew.
    """

    def __init__(self, settings: RouterSettings, slots: int, load: Load) -> None:
        self._sources = AdapterSources(settings)
        self._load = load
        self._load_seconds = settings.step_timeout
        self.size = slots
        self._empty = list(range(slots, 0, -1))
        self._slots: OrderedDict[bytes, Slot] = OrderedDict()
        self.waiting: list[str] = []
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()
        # Apart from other threads, so that slow downloads hold up nothing else.
        self._downloads = ThreadPoolExecutor(4, "adapter-download")

    @property
    def loaded(self) -> list[str]:
        return [slot.name for slot in self._slots.values() if slot.filled.done()]

    def names(self) -> list[str]:
        return self._sources.names()

    async def knows(self, name: str) -> bool:
        """Whether `name` is an adapter's, or could be that of one on the Hub."""
        return await asyncio.to_thread(self._sources.knows, name)

    async def preload(self) -> None:
        """Load every listed adapter once, so that a bad one stops the launch."""
        for name in self._sources.listed:
            try:
                (await self.acquire(name)).release()
            except RequestError as error:
                raise LaunchError(error.detail) from error

    async def acquire(self, adapter: str | Merge) -> Lease:
        """Return once the adapter is loaded. While every slot is in use by others, wait for one."""
        found = await self._find(adapter)
        if not self.size:
            reason = f"adapter {found.name!r} cannot be loaded, as --max-loaded-adapters is 0"
            raise InvalidRequest(reason, "adapter_id")
        self.waiting.append(found.name)
        try:
            return await self._take_slot(found)
        finally:
            self.waiting.remove(found.name)

    async def _find(self, adapter: str | Merge) -> Found:
        if isinstance(adapter, Merge):
            parts = [(path, weight) for name, weight in adapter.weights for path, _ in (await self._find(name)).parts]
            return await asyncio.to_thread(Found.of, str(adapter), parts)
        if found := await asyncio.to_thread(self._sources.find, adapter):
            return found
        return await asyncio.get_running_loop().run_in_executor(self._downloads, self._sources.download, adapter)

    async def _take_slot(self, found: Found) -> Lease:
        # In order of arrival even for a loaded adapter, or a steady flow of those would never leave a slot idle.
        async with self._turn:
            while (slot := self._slots.get(found.digest) or self._assign(found)) is None:
                self._freed.clear()
                await self._freed.wait()
            lease = self._lease(slot, found.digest)
        try:
            await self._until_filled(slot, found.name)
        except BaseException:
            lease.release()
            raise
        return lease

    async def _until_filled(self, slot: Slot, name: str) -> None:
        # Only the wait ends at the deadline. A rank may still be writing to the slot, so the load keeps it.
        await asyncio.wait([slot.filled], timeout=self._load_seconds)
        if not slot.filled.done():
            raise GenerationFailed(f"adapter {name!r} was not loaded within {self._load_seconds:g} s (--step-timeout)")
        slot.filled.result()

    def _assign(self, found: Found) -> Slot | None:
        """Start loading into an empty or idle slot, if there is one."""
        if self._empty:
            slot = Slot(self._empty.pop(), found.name)
        elif idle := next((digest for digest, slot in self._slots.items() if not slot.users), None):
            slot = Slot(self._slots.pop(idle).number, found.name)
        else:
            return None
        self._slots[found.digest] = slot
        # The load has a lease of its own: it goes on in the shards even if all who wait for it leave.
        slot.filled = asyncio.create_task(self._fill(found, self._lease(slot, found.digest)))
        slot.filled.add_done_callback(lambda task: task.cancelled() or task.exception())
        return slot

    async def _fill(self, found: Found, lease: Lease) -> None:
        try:
            await self._load(lease.slot, found.name, found.parts)
            if await asyncio.to_thread(fingerprint, found.parts) != found.digest:
                raise InvalidRequest(f"adapter {found.name!r} changed while it was loaded; try again", "adapter_id")
        except BaseException:
            del self._slots[found.digest]
            self._empty.append(lease.slot)
            raise
        finally:
            lease.release()

    def _lease(self, slot: Slot, digest: bytes) -> Lease:
        def give_back() -> None:
            slot.users -= 1
            if self._slots.get(digest) is slot:
                self._slots.move_to_end(digest)
            self._freed.set()

        slot.users += 1
        return Lease(slot.number, digest, give_back)

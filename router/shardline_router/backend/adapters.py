"""Which adapter is in which slot of the shards, and who is using it."""

import asyncio
import math
from bisect import insort
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from pathlib import Path

from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_common.tenants import Tenant
from shardline_router.backend.adapter_sources import AdapterSources, Found, fingerprint
from shardline_router.core.errors import GenerationFailed, InvalidRequest, RequestError
from shardline_router.core.request import Merge

Load = Callable[[int, str, Sequence[tuple[Path, float]]], Awaitable[None]]
"""Fills a slot on every rank, given a name and `Found.parts`. Raises `InvalidRequest` for a bad adapter."""
MOST_OVERTAKES = 256
"""After this many calls have got a slot ahead of the one that has waited longest, that one goes first."""


@dataclass(slots=True, eq=False)
class Slot:
    number: int
    name: str
    leases: "set[Lease]" = field(default_factory=set)
    written: bool = False
    """The shards have loaded it. Until then, `filled` sees to that, also on new shards."""
    filled: asyncio.Task[None] = field(init=False)

    @property
    def priority(self) -> float:
        """That of its most urgent user."""
        return min(lease.priority for lease in self.leases)

    @property
    def vacating(self) -> bool:
        return any(lease.displaced for lease in self.leases)

    def vacate(self) -> None:
        for lease in list(self.leases):
            lease.displaced = True
            if lease.step_aside:
                lease.step_aside()


class Lease:
    """Keeps an adapter in its slot until it is released."""

    def __init__(
        self, slot: Slot, found: Found, priority: float, on_change: Callable[["Lease"], None], tenant: str = ""
    ) -> None:
        self.slot = slot.number
        self.found = found
        self.priority = priority
        self.tenant = tenant
        self.displaced = False
        self.step_aside: Callable[[], None] | None = None
        self._leases = slot.leases
        self._leases.add(self)
        self._on_change = on_change

    @property
    def digest(self) -> bytes:
        """The key of its slot."""
        return self.found.digest

    def allow_displacing(self, step_aside: Callable[[], None]) -> None:
        """`step_aside` is called if a more urgent call needs the slot. It must see that the lease is released soon."""
        self.step_aside = step_aside
        if self.displaced:  # New shards could not load it.
            step_aside()
        self._on_change(self)

    def release(self) -> None:
        if self in self._leases:
            self._leases.remove(self)
            self.step_aside = None
            self._on_change(self)


@dataclass(slots=True, order=True)
class _Waiter:
    priority: float
    round: int
    """Each waiting call of a tenant is in a later round than its last, so tenants take turns."""
    arrival: int
    tenant: str = field(compare=False)
    turn: asyncio.Event = field(default_factory=asyncio.Event, compare=False)
    overtaken: int = field(default=0, compare=False)


class AdapterPool:
    """Loads adapters when they are asked for, in place of the one that has gone unused longest.

    Slots are keyed by digest, so an adapter whose files were replaced is loaded anew. If all slots are in use, calls
    wait in order of priority, with tenants in turns. The first displaces the users of a slot if all are less urgent.
    """

    def __init__(self, settings: RouterSettings, slots: int, load: Load) -> None:
        self._sources = AdapterSources(settings)
        self.enabled = self._sources.any
        self._load = load
        self._load_seconds = settings.step_timeout
        self._not_held = asyncio.Event()
        self._not_held.set()
        self._refusal: RequestError | None = None
        self._loading: set[asyncio.Task[None]] = set()
        """The loads that the shards have been asked for."""
        self.size = slots
        self._empty = list(range(slots, 0, -1))
        self._slots: OrderedDict[bytes, Slot] = OrderedDict()
        self.waiting: list[str] = []
        """A name for each call that waits for a slot or for a load."""
        self._queue: list[_Waiter] = []
        self._arrivals = count()
        # Apart from other threads, so that slow downloads hold up nothing else.
        self._downloads = ThreadPoolExecutor(4, "adapter-download")

    @property
    def loaded(self) -> list[str]:
        return [slot.name for slot in self._slots.values() if slot.filled.done()]

    def names(self, tenant: Tenant) -> list[str]:
        return [name for name in self._sources.names() if tenant.may_use(name)]

    async def knows(self, name: str, tenant: Tenant) -> bool:
        """Whether `name` is an adapter that the tenant may use, or could be one on the Hub."""
        return self.enabled and tenant.may_use(name) and await asyncio.to_thread(self._sources.knows, name)

    async def preload(self) -> None:
        """Load every listed adapter once, so that a bad one stops the launch."""
        for name in self._sources.listed:
            try:
                (await self.acquire(name, Tenant())).release()
            except RequestError as error:
                raise LaunchError(error.detail) from error

    async def register(self, name: str, directory: str, version: str | None, replaces: bool) -> None:
        """Load an adapter, and serve it under this name. If that fails, the name keeps the adapter that it had."""
        if not self.size:
            raise InvalidRequest("there are no adapter slots; --enable-training-api makes some")
        found = await asyncio.to_thread(self._sources.find_new, name, directory, version, replaces)
        # It displaces any request, since those of a paused server would hold their slots for ever.
        lease = await self._acquire(found, priority=-math.inf, tenant="")
        self.unregister(name)
        self._sources.registered[name] = found
        lease.release()

    def unregister(self, name: str) -> bool:
        """Return whether `register` had given an adapter this name. Requests that use it can finish."""
        found = self._sources.registered.pop(name, None)
        if found is None:
            return False
        slot = self._slots.get(found.digest)
        if slot is not None and not slot.leases:
            del self._slots[found.digest]
            self._empty.append(slot.number)
        return True

    async def hold_loads(self) -> None:
        """Wait for the loads in progress, and begin none until `release_loads`. They read the base model's weights."""
        self._not_held.clear()
        if not self._loading:
            return
        _, unfinished = await asyncio.wait(self._loading, timeout=self._load_seconds)
        if unfinished:
            raise GenerationFailed(f"an adapter is still loading after {self._load_seconds:g} s (--step-timeout)")

    def release_loads(self, refusal: RequestError | None = None) -> None:
        """With a `refusal`, loads fail with it from now on."""
        self._refusal = refusal
        self._not_held.set()

    async def reload(self, load: Load) -> None:
        """Load the adapters that are in use into the same slots of new shards, with `load`, and forget the others."""
        in_use = []
        for digest, slot in list(self._slots.items()):
            if not slot.leases:
                del self._slots[digest]
                self._empty.append(slot.number)
            elif slot.written:
                found = next(iter(slot.leases)).found
                in_use.append((slot, Lease(slot, found, -math.inf, self._lease_changed)))
        try:
            for slot, lease in in_use:
                try:
                    await load(slot.number, lease.found.name, lease.found.parts)
                    await self._check_unchanged(lease.found)
                except RequestError:
                    self._abandon(slot, lease.digest)
        finally:
            for _, lease in in_use:
                lease.release()

    def _abandon(self, slot: Slot, digest: bytes) -> None:
        """Displace the users of a slot that has lost its weights. They ask for the adapter again, and fail alone."""
        if self._slots.get(digest) is slot and slot.filled.done():
            self._slots[b"abandoned %d" % slot.number] = self._slots.pop(digest)
            slot.vacate()

    async def find(self, adapter: str | Merge, tenant: Tenant) -> Found:
        """Return the adapter's files, which are downloaded if need be."""
        if isinstance(adapter, Merge):
            parts = []
            for name, weight in adapter.weights:
                parts += [(path, weight) for path, _ in (await self.find(name, tenant)).parts]
            return await asyncio.to_thread(Found.of, str(adapter), parts)
        if not tenant.may_use(adapter):
            raise self._sources.unknown(adapter)
        if found := await asyncio.to_thread(self._sources.find, adapter):
            return found
        return await asyncio.get_running_loop().run_in_executor(self._downloads, self._sources.download, adapter)

    async def acquire(self, adapter: str | Merge, tenant: Tenant, priority: int = 0) -> Lease:
        """Return once the adapter is loaded."""
        found = await self.find(adapter, tenant)
        if not self.size:
            reason = f"adapter {found.name!r} cannot be loaded, as --max-loaded-adapters is 0"
            raise InvalidRequest(reason, "adapter_id")
        return await self._acquire(found, priority, tenant.name)

    async def renew(self, displaced: Lease) -> Lease:
        """Return once the same weights are loaded again. Fails if their files have been replaced."""
        return await self._acquire(displaced.found, displaced.priority, displaced.tenant)

    async def _acquire(self, found: Found, priority: float, tenant: str) -> Lease:
        self.waiting.append(found.name)
        try:
            slot, lease = await self._wait_for_slot(found, priority, tenant)
            try:
                await self._until_filled(slot, found.name)
            except BaseException:
                lease.release()
                raise
            return lease
        finally:
            self.waiting.remove(found.name)

    async def _wait_for_slot(self, found: Found, priority: float, tenant: str) -> tuple[Slot, Lease]:
        # A call queues even if its adapter is loaded, or a steady flow of such calls would never leave a slot idle.
        waiter = _Waiter(priority, self._next_round(priority, tenant), next(self._arrivals), tenant)
        insort(self._queue, waiter)
        try:
            while True:
                waiter.turn.clear()
                if waiter is self._queue[0]:
                    if slot := self._slots.get(found.digest) or self._assign(found):
                        self._count_overtake(waiter)
                        return slot, Lease(slot, found, waiter.priority, self._lease_changed, tenant)
                    self._displace(waiter.priority)
                await waiter.turn.wait()
        finally:
            self._queue.remove(waiter)
            self._wake_first()

    def _next_round(self, priority: float, tenant: str) -> int:
        """The round after the one being served, and after the tenant's last. Each priority has its own rounds."""
        peers = [waiter for waiter in self._queue if waiter.priority == priority]
        if not peers:
            return 0
        own_rounds = [waiter.round for waiter in peers if waiter.tenant == tenant]
        return max(own_rounds, default=peers[0].round) + 1

    def _count_overtake(self, served: _Waiter) -> None:
        oldest = min(self._queue, key=attrgetter("arrival"))
        if oldest is served:
            return
        oldest.overtaken += 1
        if oldest.overtaken == MOST_OVERTAKES:
            oldest.priority = -math.inf
            self._queue.sort()

    def _displace(self, priority: float) -> None:
        """Ask the users of the least urgent slot to leave it, unless a slot is being vacated already."""
        slots = self._slots.values()
        if any(slot.vacating for slot in slots):
            return
        candidates = [
            slot for slot in slots if slot.priority > priority and all(lease.step_aside for lease in slot.leases)
        ]
        if not candidates:
            return
        max(candidates, key=attrgetter("priority")).vacate()

    def _lease_changed(self, lease: Lease) -> None:
        if lease.digest in self._slots:
            self._slots.move_to_end(lease.digest)
        self._wake_first()

    def _wake_first(self) -> None:
        if self._queue:
            self._queue[0].turn.set()

    async def _until_filled(self, slot: Slot, name: str) -> None:
        if not slot.filled.done():
            await self._not_held.wait()  # A sleep does not count against the deadline.
        # Only the wait ends at the deadline. A rank may still be writing to the slot, so the load keeps it.
        await asyncio.wait([slot.filled], timeout=self._load_seconds)
        if not slot.filled.done():
            raise GenerationFailed(f"adapter {name!r} was not loaded within {self._load_seconds:g} s (--step-timeout)")
        slot.filled.result()

    def _assign(self, found: Found) -> Slot | None:
        """Start loading into an empty or idle slot, if there is one."""
        if self._empty:
            slot = Slot(self._empty.pop(), found.name)
        elif idle := next((digest for digest, slot in self._slots.items() if not slot.leases), None):
            slot = Slot(self._slots.pop(idle).number, found.name)
        else:
            return None
        self._slots[found.digest] = slot
        # The load has a lease of its own: it goes on in the shards even if all who wait for it leave.
        slot.filled = asyncio.create_task(self._fill(found, Lease(slot, found, -math.inf, self._lease_changed)))
        slot.filled.add_done_callback(lambda task: task.cancelled() or task.exception())
        return slot

    async def _check_unchanged(self, found: Found) -> None:
        if await asyncio.to_thread(fingerprint, found.parts) != found.digest:
            raise InvalidRequest(
                f"adapter {found.name!r} changed on disk before the request was done; try again", "adapter_id"
            )

    async def _fill(self, found: Found, lease: Lease) -> None:
        task = self._slots[found.digest].filled
        try:
            while not self._not_held.is_set():
                await self._not_held.wait()
            if self._refusal is not None:
                raise self._refusal
            self._loading.add(task)
            await self._load(lease.slot, found.name, found.parts)
            self._slots[found.digest].written = True
            await self._check_unchanged(found)
        except BaseException:
            del self._slots[found.digest]
            self._empty.append(lease.slot)
            raise
        finally:
            self._loading.discard(task)
            lease.release()

"""Puts the offload policy's questions to the shards, beside the step loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.backend.shards import Shards
from shardline_router.scheduling.offload import OffloadPolicy

_Work = TypeVar("_Work")

KEEP_SECONDS = 0.2
"""Blocks that fill within this time share one call."""


class OffloadCalls:
    """Runs for one step stream. The policy changes only when a call returns, so the next stream repeats a lost one."""

    def __init__(self, shards: Shards, policy: OffloadPolicy, wake_steps: Callable[[], None]) -> None:
        self._shards, self._policy, self._wake_steps = shards, policy, wake_steps
        self._changed = asyncio.Event()
        policy.on_work = self._changed.set

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for loop in (self._find(), self._fetch(), self._keep()):
                tasks.create_task(loop)

    async def _find(self) -> None:
        while True:
            lookups = await self._wait_for(self._policy.next_to_find)
            keys = list(dict.fromkeys(key for lookup in lookups for key in lookup.asked))
            found = await self._ask(pb.OFFLOAD_ACTION_FIND, keys)
            self._policy.found(lookups, {key for key, is_stored in zip(keys, found, strict=True) if is_stored})
            self._wake_steps()

    async def _fetch(self) -> None:
        while True:
            fetch = await self._wait_for(self._policy.next_to_fetch)
            self._policy.fetched(fetch, await self._ask(pb.OFFLOAD_ACTION_FETCH, fetch.keys, fetch.ticket))
            self._wake_steps()

    async def _keep(self) -> None:
        policy = self._policy
        while True:
            if policy.is_settled:
                await self._wait_for(policy.next_to_keep)
                await asyncio.sleep(KEEP_SECONDS)
            keys = await self._wait_for(policy.next_to_keep)
            policy.kept(keys, await self._ask(pb.OFFLOAD_ACTION_KEEP, keys))
            self._wake_steps()
            await self._wait_for(lambda: not policy.has_saves)

    async def _wait_for(self, work: Callable[[], _Work | None]) -> _Work:
        while True:
            ready = work()
            if ready:
                return ready
            self._changed.clear()
            await self._changed.wait()

    async def _ask(self, action: pb.OffloadAction, keys: list[bytes], ticket: int = 0) -> list[bool]:
        request = pb.OffloadRequest(action=action, fingerprint=self._policy.fingerprint, keys=keys, ticket=ticket)
        return await self._shards.offload(request)

"""What a service does when it loses its shards: it has new ones started, unless that keeps happening."""

import asyncio
import logging
from time import monotonic

from shardline_common.process.errors import LaunchError
from shardline_router.backend.launcher import ShardSource
from shardline_router.backend.shards import ShardFailure
from shardline_router.service.service import Service

logger = logging.getLogger(__name__)

STABLE_SECONDS = 600.0
"""Once shards have stayed up this long, earlier restarts no longer count against `--max-shard-restarts`."""
LEAST_RESTART_SECONDS = 300.0
RESTART_TO_LOAD_RATIO = 5
"""A restart counts as hung after this many times the first load. It may have to load a weight update and adapters."""


class Restarts:
    def __init__(self, service: Service, source: ShardSource) -> None:
        self._service = service
        self._source = source
        self._timeout = max(LEAST_RESTART_SECONDS, RESTART_TO_LOAD_RATIO * source.load_seconds)
        self._count = 0
        self._up_since = monotonic()

    async def recover(self, failure: ShardFailure) -> None:
        """For `Dispatcher.recover`: move the service to new shards, or raise ShardFailure."""
        if monotonic() - self._up_since >= STABLE_SECONDS:
            self._count = 0
        while True:
            self._count_restart(failure)
            try:
                await asyncio.wait_for(self._replace_shards(), self._timeout)
                break
            except TimeoutError:
                failure = ShardFailure(f"the new shards have not loaded in {self._timeout:.0f} s")
            except ShardFailure as error:
                failure = error
            except LaunchError as error:  # Another start would not help.
                raise ShardFailure(f"{failure}. {error}".removesuffix(".")) from None
        self._up_since = monotonic()
        logger.info("The shards are back", extra={"model": self._service.settings.model_names[0]})

    def _count_restart(self, failure: ShardFailure) -> None:
        settings = self._service.settings
        most = settings.max_shard_restarts
        if most == 0:
            raise failure
        if self._count == most:
            raise ShardFailure(f"{failure}, and all {most} restarts are used up (--max-shard-restarts)")
        self._count += 1
        self._service.metrics.restarts.inc()
        fields = {"model": settings.model_names[0], "cause": str(failure), "restart": self._count}
        logger.warning("Restarting the shards", extra=fields)

    async def _replace_shards(self) -> None:
        await self._source.stop()
        try:
            shards = await self._source.start()
        except LaunchError as error:
            raise ShardFailure(f"the new shards failed to load: {error}".removesuffix(".")) from None
        await self._service.use_shards(shards)

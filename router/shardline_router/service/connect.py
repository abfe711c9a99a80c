"""A service over real shards, from the first connection to the last."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from shardline_common.settings import RouterSettings
from shardline_router.backend.launcher import LaunchedShards, ShardSource
from shardline_router.service.restarts import Restarts
from shardline_router.service.service import Service
from shardline_router.text.tokenizer import Tokenizer


@asynccontextmanager
async def connected(settings: RouterSettings, source: ShardSource | None = None) -> AsyncIterator[Service]:
    """Shards that are lost are started again. Leaving the block tells them to exit, unless they have failed."""
    source = source or LaunchedShards(settings)
    tokenizer = await asyncio.to_thread(Tokenizer, settings)
    try:
        async with Service(settings, tokenizer, await source.start()) as service:
            service.dispatcher.recover = Restarts(service, source).recover
            yield service
        if not service.failure:
            await source.finish()
    finally:
        await source.close()

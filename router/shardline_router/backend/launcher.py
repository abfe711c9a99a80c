"""Where a model's shards come from: the router asks the launcher, which owns the processes."""

import asyncio
import json
from contextlib import closing, suppress
from typing import Protocol

from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_router.backend.shards import GrpcShards, Shards


class ShardSource(Protocol):
    """It has at most one group of shards at a time. `start` and `stop` raise LaunchError."""

    load_seconds: float
    """How long the last shards that loaded took for it."""

    async def start(self) -> Shards:
        """Return the shards once they have loaded the model. After a failure, `stop` must come first."""

    async def stop(self) -> None:
        """End the shards in whatever state they are, and return once their memory is free."""

    async def finish(self) -> None:
        """Tell working shards to exit, and disconnect."""

    async def close(self) -> None:
        """Disconnect."""


class LaunchedShards:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._shards: GrpcShards | None = None
        self.load_seconds = 0.0

    async def start(self) -> Shards:
        self.load_seconds = await self._ask("start")
        # Not earlier: closing would cancel the calls to the old shards, which by now have all failed.
        await self.close()
        self._shards = await GrpcShards.connect(self._settings.shard_address)
        return self._shards

    async def stop(self) -> None:
        await self._ask("stop")

    async def finish(self) -> None:
        if self._shards:
            await self._shards.finish()
        await self.close()

    async def close(self) -> None:
        shards, self._shards = self._shards, None
        if shards:
            await shards.close()

    async def _ask(self, action: str) -> float:
        """Return the answer's `load_seconds`. The launcher's end is `shardline_launcher.processes.control`."""
        settings = self._settings
        if not settings.launcher_socket:  # The router and the shards were started by hand.
            return 0.0
        line = b""
        with suppress(OSError):
            reader, writer = await asyncio.open_unix_connection(settings.launcher_socket)
            with closing(writer):
                writer.write(json.dumps({"action": action, "model": settings.model_names[0]}).encode() + b"\n")
                line = await reader.read()
        if not line:
            raise LaunchError("The launcher has stopped.")
        outcome = json.loads(line)
        if outcome["error"]:
            raise LaunchError(outcome["error"])
        return float(outcome["load_seconds"])

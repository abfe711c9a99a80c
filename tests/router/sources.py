"""A stand-in for the launcher, whose fake shards can be killed and started again."""

import asyncio
import random

from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_router.backend.shards import ShardGone
from shardline_router.text.tokenizer import Tokenizer
from tests.router.fakes import FakeEngine, FakeShards, fake_info, write_tokenizer


def fake_settings(directory, **settings):
    directory.mkdir(exist_ok=True)
    write_tokenizer(directory)
    paths = {"model_path": str(directory), "tokenizer_path": str(directory / "tokenizer.json")}
    return RouterSettings(**paths | {"model_id": "fake/model", "hostname": "127.0.0.1", "port": 0} | settings)


class MortalShards(FakeShards):
    """As over gRPC, calls beside the steps fail once the shards are dead."""

    async def load_adapter(self, slot, name, parts):
        if name == "deadly":
            self.kill()
        if self._killed.is_set():
            raise ShardGone(0)
        await super().load_adapter(slot, name, parts)


class FakeSource:
    """Its model's tokens depend on the adapter, the seed and all earlier tokens. Clear `may_start` to hold a start."""

    def __init__(self, settings, **info):
        self.info = {"vocab_size": Tokenizer(settings).size, **info}
        self.shards = None
        self.running = False
        self.starts = 0
        self.load_errors = []
        self.kills = lambda token_ids: False
        """Whether the shards die when they are to continue these tokens."""
        self.death = ShardGone(0)
        self.load_seconds = 0.0
        self.may_start = asyncio.Event()
        self.may_start.set()

    async def start(self):
        assert not self.running
        self.running = True
        self.starts += 1
        await self.may_start.wait()
        if self.load_errors:
            raise LaunchError(self.load_errors.pop(0))
        self.shards = MortalShards(FakeEngine(fake_info(**self.info), self._next_token))
        self.shards.engine.random = random.Random(0)
        return self.shards

    async def stop(self):
        self.running = False
        if self.shards:
            self.shards.kill()

    async def finish(self):
        pass

    async def close(self):
        pass

    def _next_token(self, admit, token_ids):
        if self.kills(token_ids):
            raise self.death
        adapter = self.shards.loaded_adapters[admit.adapter_slot] if admit.adapter_slot else ""
        return 10 + hash((*adapter.encode(), admit.sampling.seed, *token_ids)) % 200

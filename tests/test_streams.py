"""Answers cross from one step stream to the next with the same bits: the real router over real engines and gRPC."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from shardline_common.settings import RouterSettings
from shardline_router.backend.shards import GrpcShards
from shardline_router.core.request import Request, Sampling
from shardline_router.service.service import Service
from shardline_router.text.tokenizer import Tokenizer
from shardline_shard.server.service import GenerateService, make_server
from tests.checkpoints import PAD, tiny_checkpoint
from tests.comparison import random_prompts
from tests.harness import Shards

NEW_TOKENS = 80


class Ranks:
    """Engines behind gRPC servers, and the router's connection to them."""

    async def start(self, exits, path, **settings):
        local = exits.enter_context(Shards(path, **settings))
        self.services = [
            GenerateService(engine, local.info, adapters and adapters.load)
            for engine, adapters in zip(local.engines, local.adapters, strict=True)
        ]
        self.servers = []
        for service in self.services:
            server, port = make_server(service, "127.0.0.1:0")
            local.info.addresses.append(f"127.0.0.1:{port}")
            server.start()
            exits.callback(server.stop, None)
            self.servers.append(server)
        self.info, self.engines = local.info, local.engines
        self.shards = await GrpcShards.connect(local.info.addresses[0])
        exits.push_async_callback(self.shards.close)
        return self


async def answers(service, requests):
    results = await service.generate(requests)
    return [[(token.id, token.logprob) for token in result.answers[0].tokens] for result in results]


async def generated(service, count):
    running = service.load.scheduler.running
    async with asyncio.timeout(60):
        while not any(len(each.token_ids) >= each.prompt_length + count for each in running.values()):
            await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("family", "ranks", "overlapped"),
    [pytest.param("gemma3_text", 2, False, marks=pytest.mark.long), ("qwen3_5_text", 1, True), ("t5", 1, False)],
)
async def test_a_pause_and_a_death_change_no_bit(tmp_path, monkeypatch, family, ranks, overlapped):
    path = tiny_checkpoint(family, tmp_path, pad_token_id=PAD)
    monkeypatch.setattr("shardline_shard.server.service.has_queue", lambda device: overlapped)
    paths = {"model_path": str(path), "tokenizer_path": str(path / "tokenizer.json")}
    settings = RouterSettings(**paths, steps_in_flight=2, max_total_tokens=200)
    samplings = [Sampling(), Sampling(temperature=1.0, seed=7, repetition_penalty=1.2, presence_penalty=0.3)]
    requests = [
        Request(prompt=prompt, sampling=sampling, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
        for prompt, sampling in zip(random_prompts(40, 23), samplings, strict=True)
    ]
    async with AsyncExitStack() as exits:
        first = await Ranks().start(exits, path, ranks=ranks, speculate=2)
        second = await Ranks().start(exits, path, ranks=ranks, speculate=2, blocks=128)
        service = await exits.enter_async_context(Service(settings, Tokenizer(settings), first.shards))
        service.dispatcher.recover = lambda failure: service.use_shards(second.shards)
        expected = await answers(service, requests)

        disturbed = asyncio.create_task(answers(service, requests))
        await generated(service, 10)
        await service.dispatcher.pause()
        assert len(service.load.scheduler.waiting) == 2
        assert not any(engine._sequences for engine in first.engines)
        service.dispatcher.resume()
        await generated(service, 35)
        assert not any(each.ended.done() for each in first.services)
        for server in first.servers:
            server.stop(None)

        assert await disturbed == expected
        assert service.shards is second.shards
        await service.drain()
        await second.shards.finish()
        assert [each.ended.exception(10) for each in second.services] == [None] * ranks

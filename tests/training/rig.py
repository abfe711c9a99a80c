"""The real router with its training API, over real ranks that are threads of this process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
import torch
from torch import distributed

from shardline_common.identity import CheckpointIdentity
from shardline_common.settings import RouterSettings, ShardSettings
from shardline_router.backend.shards import GrpcShards
from shardline_router.dialects.app import build_app
from shardline_router.http.server import serving
from shardline_router.service.service import Service
from shardline_router.text.tokenizer import Tokenizer
from shardline_shard.parallel import Group
from shardline_shard.server.control import ControlledService
from shardline_shard.server.resident import ResidentModel
from shardline_shard.server.service import make_server
from tests.harness import cpu_ops, join_threads
from tests.router.fakes import until
from tests.router.wire import Wire

PROMPT = list(range(5, 75))
"""Long enough for the prefix cache to keep some of it."""
FLAGS = {
    "enable_training_api": True,
    "max_batch_total_tokens": 2048,
    "max_total_tokens": 256,
    "max_batch_size": 8,
    "speculate": 0,
    "dtype": "float32",
}


def load_on_cpu(flags, count, nodes):
    store, per_node = distributed.HashStore(), count // nodes

    def load(rank):
        group = Group()
        if count > 1:
            group = join_threads(store, rank, count, stages=flags.get("pipeline_parallel_size", 1))
        place = {"rank": rank, "world_size": count, "local_rank": rank % per_node, "local_world_size": per_node}
        settings = ShardSettings(**flags, **place)
        ops = cpu_ops(getattr(torch, settings.dtype))
        resident = ResidentModel(settings, CheckpointIdentity(settings.model_path), ops, group)
        resident.load_weights()
        resident.start_engine()
        return resident

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(load, range(count)))


class Ranks:
    """The shards of one launch. `directories` has each node's own, and the ranks are split evenly among the nodes."""

    def __init__(self, residents, directories):
        per_node = len(residents) // len(directories)
        self.residents = residents
        self.services = [ControlledService(each, directories[rank // per_node]) for rank, each in enumerate(residents)]
        self.servers, ports = zip(*(make_server(service, "127.0.0.1:0") for service in self.services), strict=True)
        for service, server in zip(self.services, self.servers, strict=True):
            service.info.addresses.extend(f"127.0.0.1:{port}" for port in ports)
            server.start()

    def kill(self):
        for server in self.servers:
            server.stop(None)


@dataclass(frozen=True)
class Rig(Wire):
    launches: list[Ranks]
    directories: list

    @property
    def resident(self):
        return self.launches[-1].residents[0]

    @property
    def staged(self):
        """The updates that the nodes keep on disk."""
        return [path for directory in self.directories for path in directory.iterdir()]

    async def ok(self, path, body=None):
        reply = await self.post(path, body)
        assert reply.status == 200, reply.data
        return reply.json

    async def complete(self, prompt=PROMPT, max_tokens=6, **fields):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 1}
        return await self.ok("/v1/completions", body | {"return_token_ids": True} | fields)

    async def bits(self, **fields):
        (choice,) = (await self.complete(**fields))["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    async def fingerprint(self):
        return (await self.get("/info")).json["fingerprint"]

    @asynccontextmanager
    async def in_flight(self, request):
        """Start a request, and give its task once it has tokens. Within the block, it advances only for a pause."""
        shards, dispatcher, control = self.service.shards, self.service.dispatcher, self.service.control
        receive, is_held = shards.receive, True

        def has_tokens():
            return any(writer.generated_tokens for writer in dispatcher.writers)

        async def receive_when_needed():
            if has_tokens():
                await until(lambda: not is_held or dispatcher.paused or not control.queue_is_open.is_set())
            return await receive()

        shards.receive = receive_when_needed
        task = asyncio.create_task(request)
        await until(has_tokens)
        yield task
        is_held = False


@asynccontextmanager
async def serve(path, scratch, ranks=1, nodes=1, load=load_on_cpu, **flags):
    """Shards that are lost are launched again, on the first weights, as the launcher does it."""
    flags = FLAGS | {"model_path": str(path), "tokenizer_path": str(path / "tokenizer.json")} | flags
    settings = RouterSettings(model_id="tiny", hostname="127.0.0.1", port=0, **flags)
    directories = [scratch / f"node-{node}" for node in range(nodes)]
    for directory in directories:
        directory.mkdir(exist_ok=True)
    launches = []
    async with AsyncExitStack() as exits:

        async def launch():
            if launches:
                launches[-1].kill()
            launches.append(Ranks(load(flags, ranks, nodes), directories))
            exits.callback(launches[-1].kill)
            shards = await GrpcShards.connect(launches[-1].services[0].info.addresses[0])
            exits.push_async_callback(shards.close)
            return shards

        async def recover(failure):
            await service.use_shards(await launch())

        async with (
            Service(settings, Tokenizer(settings), await launch()) as service,
            serving(build_app(service), settings) as port,
            aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
        ):
            service.dispatcher.recover = recover
            yield Rig(service, session, port, launches, directories)


async def fresh_bits(path, scratch, **options):
    async with serve(path, scratch, **options) as fresh:
        return await fresh.bits()

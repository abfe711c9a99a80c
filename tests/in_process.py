"""The real router over the real shard, without the launcher and its processes."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp

from shardline_common.settings import RouterSettings
from shardline_router.backend.shards import GrpcShards
from shardline_router.dialects.app import build_app
from shardline_router.http.server import serving
from shardline_router.service.service import Service
from shardline_router.text.tokenizer import Tokenizer
from shardline_shard.execution.runner import Runner
from shardline_shard.server.service import GenerateService, make_server
from tests.harness import Shards
from tests.router.wire import Wire


@asynccontextmanager
async def serve_checkpoint(path, shard=None, **settings):
    """`settings` are the router's, and `shard` has keywords for `Shards`."""
    paths = {"model_path": str(path), "tokenizer_path": str(path / "tokenizer.json")}
    settings = RouterSettings(model_id="tiny", hostname="127.0.0.1", port=0, **paths, **settings)
    with Shards(path, **shard or {}) as local:
        load_adapter = local.adapters[0] and local.adapters[0].load
        server, port = make_server(GenerateService(local.engines[0], local.info, load_adapter), "127.0.0.1:0")
        server.start()
        shards = await GrpcShards.connect(f"127.0.0.1:{port}")
        try:
            async with (
                Service(settings, Tokenizer(settings), shards) as service,
                serving(build_app(service), settings) as port,
                aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
            ):
                yield Wire(service, session, port)
        finally:
            await shards.close()
            server.stop(grace=None)


def count_work(monkeypatch):
    """From now on, count the `rows` that models in this process compute, and the `encodings` that they begin."""
    work = SimpleNamespace(rows=0, encodings=0)
    forward, encode = Runner.forward, Runner.encode

    def counted_forward(runner, chunks, *arguments, **options):
        work.rows += sum(len(chunk.token_ids) for chunk in chunks)
        return forward(runner, chunks, *arguments, **options)

    def counted_encode(runner, source):
        work.encodings += 1
        return encode(runner, source)

    monkeypatch.setattr(Runner, "forward", counted_forward)
    monkeypatch.setattr(Runner, "encode", counted_encode)
    return work

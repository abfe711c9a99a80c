"""The real router over the real shard, without the launcher and its processes."""

from contextlib import asynccontextmanager

import aiohttp

from shardline_common.settings import RouterSettings
from shardline_router.backend.shards import GrpcShards
from shardline_router.dialects.app import build_app
from shardline_router.http.server import serving
from shardline_router.service.service import Service
from shardline_router.text.tokenizer import Tokenizer
from shardline_shard.server.service import GenerateService, make_server
from tests.harness import Shards
from tests.router.wire import Wire


@asynccontextmanager
async def serve_checkpoint(path, **settings):
    """`settings` are the router's."""
    paths = {"model_path": str(path), "tokenizer_path": str(path / "tokenizer.json")}
    settings = RouterSettings(model_id="tiny", hostname="127.0.0.1", port=0, **paths, **settings)
    with Shards(path) as local:
        server, port = make_server(GenerateService(local.engines[0], local.info), "127.0.0.1:0")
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

"""The real HTTP server over the fake shard, and a client for it."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from multidict import CIMultiDictProxy

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.dialects.app import build_app
from shardline_router.http.server import serving
from shardline_router.service.service import Service
from tests.router.fakes import FakeShards, fake_service, shards_of

SENTENCE = " the lighthouse keeper sleeps"


@dataclass(frozen=True)
class Reply:
    status: int
    headers: CIMultiDictProxy[str]
    data: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.data)

    @property
    def events(self) -> list[Any]:
        assert self.headers["Content-Type"] == "text/event-stream", self.data
        return [json.loads(line.removeprefix(b"data:")) for line in self.data.splitlines() if line.startswith(b"data:")]


@dataclass(frozen=True)
class Wire:
    service: Service
    session: aiohttp.ClientSession
    port: int

    @property
    def shards(self) -> FakeShards:
        return shards_of(self.service)

    @property
    def admitted(self) -> pb.Admit:
        """What the shard was last asked to generate."""
        return self.shards.admits[-1]

    async def request(self, method: str, path: str, **options: Any) -> Reply:
        async with self.session.request(method, path, allow_redirects=False, **options) as response:
            return Reply(response.status, response.headers, await response.read())

    async def get(self, path: str, **options: Any) -> Reply:
        return await self.request("GET", path, **options)

    async def post(self, path: str, body: Any = None, **options: Any) -> Reply:
        return await self.request("POST", path, json=body, **options)

    async def generate(self, path: str = "/generate", inputs: str = "Hello", **parameters: Any) -> Reply:
        return await self.post(path, {"inputs": inputs, "parameters": parameters})


@asynccontextmanager
async def serve(directory: Path, reply: Any = SENTENCE, **options: Any) -> AsyncIterator[Wire]:
    """The options are those of `fake_service`."""
    async with (
        fake_service(directory, reply, port=0, **options) as service,
        serving(build_app(service), service.settings) as port,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
    ):
        yield Wire(service, session, port)

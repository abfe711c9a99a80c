"""The router's connections to the ranks. It writes every step to all of them, and only rank 0 answers."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, Self

import grpc

from shardline_common.identity import group_fingerprint
from shardline_common.process.errors import LaunchError
from shardline_proto.v1 import generate_pb2 as pb
from shardline_proto.v1 import generate_pb2_grpc as rpc
from shardline_router.core.errors import GenerationFailed, InvalidRequest

SECRET_VARIABLE = "SHARDLINE_GROUP_SECRET"
SECRET_METADATA = "x-shardline-secret"
# The router connects once the ranks have all loaded, so they are listening or about to.
CONNECT_SECONDS = 60
CLOSE_SECONDS = 5
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # New shards have the addresses of the old ones, and must not inherit their failed connections.
    ("grpc.use_local_subchannel_pool", 1),
    # A rank may not be listening yet, so the router retries often.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    # Pings find a node that vanished while the server was idle.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class ShardFailure(Exception):
    """A rank has died, hung or broken the protocol. These shards cannot go on."""


class ShardGone(ShardFailure):
    """A rank has ended without reporting an error. It may have crashed, or been killed from outside."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"shard {rank} is gone")


class Shards(Protocol):
    info: pb.InfoResponse

    def begin_stream(self) -> None:
        """Open a step stream to every rank. `send`, `receive` and `watch` need one."""

    async def end_stream(self) -> None:
        """End it, with no step in flight. The ranks forget their sequences, keep their caches, and wait for another."""

    async def send(self, request: pb.StepRequest) -> None: ...

    async def receive(self) -> pb.StepResponse: ...

    async def watch(self) -> None:
        """Raise ShardFailure as soon as any rank is gone, also between steps."""

    async def load_adapter(self, slot: int, name: str, parts: Sequence[tuple[Path, float]]) -> None:
        """Fill a slot on every rank. Raises InvalidRequest for an adapter that cannot be served."""

    async def expand(self, media: list[pb.Media]) -> pb.ExpandResponse:
        """Tokenize a prompt with images by transformers' processor. Raises InvalidRequest for one that is refused."""

    async def offload(self, request: pb.OffloadRequest) -> list[bool]:
        """For each key, whether every rank has found it."""

    async def control(self, request: pb.ControlRequest) -> pb.InfoResponse:
        """Have every rank carry out an action, and describe them as they are then. Raises InvalidRequest if refused."""


class GrpcShards:
    def __init__(self, channels: list[grpc.aio.Channel], info: pb.InfoResponse) -> None:
        self.info = info
        self._channels = channels
        self._streams: list[grpc.aio.StreamStreamCall[bytes, pb.StepResponse]] = []

    @classmethod
    async def connect(cls, address: str) -> Self:
        """Connect to rank 0, and then to the ranks that it names."""
        channels = [grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)]
        try:
            ranks = [await _describe(channels[0], address)]
            for peer in ranks[0].addresses[1:]:
                channels.append(grpc.aio.insecure_channel(peer, CHANNEL_OPTIONS))
                ranks.append(await _describe(channels[-1], peer))
        except BaseException:
            await asyncio.gather(*(channel.close() for channel in channels))
            raise
        return cls(channels, _merge_ranks(ranks))

    def begin_stream(self) -> None:
        for channel in self._channels:
            # With no serializer, so that a step is serialized once for all ranks.
            step: grpc.aio.StreamStreamMultiCallable[bytes, pb.StepResponse] = channel.stream_stream(
                "/shardline.v1.Generate/Step", None, pb.StepResponse.FromString
            )
            self._streams.append(step(metadata=_metadata()))

    async def end_stream(self) -> None:
        await self._end(pb.STREAM_END_PAUSE)

    async def send(self, request: pb.StepRequest) -> None:
        data = request.SerializeToString()
        for rank, stream in enumerate(self._streams):
            try:
                await stream.write(data)
            except (grpc.RpcError, asyncio.InvalidStateError):
                raise await self._failure(rank) from None

    async def receive(self) -> pb.StepResponse:
        with suppress(grpc.RpcError):
            reply = await self._streams[0].read()
            if isinstance(reply, pb.StepResponse):
                return reply
        raise await self._failure(0)

    async def watch(self) -> None:
        ended: asyncio.Queue[int] = asyncio.Queue()

        def reporter(rank: int) -> Callable[[Any], None]:
            return lambda _: ended.put_nowait(rank)

        for rank, stream in enumerate(self._streams):
            stream.add_done_callback(reporter(rank))
            if stream.done():
                ended.put_nowait(rank)
        raise await self._failure(await ended.get())

    async def load_adapter(self, slot: int, name: str, parts: Sequence[tuple[Path, float]]) -> None:
        request = pb.LoadAdapterRequest(slot=slot, name=name)
        for path, weight in parts:
            request.parts.add(path=str(path), weight=weight)
        calls = (rpc.GenerateStub(channel).LoadAdapter(request, metadata=_metadata()) for channel in self._channels)
        # Wait for all, even after a failure: the slot is not free while a rank is still writing to it.
        for rank, outcome in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
            if isinstance(outcome, grpc.aio.AioRpcError):
                _check_alive(outcome, rank)
                if outcome.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise InvalidRequest(str(outcome.details()), "adapter_id")
                raise GenerationFailed(f"adapter {name!r} could not be loaded: {outcome.details()}")
            if isinstance(outcome, BaseException):
                raise outcome

    async def expand(self, media: list[pb.Media]) -> pb.ExpandResponse:
        try:
            reply: pb.ExpandResponse = await rpc.GenerateStub(self._channels[0]).Expand(
                pb.ExpandRequest(media=media), metadata=_metadata()
            )
        except grpc.aio.AioRpcError as error:
            _check_alive(error, 0)
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise InvalidRequest(str(error.details()), "prompt") from None
            raise GenerationFailed("the shard could not process the images") from error
        return reply

    async def offload(self, request: pb.OffloadRequest) -> list[bool]:
        calls = (rpc.GenerateStub(channel).Offload(request, metadata=_metadata()) for channel in self._channels)
        try:
            replies = await asyncio.gather(*calls)
        except grpc.aio.AioRpcError:
            return [False] * len(request.keys)  # If a rank is gone, `watch` reports it.
        return [all(found) for found in zip(*(reply.found for reply in replies), strict=True)]

    async def control(self, request: pb.ControlRequest) -> pb.InfoResponse:
        calls = (rpc.GenerateStub(channel).Control(request, metadata=_metadata()) for channel in self._channels)
        ranks, refusals = [], []
        for rank, outcome in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
            if not isinstance(outcome, BaseException):
                ranks.append(outcome)
            elif isinstance(outcome, grpc.aio.AioRpcError) and outcome.code() == grpc.StatusCode.INVALID_ARGUMENT:
                refusals.append(str(outcome.details()))
            else:
                raise ShardGone(rank)
        if refusals:
            raise InvalidRequest(refusals[0])
        return _merge_ranks(ranks)

    async def finish(self) -> None:
        """Tell the shards to exit with status 0."""
        if not self._streams:
            self.begin_stream()
        with suppress(TimeoutError, ShardFailure):
            async with asyncio.timeout(CLOSE_SECONDS):
                await self._end(pb.STREAM_END_EXIT)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))

    async def _end(self, end: pb.StreamEnd) -> None:
        await self.send(pb.StepRequest(end=end))
        for rank, stream in enumerate(self._streams):
            if await stream.code() != grpc.StatusCode.OK:
                raise await self._failure(rank)
        self._streams = []

    async def _failure(self, rank: int) -> ShardFailure:
        stream = self._streams[rank]
        code, details = await stream.code(), await stream.details()
        # gRPC reports a write to a stream that has just ended under the same code, and says nothing of the cause.
        if code == grpc.StatusCode.INTERNAL and details != "Internal error from Core":
            return ShardFailure(f"shard {rank} failed: {details}")
        # The details of a transport error name sockets and addresses, which are not for clients.
        return ShardGone(rank)


def _check_alive(error: grpc.aio.AioRpcError, rank: int) -> None:
    """Raise ShardFailure if a call failed because its rank has died, or is shutting down after a failed step."""
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        raise ShardGone(rank) from None


def _merge_ranks(ranks: Sequence[pb.InfoResponse]) -> pb.InfoResponse:
    """Make rank 0's description that of the group, whose cache is as large as its smallest."""
    info = ranks[0]
    for peer in ranks[1:]:
        for pool, blocks in enumerate(peer.pool_blocks):
            info.pool_blocks[pool] = min(info.pool_blocks[pool], blocks)
        for group, size in enumerate(peer.offload.block_bytes):  # Pipeline stages differ in their layers.
            info.offload.block_bytes[group] = max(info.offload.block_bytes[group], size)
    info.fingerprint = group_fingerprint([rank.fingerprint for rank in ranks])
    return info


def _metadata() -> tuple[tuple[str, str], ...]:
    secret = os.environ.get(SECRET_VARIABLE)
    return ((SECRET_METADATA, secret),) if secret else ()


async def _describe(channel: grpc.aio.Channel, address: str) -> pb.InfoResponse:
    request = pb.InfoRequest(protocol_version=pb.PROTOCOL_VERSION)
    try:
        info: pb.InfoResponse = await rpc.GenerateStub(channel).Info(
            request, metadata=_metadata(), timeout=CONNECT_SECONDS, wait_for_ready=True
        )
    except grpc.aio.AioRpcError as error:
        raise LaunchError(f"The router cannot use the shard at {address}: {error.details()}") from None
    if info.protocol_version != pb.PROTOCOL_VERSION:
        raise LaunchError(
            f"The router speaks protocol version {pb.PROTOCOL_VERSION} and the shard at {address} version "
            f"{info.protocol_version}. Run the same release of shardline on every node."
        )
    return info

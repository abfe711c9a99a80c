"""The gRPC service in front of an engine."""

import hmac
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from shardline_proto.v1 import generate_pb2 as pb
from shardline_proto.v1 import generate_pb2_grpc as rpc
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.overlap import run_overlapped
from shardline_shard.engine.pipelining import run_pipelined
from shardline_shard.execution.sequence import source_media
from shardline_shard.models.registry import LACKS
from shardline_shard.ops.device import has_queue
from shardline_shard.ops.select import device_name
from shardline_shard.ops.traits import traits_of, use_device

SECRET_METADATA = "x-shardline-secret"
LONGEST_DETAILS = 500  # They travel in a header, and may quote a prompt.
SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # images
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),
    # Pings in both directions are how a rank learns that another node has vanished.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]

AdapterLoader = Callable[[int, str, Sequence[tuple[str, float]]], None]


class RouterLost(Exception):
    """A stream ended without `StepRequest.end`."""


class StepStream:
    """The steps of one stream, up to the request that ends it."""

    def __init__(self, requests: Iterator[pb.StepRequest]) -> None:
        self._requests = requests
        self.end = pb.STREAM_END_NONE

    def __iter__(self) -> Iterator[pb.StepRequest]:
        for request in self._requests:
            if request.end:
                self.end = request.end
                return
            yield request


def describe(engine: Engine, adapter_slots: int = 0) -> pb.InfoResponse:
    spec, ops, capacity = engine.runner.model.spec, engine.runner.ops, engine.runner.capacity
    cache = engine.runner.cache
    pooler = None
    if spec.pooling is not None:
        pooler = pb.Pooler(width=spec.pooling.width, whole_inputs=spec.pooling.whole_inputs, only=spec.pooling.only)
    routes, route_shape = engine.runner.model.routes, None
    if routes is not None:
        route_shape = pb.RouteShape(layers=routes.layers, active=routes.active, dtype=routes.dtype.name)
    return pb.InfoResponse(
        protocol_version=pb.PROTOCOL_VERSION,
        stages=engine.group.pipeline.stages,
        model_type=spec.model_type,
        vocab_size=spec.vocab_size,
        max_positions=spec.max_positions or capacity.length,
        decoder_start_token_id=spec.decoder_start_token_id,
        source_length=spec.source_length,
        modalities=spec.modalities,
        block_size=ops.block_size,
        pool_blocks=cache.sizes,
        cache_groups=cache.groups,
        pool_block_bytes=cache.block_bytes if traits_of(ops).gives_back_memory else (),
        offload=None if engine.offloader is None else engine.offloader.describe(),
        max_step_rows=capacity.rows,
        max_step_grants=capacity.sequences,
        max_drafts=capacity.drafts,
        max_predicted_drafts=capacity.predicted_drafts,
        adapter_slots=adapter_slots,
        device=ops.device.type,
        device_name=device_name(ops.device),
        dtype=str(ops.dtype).removeprefix("torch."),
        backend=ops.name,
        instruction_set=ops.instruction_set,
        quantization=spec.quantization,
        implementation=spec.implementation,
        implementation_lacks=LACKS[spec.implementation],
        pooler=pooler,
        route_shape=route_shape,
        speculator="" if engine.drafter is None else engine.drafter.speculator.name,
    )


class GenerateService(rpc.GenerateServicer):
    def __init__(
        self,
        engine: Engine,
        info: pb.InfoResponse,
        load_adapter: AdapterLoader | None = None,
        secret: str | None = None,
    ) -> None:
        self.info, self._secret = info, secret
        self._device = engine.runner.ops.device
        self.use(engine, load_adapter)
        self._has_router = threading.Lock()
        self.ended: Future[None] = Future()
        """Done when the rank should exit: with a result if the router said so, else with the cause."""

    def use(self, engine: Engine | None, load_adapter: AdapterLoader | None) -> None:
        """A rank that is asleep has neither."""
        self._awake_engine, self._load_adapter = engine, load_adapter

    @property
    def _engine(self) -> Engine:
        if self._awake_engine is None:
            raise ValueError("the server is asleep")
        return self._awake_engine

    def _enter(self, context: grpc.ServicerContext) -> None:
        """Check the caller, and point this worker thread at the rank's GPU."""
        if self._secret is not None:
            given = dict(context.invocation_metadata()).get(SECRET_METADATA, "")
            if not hmac.compare_digest(str(given).encode(), self._secret.encode()):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "SHARDLINE_GROUP_SECRET is missing or differs")
        use_device(self._device)

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        self._enter(context)
        if request.protocol_version != pb.PROTOCOL_VERSION:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the router speaks protocol version {request.protocol_version} and this shard version "
                f"{pb.PROTOCOL_VERSION}; run the same release of shardline on every node",
            )
        return self.info

    def Step(self, requests: Iterator[pb.StepRequest], context: grpc.ServicerContext) -> Iterator[pb.StepResponse]:
        self._enter(context)
        if not self._has_router.acquire(blocking=False):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard already has a router")
        stream = StepStream(requests)
        failure: Exception | None = None
        try:
            if self._awake_engine is None:
                next(iter(stream), None)  # The router opens a stream to a sleeping rank only to end it.
                return
            answers = self._engine.group.is_leader
            for response in self._run(iter(stream)):
                if answers:
                    yield response
            if stream.end == pb.STREAM_END_PAUSE:
                self._engine.release_all()
            elif stream.end == pb.STREAM_END_EXIT and self._engine.offloader is not None:
                self._engine.offloader.store.flush()
        except grpc.RpcError:
            pass  # The stream broke.
        except Exception as error:
            failure = error
            context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}")
        finally:
            if failure is not None:
                self.ended.set_exception(failure)
            elif stream.end == pb.STREAM_END_PAUSE:
                self._has_router.release()
            elif stream.end == pb.STREAM_END_EXIT:
                self.ended.set_result(None)
            else:
                self.ended.set_exception(RouterLost())

    def _run(self, requests: Iterator[pb.StepRequest]) -> Iterator[pb.StepResponse]:
        if self._engine.group.pipeline.stages > 1:
            return run_pipelined(self._engine, requests)
        if has_queue(self.info.device):
            return run_overlapped(self._engine, requests)
        # On a CPU there is nothing to overlap: this thread does the arithmetic.
        return map(self._engine.step, requests)

    def LoadAdapter(self, request: pb.LoadAdapterRequest, context: grpc.ServicerContext) -> pb.LoadAdapterResponse:
        self._enter(context)
        try:
            if self._load_adapter is None:
                raise ValueError("this server was started without room for adapters")
            parts = [(part.path, part.weight) for part in request.parts]
            self._load_adapter(request.slot, request.name, parts)
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return pb.LoadAdapterResponse()

    def Expand(self, request: pb.ExpandRequest, context: grpc.ServicerContext) -> pb.ExpandResponse:
        self._enter(context)
        try:
            prompt = self._engine.runner.model.expand([source_media(file) for file in request.media])
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:LONGEST_DETAILS])
        return pb.ExpandResponse(
            token_ids=prompt.token_ids, start=prompt.span.start, length=len(prompt.span), extent=prompt.extent
        )

    def Offload(self, request: pb.OffloadRequest, context: grpc.ServicerContext) -> pb.OffloadResponse:
        self._enter(context)
        if self._engine.offloader is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard offloads no blocks")
        return self._engine.offloader.answer(request)


def make_server(service: GenerateService, address: str) -> tuple[grpc.Server, int]:
    """Return a server that is bound to `address` and not started, and its port."""
    server = grpc.server(ThreadPoolExecutor(8, thread_name_prefix="rpc"), options=SERVER_OPTIONS)
    rpc.add_GenerateServicer_to_server(service, server)
    return server, server.add_insecure_port(address)

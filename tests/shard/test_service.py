"""The gRPC service: the handshake, the secret, the order of replies, and how a stream's end is told apart."""

import threading

import grpc
import pytest

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.service import RouterLost, run_overlapped
from tests.checkpoints import tiny_checkpoint
from tests.harness import ServedShards, Shards, request

INFO = pb.InfoRequest(protocol_version=pb.PROTOCOL_VERSION)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


def test_another_protocol_version_is_refused_by_number(checkpoint):
    with ServedShards(checkpoint) as shards:
        assert shards.stubs[0].Info(INFO).backend == "cpu"
        with pytest.raises(grpc.RpcError, match="version 99 and this shard version 1") as refusal:
            shards.stubs[0].Info(pb.InfoRequest(protocol_version=99))
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize("metadata", [(), [("x-shardline-secret", "sesamE")]])
def test_every_call_needs_the_secret(checkpoint, metadata):
    with ServedShards(checkpoint, secret="sesame") as shards:
        (stub,) = shards.stubs
        for call in (
            lambda: stub.Info(INFO, metadata=metadata),
            lambda: stub.LoadAdapter(pb.LoadAdapterRequest(slot=1), metadata=metadata),
            lambda: next(stub.Step(iter([pb.StepRequest()]), metadata=metadata)),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                call()
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert len(shards.generate([request([5, 6], 3)])[0].ids) == 3


def test_a_closed_stream_is_a_clean_end_and_a_broken_one_is_not(checkpoint):
    with ServedShards(checkpoint, ranks=2) as closed:
        closed.generate([request([5, 6])])
    assert [service.ended.exception(10) for service in closed.services] == [None, None]

    with ServedShards(checkpoint, ranks=2) as broken:
        broken.generate([request([5, 6])])
        for stream in broken.streams:
            stream.cancel()
        assert all(isinstance(service.ended.exception(10), RouterLost) for service in broken.services)


def test_a_fault_in_a_step_ends_the_rank_and_tells_the_router(checkpoint):
    with ServedShards(checkpoint) as shards:
        with pytest.raises(grpc.RpcError, match="KeyError"):
            shards.step(pb.StepRequest(grants=[pb.Grant(request_id=404, max_rows=1)]))
        assert isinstance(shards.services[0].ended.exception(10), KeyError)


def test_overlapped_steps_launch_before_the_last_reply_and_skip_finished_sequences(checkpoint):
    grant = pb.Grant(request_id=0, max_rows=4)
    first = pb.StepRequest(step=0, admit=[request([5, 6, 7], 3)], grants=[pb.Grant(max_rows=4, new_blocks=[0, 1])])
    messages = [first] + [pb.StepRequest(step=number, grants=[grant]) for number in range(1, 5)]
    all_sent, events = threading.Event(), []

    def send():
        yield from messages
        all_sent.set()

    with Shards(checkpoint) as shards:
        (expected,) = shards.generate([request([5, 6, 7], 3)])
        (engine,), launch = shards.engines, shards.engines[0].launch
        engine.launch = lambda message: (all_sent.wait(10), events.append(f"launch {message.step}"), launch(message))[2]
        replies = [(events.append(f"reply {reply.step}"), reply)[1] for reply in run_overlapped(engine, send())]

    assert events[:4] == ["launch 0", "launch 1", "reply 0", "launch 2"]
    assert [reply.step for reply in replies] == list(range(5))
    assert [generation for reply in replies for generation in reply.generations] == expected.generations

"""The gRPC service: the handshake, the secret, the order of replies, and how a stream's end is told apart."""

import threading
import time

import grpc
import pytest

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine import overlap
from shardline_shard.engine.overlap import run_overlapped
from shardline_shard.server.service import RouterLost
from tests.checkpoints import tiny_checkpoint
from tests.harness import ServedShards, Shards, block_lists, request

INFO = pb.InfoRequest(protocol_version=pb.PROTOCOL_VERSION)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


def test_another_protocol_version_is_refused_by_number(checkpoint):
    with ServedShards(checkpoint) as shards:
        assert shards.stubs[0].Info(INFO).backend == "cpu"
        with pytest.raises(grpc.RpcError, match="version 1 and this shard version 2") as refusal:
            shards.stubs[0].Info(pb.InfoRequest(protocol_version=1))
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


def test_an_exit_that_the_router_asks_for_is_clean_and_a_broken_stream_is_not(checkpoint):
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


@pytest.mark.parametrize(("speculate", "order"), [(0, ["launch 1", "finish 0"]), (2, ["finish 0", "launch 1"])])
def test_overlapped_steps_launch_as_early_as_drafts_allow(checkpoint, speculate, order):
    grant = pb.Grant(request_id=0, max_rows=4)
    first = pb.StepRequest(
        step=0, admit=[request([5, 5, 5], 3)], grants=[pb.Grant(max_rows=4, new_blocks=block_lists([0, 1]))]
    )
    messages = [first] + [pb.StepRequest(step=number, grants=[grant]) for number in range(1, 5)]
    all_sent, events = threading.Event(), []

    def send():
        yield from messages
        all_sent.set()

    with Shards(checkpoint, speculate=speculate) as shards:
        (expected,) = shards.generate([request([5, 5, 5], 3)])
        (engine,) = shards.engines
        launch, finish = engine.launch, engine.finish
        engine.launch = lambda m, *rest: (all_sent.wait(10), events.append(f"launch {m.step}"), launch(m, *rest))[2]
        engine.finish = lambda step: (events.append(f"finish {step.reply.number}"), finish(step))
        replies = [(events.append(f"reply {reply.step}"), reply)[1] for reply in run_overlapped(engine, send())]

    assert events[:4] == ["launch 0", *order, "reply 0"]
    assert [reply.step for reply in replies] == list(range(5))
    generations = [generation for reply in replies for generation in reply.generations]
    assert [token for generation in generations for token in generation.tokens.ids] == expected.ids
    assert [bool(generation.finish) for generation in generations] == [False] * (len(generations) - 1) + [True]


def test_the_stall_of_drafts_leaves_out_drafting_and_the_forward_pass(checkpoint, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: clock[0] * 10**9)
    monkeypatch.setattr(time, "perf_counter", lambda: float(clock[0]))

    def takes(seconds, owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (clock.append(clock.pop() + seconds), function(*given))[1])

    with Shards(checkpoint, speculate=2) as shards:
        (engine,) = shards.engines
        takes(1, engine, "_apply")
        takes(10, engine.drafter.speculator, "draft")
        takes(100, engine.runner.model, "logits")
        admit = request([5] * 9, 9, logit_bias={5: 50.0})
        messages = [
            pb.StepRequest(admit=[admit], grants=[pb.Grant(max_rows=12, new_blocks=block_lists([0, 1]))]),
            pb.StepRequest(grants=[pb.Grant(max_rows=3)]),
        ]
        monkeypatch.setattr(overlap.Inbox, "take", lambda *_: messages.pop(0) if messages else None)
        replies = list(run_overlapped(engine, iter(())))

    assert replies[1].generations[0].drafts_accepted
    assert engine.drafter.stall == 2

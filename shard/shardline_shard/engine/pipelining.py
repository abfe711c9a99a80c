"""Keeps a step in every pipeline stage."""

from collections import deque
from collections.abc import Iterator

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.step import Step


def run_pipelined(engine: Engine, requests: Iterator[pb.StepRequest]) -> Iterator[pb.StepResponse]:
    """Launch steps as they come. Complete the oldest when the router awaits it, or when its place is needed.

    The order depends on the requests alone, so the ranks of a stage agree on it. Only the first stage has anything to
    wait for in `complete`.
    """
    launched: deque[Step] = deque()
    for request in requests:
        if request.awaited:
            while launched and launched[0].reply.number <= request.awaited:
                yield engine.complete(launched.popleft())
            continue
        if len(launched) == engine.group.pipeline.stages:
            yield engine.complete(launched.popleft())
        launched.append(engine.launch(request))

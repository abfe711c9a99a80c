"""Hands each sequence that asks for them the experts that its rows were routed to."""

import numpy as np
from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.generation import SequenceOutput
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import Download


class PendingRoutes:
    """A step's routes, on their way from the device."""

    def __init__(self, chunks: list[Chunk], routes: Tensor, dtype: np.dtype[np.unsignedinteger]) -> None:
        self._chunks, self._download, self._dtype = chunks, Download(routes), dtype

    def write(self, outputs: dict[Sequence, SequenceOutput]) -> None:
        (routes,) = self._download.tensors()
        lengths = [len(chunk.token_ids) for chunk in self._chunks]
        for chunk, own in zip(self._chunks, routes.split(lengths), strict=True):
            if chunk.reports_routes:
                start = max(chunk.start, chunk.sequence.routes_from)
                experts = own[start - chunk.start :].numpy().astype(self._dtype)
                output = outputs[chunk.sequence]
                if output.routes is None:
                    output.routes = pb.Routes(start=start)
                output.routes.experts += experts.tobytes()  # after those of the step that this one repeats

"""What vLLM's and SGLang's bodies say about a broadcast, in the shards' terms."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.errors import InvalidRequest
from shardline_router.http.body import Body

Backend = Literal["gloo", "nccl"]
Shape = list[Annotated[int, Field(ge=0, lt=2**40)]]
Version = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]
"""Trainers often send a step's number."""


class Rendezvous(Body):
    """Where the shards meet the trainer, which is rank 0 of the group."""

    master_address: str = Field(min_length=1, examples=["127.0.0.1"])
    master_port: int = Field(ge=1, le=65535, examples=[29600])
    rank_offset: int = Field(ge=1, lt=2**31, examples=[1])
    """The rank of the server's first shard."""
    world_size: int = Field(ge=2, lt=2**31, examples=[2])
    """All members of the group, the trainer included."""

    def to_group(self, name: str, backend: Backend) -> pb.TrainerGroup:
        return pb.TrainerGroup(
            name=name,
            backend=backend,
            master_address=self.master_address,
            master_port=self.master_port,
            rank_offset=self.rank_offset,
            world_size=self.world_size,
        )


def tensor_list(names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Shape], group: str) -> pb.TensorList:
    if not names or not len(names) == len(dtypes) == len(shapes):
        raise InvalidRequest(
            "give at least one name, and a type and a shape for each. "
            f"Given: {len(names)} names, {len(dtypes)} types and {len(shapes)} shapes",
            "names",
        )
    if len(set(names)) < len(names):
        raise InvalidRequest("`names` has a name twice", "names")
    tensors = pb.TensorList(group=group)
    for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
        tensors.tensors.add(name=name, dtype=dtype, shape=shape)
    return tensors

"""A torch.distributed group that a rank shares with a trainer, which is its rank 0 and broadcasts weights."""

import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.weights.staging import TensorSpec

distributed: Any = torch.distributed  # Its type stubs lack the stores, and the options of the back ends.

CONNECT_TIMEOUT = timedelta(seconds=60)
"""Trainers ask the server to join first, and then open their store."""


class TrainerGroup:
    """It is independent of the group in which the ranks serve, so it uses none of torch's global state."""

    def __init__(self, request: pb.TrainerGroup, own_rank: int, device: torch.device, timeout: timedelta) -> None:
        """Blocks until all members have joined. `timeout` also bounds the wait for each broadcast."""
        if request.backend == "nccl" and device.type != "cuda":
            raise LaunchError("The backend nccl needs GPUs, and this server runs on CPUs. Use gloo.")
        self._device = device if request.backend == "nccl" else torch.device("cpu")
        rank, size = request.rank_offset + own_rank, request.world_size
        store = _open_store(request, self._device, timeout)
        self._processes: Any
        if request.backend == "nccl":
            nccl_options = distributed.ProcessGroupNCCL.Options()
            nccl_options._timeout = timeout
            self._processes = distributed.ProcessGroupNCCL(store, rank, size, nccl_options)
        else:
            gloo_options = distributed.ProcessGroupGloo._Options()
            gloo_options._timeout = timeout
            # Left alone, gloo listens where the ranks talk to each other, which on one node is the loopback address.
            address = own_address(request.master_address, request.master_port)
            gloo_options._devices = [distributed.ProcessGroupGloo.create_device(hostname=address)]
            self._processes = distributed.ProcessGroupGloo(store, rank, size, gloo_options)

    def receive(self, specs: Sequence[TensorSpec], flattened: bool) -> Iterator[Tensor]:
        """Yield the tensors. Each is one broadcast or, if `flattened`, their bytes are all in one."""
        if not flattened:
            for spec in specs:
                yield self._receive(spec.shape, spec.dtype)
            return
        sizes = [spec.nbytes for spec in specs]
        bucket = self._receive([sum(sizes)], torch.uint8)
        for spec, data in zip(specs, bucket.split(sizes), strict=True):
            yield data.clone().view(spec.dtype)  # The copy is aligned.

    def close(self) -> None:
        self._processes.abort()

    def _receive(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._processes.broadcast([tensor]).wait()
        return tensor


def own_address(host: str | None, port: int | None) -> str:
    """Return the address from which this node reaches `host`."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # picks a route, and sends nothing
        return str(probe.getsockname()[0])


def _open_store(request: pb.TrainerGroup, device: torch.device, timeout: timedelta) -> Any:
    """Connect to the trainer's store, under the prefixes at which torch has the trainer's side of the group look.

    A named group is one from SGLang's `init_custom_process_group`. Without a name it is from `init_process_group`.
    """
    store = distributed.TCPStore(
        request.master_address, request.master_port, request.world_size, timeout=min(CONNECT_TIMEOUT, timeout)
    )
    store.set_timeout(timeout)
    outer, inner = (request.name, request.name) if request.name else ("default_pg", "0")
    for prefix in (outer, f"{inner}/", f"{device.type}/"):
        store = distributed.PrefixStore(prefix, store)
    return store

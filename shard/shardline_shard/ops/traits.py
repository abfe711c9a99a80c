"""The properties of a back end. The layers above branch on these, and never on the device type."""

from dataclasses import dataclass, replace

import torch

from shardline_shard.ops.interface import Ops


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    step_rows: int
    """The default for the most rows in a step."""
    free_rows: int
    """About how many rows take no longer than one, because the step is bound by memory bandwidth."""
    is_accelerator: bool
    """Whether it has memory and a queue of its own, so that the host can prepare a step while another runs."""
    records_collectives: bool
    """Whether `Ops.capture` can capture a native model's collectives too."""
    unpadded_graph_rows: int = 0
    """Each row count up to this has a graph of its own, where capturing is cheap and a padding row is not."""
    kv_cache_dtypes: tuple[str, ...] = ("fp8_e4m3fn", "fp8_e5m2")
    """The values of --kv-cache-dtype that it takes, besides auto."""
    gives_back_memory: bool = False
    """Whether `Ops.discard` has any effect."""
    repacks_weights: bool = False
    """Whether `Ops.pack` keeps nothing of what it is given, which may then be a view of a checkpoint's file."""
    supports_self_draft: bool = False
    """Whether a 5-bit copy of a model is known to be fast enough to draft for it."""
    outruns_torch: bool = False
    """Whether torch modules, such as a vision tower, should use it for their matmuls and attention."""
    offload_batch_bytes: int = 2**26
    """About how much of the KV cache one step may copy to or from host memory, without a long pause for its rows."""


GPU = Traits(step_rows=4096, free_rows=192, is_accelerator=True, records_collectives=True, offload_batch_bytes=2**27)
HOST = Traits(step_rows=512, free_rows=24, is_accelerator=False, records_collectives=False)
CPU_KERNELS = replace(
    HOST,
    records_collectives=True,
    unpadded_graph_rows=64,
    kv_cache_dtypes=("int8",),
    gives_back_memory=True,
    repacks_weights=True,
    supports_self_draft=True,
    outruns_torch=True,
)


def traits_of(ops: Ops) -> Traits:
    if ops.device.type == "cuda":
        return GPU
    return CPU_KERNELS if ops.name == "cpu" else HOST


def use_device(device: torch.device) -> None:
    """Point the calling thread at a rank's device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)

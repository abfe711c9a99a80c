"""An embedding table that stays in its checkpoint's files, because it is huge and most of its rows are rarely read."""

import ctypes
import mmap
from itertools import accumulate, count, takewhile

import numpy as np
import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.weights.checkpoint import FLOAT_TYPES, Checkpoint


class MappedTable:
    """The operating system's page cache holds the rows that are in use, once for all ranks of a host.

    The table is `module.weight`, or is cut into `module.shard_0.weight` and so on. In fp8 it has one `weight_scale`.
    In one of GGUF's quantized types, the rows that are read are widened.
    """

    def __init__(self, checkpoint: Checkpoint, module: str, width: int) -> None:
        shards = (f"{module}.shard_{number}.weight" for number in count())
        names = list(takewhile(checkpoint.__contains__, shards)) or [f"{module}.weight"]
        self.dtype, self.width = checkpoint.dtype(names[0]), width
        for name in names:
            shape, dtype = checkpoint.shape(name), checkpoint.dtype(name)
            if shape[1:] != (width,) or dtype != self.dtype:
                raise LaunchError(f"`{name}` is {dtype} {list(shape)}, and not {width} columns of {self.dtype}.")
        blocks = [name for name in checkpoint if name.startswith(f"{module}.blocks_")]
        self.gguf_type = blocks[0].rpartition(".blocks_")[2] if blocks else None
        parts = [checkpoint.view(name).flatten(1) for name in blocks or names]
        self.scale = 1.0
        if self.dtype == torch.float8_e4m3fn:
            self.scale = float(checkpoint.view(f"{module}.weight_scale"))
        elif self.dtype not in FLOAT_TYPES:
            raise LaunchError(f"`{module}` is {self.dtype}; only floats and fp8 are supported for this table.")
        self.starts = np.array(list(accumulate(map(len, parts), initial=0)))
        self.parts = [part.view(torch.uint8).numpy() for part in parts]
        for part in parts:
            _turn_off_readahead(part)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, ids: Tensor) -> Tensor:
        """Return float32 `[ids, width]`, on the host."""
        wanted = ids.cpu().numpy()
        owners = np.searchsorted(self.starts, wanted, side="right") - 1
        rows = np.empty((len(wanted), self.parts[0].shape[1]), np.uint8)
        for owner in np.unique(owners):
            own = owners == owner
            rows[own] = self.parts[owner][wanted[own] - self.starts[owner]]
        if self.gguf_type is not None:
            from shardline_shard.weights.gguf import widen  # the gguf package takes a while to import

            return widen(torch.from_numpy(rows), self.gguf_type)
        return torch.from_numpy(rows).view(self.dtype).float() * self.scale

    def take_place_of(self, old: "MappedTable | None") -> "MappedTable":
        """For a reload: make `old` read this table's files, and let go of its own."""
        if old is None:
            return self
        vars(old).update(vars(self))
        return old


def _turn_off_readahead(tensor: Tensor) -> None:
    """Or each row that is read would bring its many neighbours into memory."""
    offset = tensor.data_ptr() % mmap.PAGESIZE
    start, size = ctypes.c_void_p(tensor.data_ptr() - offset), ctypes.c_size_t(tensor.nbytes + offset)
    ctypes.CDLL(None).madvise(start, size, mmap.MADV_RANDOM)

"""Tile sizes, from a fixed table, since autotuning would stall a server and vary between ranks.

The matmuls, and attention on heads of 128 and 256 bytes, were timed on an H200. The reproducible and fp8 tiles
were not.
Every entry fits in 99 KiB of shared memory, which is all that an A10 or an L4 gives a program, and those that a T4
gets fit in its 64 KiB.
"""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Self

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.ops.interface import Heads

VENDOR_PRODUCTS = {
    "gemlite": (80, ("float16", "bfloat16")),
    "torch-int4": (80, ("bfloat16",)),
    "torch-fp8": (89, ("bfloat16",)),
}
"""Other makers' quantized matmuls: the least compute capability that each needs, and the types that it takes."""


@dataclass(frozen=True, slots=True)
class Hardware:
    """A card, and how the kernels are to use it."""

    capability: int
    """80 for sm_80."""
    processors: int
    """Streaming multiprocessors."""
    launches_early: bool = False
    """Whether to use programmatic dependent launch; see `launch.py`."""
    reproducible: bool = False
    """Whether each result must be summed in an order that the other rows of its step do not change."""
    kernels: frozenset[str] = frozenset()
    """The names in `--cuda-kernels`."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            # The interpreter runs one program at a time.
            return cls(capability=80, processors=1)
        properties = torch.cuda.get_device_properties(device)
        capability = 10 * properties.major + properties.minor
        return cls(capability, properties.multi_processor_count, launches_early=capability >= 90)

    def using(self, settings: ShardSettings) -> Self:
        if "gemlite" in settings.cuda_kernels and settings.world_size > 1:
            raise LaunchError("--cuda-kernels gemlite needs --num-shard 1, since it takes memory on every visible card")
        return replace(self, reproducible=settings.reproducible, kernels=frozenset(settings.cuda_kernels))

    def refuse_unfit_kernels(self, dtype: torch.dtype) -> None:
        for name in sorted(self.kernels & VENDOR_PRODUCTS.keys()):
            if self.reproducible:
                raise LaunchError(f"--cuda-kernels {name} and --reproducible exclude each other; leave out one")
            capability, dtypes = VENDOR_PRODUCTS[name]
            if self.capability < capability or str(dtype).removeprefix("torch.") not in dtypes:
                raise LaunchError(
                    f"--cuda-kernels {name} needs --dtype {' or '.join(dtypes)} and sm_{capability} or later, "
                    f"but this is {dtype} on sm_{self.capability}"
                )
        if "gemlite" in self.kernels and find_spec("gemlite") is None:
            raise LaunchError("--cuda-kernels gemlite needs the `cuda` extra: pip install '.[cuda]'")

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Triton does not use those of a T4."""
        return self.capability >= 80 and dtype != torch.float32

    def splits(self, programs: int, most: int) -> int:
        """Into how many parts to cut the work of each of `programs`, so that every processor has several."""
        return max(1, min(most, ceil_div(4 * self.processors, programs)))


@dataclass(frozen=True, slots=True)
class AttentionTile:
    pairs: int
    """Pairs of a row and a query head."""
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class ProductTile:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class VectorTile:
    outputs: int
    bytes: int
    """Of each output's weights."""
    warps: int


# By the most bytes in a padded head: the tile for sequences with few rows, and the tile for those with many.
# Looking up blocks takes half of the stages, so five give keys two buffers, and three give them one. Small tiles do
# with one because several programs share a processor.
ATTENTION_TILES = {
    128: (AttentionTile(16, 64, warps=4, stages=3), AttentionTile(128, 64, warps=4, stages=5)),
    256: (AttentionTile(16, 64, warps=4, stages=2), AttentionTile(128, 64, warps=8, stages=5)),
    512: (AttentionTile(16, 32, warps=4, stages=3), AttentionTile(64, 32, warps=4, stages=3)),
    1024: (AttentionTile(16, 16, warps=4, stages=2), AttentionTile(32, 16, warps=8, stages=2)),
}

# By the most rows. With more rows it is quicker to dequantize the whole matrix and call torch.
PRODUCT_TILES = {
    16: ProductTile(16, 64, 128, warps=4, stages=4),
    32: ProductTile(32, 64, 128, warps=4, stages=4),
    64: ProductTile(64, 64, 128, warps=4, stages=3),
    128: ProductTile(128, 64, 128, warps=4, stages=3),
}
FEW_PRODUCT_ROWS = max(PRODUCT_TILES)
# For reproducible products, which leave nothing to torch. All their tiles take this one's step along the inputs.
MANY_ROWS_TILE = ProductTile(128, 128, 64, warps=8, stages=3)
# For fp8 activations. A step along the inputs is one group of their scales.
FP8_TILE = ProductTile(128, 128, 128, warps=8, stages=3)
SMALL_STACK_TILE = ProductTile(16, 64, 128, warps=4, stages=3)
LARGE_STACK_TILE = ProductTile(64, 128, 64, warps=4, stages=3)
PLAIN_VECTOR_TILE = VectorTile(8, 4096, warps=8)
QUANTIZED_VECTOR_TILE = VectorTile(4, 1024, warps=2)


def attention_tiles(
    heads: Heads, dtype: torch.dtype, distance_bias: bool, hardware: Hardware
) -> tuple[AttentionTile, AttentionTile]:
    # On a T4 the widest tile is full without the further columns of a latent key.
    width = heads.value_width if hardware.capability >= 80 else heads.width
    for size, (small, large) in ATTENTION_TILES.items():
        if padded(width) * dtype.itemsize <= size:
            # Gathered biases, and products without the tensor cores, leave no room for a large tile.
            if distance_bias or not hardware.has_tensor_cores(dtype):
                large = replace(small, pairs=max(16, large.pairs // 4))
            if hardware.reproducible:  # A tile's shape orders its sums. Half the pairs leave room for folding.
                small = large = replace(small, pairs=max(16, large.pairs // 2))
            return small, large
    raise LaunchError(f"attention heads of width {width} in {dtype} are too wide; use --disable-custom-kernels")


def product_tile(rows: int, dtype: torch.dtype, hardware: Hardware) -> ProductTile:
    # Without tensor cores a larger tile gains nothing.
    if not hardware.has_tensor_cores(dtype):
        rows = 1
    for most_rows, tile in PRODUCT_TILES.items():
        if rows <= most_rows:
            return _with_fixed_step(tile, hardware)
    return MANY_ROWS_TILE


def stack_tile(rows_each: float, dtype: torch.dtype, hardware: Hardware) -> ProductTile:
    if rows_each > SMALL_STACK_TILE.rows and hardware.has_tensor_cores(dtype):
        return _with_fixed_step(LARGE_STACK_TILE, hardware)
    return _with_fixed_step(SMALL_STACK_TILE, hardware)


def _with_fixed_step(tile: ProductTile, hardware: Hardware) -> ProductTile:
    """Reproducible tiles all take one step along the inputs, so that they sum in the same order."""
    if hardware.reproducible:
        return replace(tile, inputs=MANY_ROWS_TILE.inputs)
    return tile


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int) -> int:
    """The least side of a tile that holds `count`: a power of two, and 16 or more for the tensor cores."""
    return max(16, 1 << (count - 1).bit_length())


def row_stride(matrix: Tensor) -> int:
    """The distance between rows. Kernels take the columns to be adjacent, so anything else is refused."""
    rows, columns = matrix.stride()
    if columns != 1 and matrix.shape[1] > 1:
        raise ValueError(f"the last dimension must be dense, but the strides are {matrix.stride()}")
    return rows


def optional_row_stride(matrix: Tensor | None) -> int:
    return 0 if matrix is None else row_stride(matrix)

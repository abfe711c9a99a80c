"""The CPU back end: C++ kernels in `kernels/`, compiled at install for each instruction set."""

from shardline_shard.ops.cpu.native import KernelsMissing, instruction_sets
from shardline_shard.ops.cpu.ops import CpuOps

__all__ = ["CpuOps", "KernelsMissing", "instruction_sets"]

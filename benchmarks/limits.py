"""This machine's limits, measured on the threads and with the instructions that the kernels use."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.cpu.memory import reserve
from shardline_shard.ops.cpu.native import Kernel, Type, encode


@dataclass(frozen=True)
class Limits:
    bandwidth: float
    """Bytes read from memory in a second."""
    multiply_adds: dict[str, float]
    """In a second, for each type of weight."""


def fastest(run: Callable[[], object], repeats: int = 5) -> float:
    """The seconds of the quickest of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_limits(ops: CpuOps) -> Limits:
    def rate(amount: int, kernel: Kernel, first: int) -> float:
        return amount / fastest(lambda: ops.kernels.run(encode(kernel, first, amount)))

    memory = reserve(1 << 30)
    memory[:] = 1
    types = {"float32": Type.F32, "bfloat16": Type.BF16, "int8": Type.INT8}
    return Limits(
        rate(len(memory), Kernel.READ_MEMORY, memory.ctypes.data),
        {name: rate(ops.threads * (3 << 30), Kernel.MULTIPLY_ADD, kind) for name, kind in types.items()},
    )

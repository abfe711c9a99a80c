"""This machine's limits, measured on the threads and with the instructions that the kernels use."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.cpu.memory import reserve
from shardline_shard.ops.cpu.native import Type

BF16_AS_INTEGERS = ("avx2", "avx512_vnni")
"""Where bfloat16 weights are multiplied as 16-bit integers."""


@dataclass(frozen=True)
class Limits:
    bandwidth: float
    """Bytes read from memory in a second."""
    multiply_adds: dict[str, float]
    """In a second, for each type of weight. Attention has the rate of bfloat16."""


def fastest(run: Callable[[], object], repeats: int = 5) -> float:
    """The seconds of the quickest of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_limits(ops: CpuOps) -> Limits:
    def seconds(kernel: str, **fields: object) -> float:
        return fastest(lambda: ops.kernels.call(kernel, **fields))

    memory = torch.from_numpy(reserve(1 << 30)).fill_(1)
    count = ops.threads * (3 << 30)
    types = {"float32": Type.F32, "bfloat16": Type.BF16, "int8": Type.INT8}
    rates = {name: count / seconds("MultiplyAdd", type=kind, count=count) for name, kind in types.items()}
    if ops.instruction_set in BF16_AS_INTEGERS:
        rates["bfloat16"] = count / seconds("MultiplyAdd", type=Type.BF12, count=count)
    return Limits(len(memory) / seconds("ReadMemory", data=memory, bytes=len(memory)), rates)

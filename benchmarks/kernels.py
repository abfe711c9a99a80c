"""Time the CPU kernels against this machine's limits, on the shapes of SmolLM2-360M: `python -m benchmarks.kernels`."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.limits import fastest, measure_limits
from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.interface import (
    FILTERS,
    Activation,
    Heads,
    Layout,
    LoraBank,
    Rotation,
    SamplingRows,
    Scores,
    Weight,
)

LAYERS, WIDTH, INNER, VOCABULARY, HEADS = 32, 960, 2560, 49152, Heads(15, 5, 64)
MATRICES = [(1600, WIDTH), (WIDTH, WIDTH), (2 * INNER, WIDTH), (WIDTH, INNER)]
BLOCKS = 384
ATTENTION_STEPS = [(1, 1, 6144, 0), (1, 4, 6144, 0), (16, 1, 160, 0), (8, 1, 1056, 1), (1, 256, 2048, 0)]
"""Sequences, the rows and the keys of each, and whether they share those keys."""


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], object]
    bytes: int
    multiply_adds: int
    type: str = "bfloat16"


def linears(ops: CpuOps, quantized: bool) -> Iterator[Case]:
    def weight(outputs: int, inputs: int) -> Weight:
        if quantized:
            return Weight(torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8), scales=torch.ones(outputs, 1))
        return Weight(torch.randn(outputs, inputs).bfloat16())

    weights = [weight(*shape) for shape in MATRICES]
    packed = [ops.pack(weight) for _ in range(LAYERS) for weight in weights]
    kind = "int8" if quantized else "bfloat16"

    def run(x: Tensor) -> Tensor:
        for matrix in packed:
            out = ops.linear(
                x[:, : matrix.inputs], matrix, Activation("silu", True) if matrix.outputs > INNER else None
            )
        return out

    for rows in (1, 2, 4, 8, 12, 16, 32, 256):
        replay = ops.capture(partial(run, torch.randn(rows, INNER)))
        products = rows * sum(matrix.outputs * matrix.inputs for matrix in packed)
        yield Case(f"linear, {kind}, {rows} rows", replay, sum(matrix.nbytes for matrix in packed), products, kind)


def attention(ops: CpuOps, dtype: torch.dtype) -> Iterator[Case]:
    caches = [ops.allocate_cache(BLOCKS, HEADS, dtype) for _ in range(LAYERS)]
    slots, stored = torch.arange(BLOCKS * ops.block_size, dtype=torch.int32), Heads(0, HEADS.kv, HEADS.width)
    noise = torch.randn(len(slots), 2 * HEADS.kv * HEADS.width)
    for cache in caches:
        ops.rotate_and_store(noise, slots, slots, stored, Rotation(), cache)

    kind = str(dtype).removeprefix("torch.")

    def run(queries: Tensor, layout: Layout) -> Tensor:
        for cache in caches:
            out = ops.attend(queries, HEADS, Scores(0.125), layout, cache)
        return out

    for sequences, rows, length, shared in ATTENTION_STEPS:
        numbers, blocks = torch.arange(sequences + 1, dtype=torch.int32), torch.randperm(BLOCKS).int()
        starts = numbers[:-1] * (0 if shared else length // 16)
        layout = Layout(numbers * rows, torch.full((sequences,), length, dtype=torch.int32), starts, blocks, rows)
        block_bytes = LAYERS * caches[0].memory[0].nbytes
        per_key = LAYERS * 2 * HEADS.width
        yield Case(
            f"attend, {kind}, {sequences} x {rows} rows, {length}{' shared' * shared} keys",
            ops.capture(partial(run, torch.randn(sequences * rows, WIDTH), layout)),
            (1 if shared else sequences) * length // ops.block_size * block_bytes,
            sequences * rows * (length - rows // 2) * per_key * HEADS.query,
        )


def adapters(ops: CpuOps) -> Iterator[Case]:
    modules = [(WIDTH, WIDTH), (WIDTH, 320)] * 2 + [(WIDTH, INNER)] * 2 + [(INNER, WIDTH)]
    halves = [
        half.fill_(1) for half in ops.allocate_lora(16, 16, [width for pair in modules for width in pair] * LAYERS)
    ]
    ranks, scales = torch.full((16,), 16, dtype=torch.int32), torch.ones(16)
    banks = [LoraBank(down, up, ranks, scales) for down, up in zip(halves[::2], halves[1::2], strict=True)]

    def run(x: Tensor, out: Tensor, slots: Tensor) -> Tensor:
        for each in banks:
            ops.add_lora(out[:, : each.up.shape[2]], x[:, : each.down.shape[2]], each, slots)
        return out

    size = LAYERS * 16 * sum(map(sum, modules))
    for rows, used in [(16, 16), (256, 2)]:
        slots = torch.arange(rows, dtype=torch.int32) * used // rows
        replay = ops.capture(partial(run, torch.randn(rows, INNER), torch.zeros(rows, INNER), slots))
        yield Case(f"LoRA, {rows} rows, {used} adapters", replay, 2 * used * size, rows * size)


def sampling(ops: CpuOps) -> Iterator[Case]:
    logits, zeros = 3 * torch.randn(16, VOCABULARY), torch.zeros(16, 2, dtype=torch.int32)
    ones, copy = torch.ones(16), logits.clone()

    def run(choice: SamplingRows) -> None:
        ops.score(copy, ops.sample(copy.copy_(logits), choice), 0)

    for name, temperature, top_p in [("greedy", 0, 0), ("sampled", 1, 0), ("top-p", 1, 0.95)]:
        choice = SamplingRows(ones * temperature, dict.fromkeys(FILTERS, ones * 0) | {"top_p": ones * top_p}, zeros)
        yield Case(f"sample and score, 16 rows, {name}", partial(run, choice), logits.nbytes, 0)


GROUPS: dict[str, Callable[[CpuOps], Iterator[Case]]] = {
    "bfloat16": partial(linears, quantized=False),
    "int8": partial(linears, quantized=True),
    "attention": partial(attention, dtype=torch.bfloat16),
    "int8-cache": partial(attention, dtype=torch.int8),
    "adapters": adapters,
    "sampling": sampling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(GROUPS), help="default: %(default)s")
    parser.add_argument("--instruction-set")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    ops = CpuOps(torch.bfloat16, args.threads, args.instruction_set)
    limits = measure_limits(ops)
    peaks = ", ".join(f"{2 * rate / 1e9:.0f} in {name}" for name, rate in limits.multiply_adds.items())
    print(f"{ops.instruction_set}, {ops.threads} threads: {limits.bandwidth / 1e9:.1f} GB/s; GFLOP/s {peaks}\n")
    print("| All 32 layers | ms | Of bandwidth | Of multiply-add peak |\n|---|--:|--:|--:|")
    for group in args.only.split(","):
        for case in GROUPS[group](ops):
            seconds = fastest(case.run, 3 if case.multiply_adds > 1e10 else 9)
            shares = case.bytes / limits.bandwidth, case.multiply_adds / limits.multiply_adds[case.type]
            print(
                f"| {case.name} | {seconds * 1e3:.1f} |", *(f"{share / seconds:.0%} |" for share in shares), flush=True
            )


if __name__ == "__main__":
    main()

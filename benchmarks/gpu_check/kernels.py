"""Products and attention alone, replayed from graphs so that Python takes no part."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu_check.timing import Run
from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.ops.interface import Ops, Scores
from tests.shard.ops.checks import Inputs

INT4_TARGET = "2.5x up to 16 rows, and never below 0.9x"
FP8_TARGET = "1.4x from 256 rows on"
# The type of the values, the flags, and the target.
PRODUCTS: dict[str, tuple[torch.dtype | None, dict[str, Any], str]] = {
    "int4": (torch.uint8, {}, INT4_TARGET),
    "int4 with torch-int4": (torch.uint8, {"cuda_kernels": ["torch-int4"]}, INT4_TARGET),
    "fp8": (torch.float8_e4m3fn, {}, FP8_TARGET),
    "fp8 with torch-fp8": (torch.float8_e4m3fn, {"cuda_kernels": ["torch-fp8"]}, FP8_TARGET),
    "16 bits with --reproducible": (None, {"reproducible": True}, "0.95x"),
}
INT4_GROUP = 128
DISTINCT_OUTPUTS = 16


def ops_with(run: Run, **flags: Any) -> Ops:
    return run.ops(ShardSettings(model_path="", tokenizer_path="", **flags))


def replayed_seconds(run: Run, ops: Ops, work: Callable[[], Tensor]) -> float:
    replay, count = ops.capture(work), 1 if run.device_type == "cpu" else 20
    return run.best(partial(run.seconds, lambda: [replay() for _ in range(count)])) / count


def layer_seconds(run: Run, ops: Ops, dtype: torch.dtype | None) -> dict[int, float]:
    """For each row count, the time of a layer's four products. At 4 bits their weights still exceed the L2 cache."""
    sizes, heads, inputs = run.sizes, run.sizes.heads, Inputs(ops, seed=0)
    qkv, mixed = (heads.query + 2 * heads.kv) * heads.width, heads.query * heads.width
    shapes = [(qkv, sizes.width), (sizes.width, mixed), (2 * sizes.inner, sizes.width), (sizes.width, sizes.inner)]

    def matrix(outputs: int, width: int) -> Any:
        groups = max(1, width // INT4_GROUP) if dtype == torch.uint8 else 1
        few = inputs.weight(DISTINCT_OUTPUTS, width, dtype, groups, extras=False)
        return ops.pack(few.map(lambda tensor: tensor.repeat(outputs // DISTINCT_OUTPUTS, 1)))

    def multiply(rows: list[Tensor]) -> Tensor:
        return [ops.linear(x, each) for x, each in zip(rows, matrices, strict=True)][-1]

    matrices, times = [matrix(*shape) for shape in shapes], {}
    for count in sizes.product_rows:
        rows = [torch.randn(count, width, device=ops.device, dtype=ops.dtype) for _, width in shapes]
        times[count] = replayed_seconds(run, ops, partial(multiply, rows))
    return times


def products(run: Run) -> Iterator[str]:
    plain = layer_seconds(run, ops_with(run), None)
    yield "16 bits, by rows: " + ", ".join(f"{rows}: {seconds * 1e6:.0f} us" for rows, seconds in plain.items())
    for name, (dtype, flags, target) in PRODUCTS.items():
        try:
            times = layer_seconds(run, ops_with(run, **flags), dtype)
        except LaunchError as error:
            yield f"{name}: left out, since {error}"
            continue
        yield f"{name}, speed by rows: {speeds(plain, times)} (target {target})"


def gemlite(run: Run) -> Iterator[str]:
    """A part of its own, since GemLite tunes its tiles for minutes unless it knows the card and the shapes."""
    if run.device_type != "cuda":
        yield "left out, since it needs a card"
        return
    plain = layer_seconds(run, ops_with(run), None)
    times = layer_seconds(run, ops_with(run, cuda_kernels=["gemlite"]), torch.uint8)
    yield f"speed by rows: {speeds(plain, times)} (target {INT4_TARGET})"


def speeds(plain: dict[int, float], times: dict[int, float]) -> str:
    return ", ".join(f"{rows}: {plain[rows] / seconds:.2f}x" for rows, seconds in times.items())


def attention_seconds(run: Run, rows: int, length: int, **flags: Any) -> float:
    ops, heads = ops_with(run, **flags), run.sizes.heads
    blocks = -(-length // ops.block_size)
    layout, _, _ = Inputs(ops, seed=0).layout([(rows, length)], blocks)
    cache = ops.allocate_cache(blocks, heads, ops.dtype)
    cache.keys.normal_()
    cache.values.normal_()
    queries = torch.randn(rows, heads.query * heads.width, device=ops.device, dtype=ops.dtype)
    return replayed_seconds(run, ops, partial(ops.attend, queries, heads, Scores(heads.width**-0.5), layout, cache))


def attention(run: Run) -> Iterator[str]:
    heads, length, chunk = run.sizes.heads, run.sizes.long_prompt, run.sizes.chunk
    queries, keys, values = [
        torch.randn(1, count, length, heads.width, device=run.device, dtype=run.dtype)
        for count in (heads.query, heads.kv, heads.kv)
    ]
    attend = partial(functional.scaled_dot_product_attention, queries, keys, values, is_causal=True, enable_gqa=True)
    theirs = replayed_seconds(run, ops_with(run), attend)
    for name, reproducible in (("", False), (" with --reproducible", True)):
        ours = attention_seconds(run, length, length, reproducible=reproducible)
        yield f"{length} tokens{name}: {ours * 1e3:.2f} ms, {ours / theirs:.2f}x torch's time (target 1.2x)"
    whole = attention_seconds(run, chunk, 8 * length)
    split = attention_seconds(run, chunk, 8 * length, cuda_kernels=["split-prefill"])
    yield f"{chunk} rows on {8 * length} keys: {whole * 1e3:.2f} ms, and {split * 1e3:.2f} ms with split-prefill"

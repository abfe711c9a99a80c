"""What the parts share: their sizes, their back ends and the clock."""

import gc
import pkgutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from shardline_common.settings import ShardSettings
from shardline_shard.ops.device import mark, release_unused_memory
from shardline_shard.ops.interface import Heads, Ops

Figures = dict[str, float]
REPEATS = 3


@dataclass(frozen=True, kw_only=True)
class Sizes:
    vocabulary: int
    width: int
    inner: int
    heads: Heads
    layers: int
    experts: int
    expert_inner: int
    product_rows: tuple[int, ...]
    batch: int
    prompt: int
    tokens: int
    """Timed, after the one that the prompt's own step gives."""
    long_prompt: int
    chunk: int
    """Rows that follow a prefix of eight long prompts."""


# Mistral 7B's, with the experts of Qwen3-30B-A3B.
REAL = Sizes(
    vocabulary=32000, width=4096, inner=14336, heads=Heads(32, 8, 128), layers=32, experts=128, expert_inner=768,
    product_rows=(1, 16, 64, 256, 2048), batch=32, prompt=256, tokens=48, long_prompt=4096, chunk=64,
)  # fmt: skip
TINY = Sizes(
    vocabulary=16, width=32, inner=32, heads=Heads(2, 1, 16), layers=2, experts=2, expert_inner=16,
    product_rows=(1, 40), batch=2, prompt=2, tokens=1, long_prompt=20, chunk=17,
)  # fmt: skip


@dataclass(frozen=True)
class Run:
    SECONDS: ClassVar[float] = 560

    device_type: str
    sizes: Sizes
    rehearsal: bool = False
    """Meet every kernel, on models of few layers, and print nothing."""
    figures: Figures = field(default_factory=dict)
    """Those that earlier parts left for comparison, and that this one leaves."""

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if self.device_type == "cuda" else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        """Neither a T4 nor the interpreter can multiply bfloat16."""
        has_bfloat16 = self.device_type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16

    def ops(self, settings: ShardSettings) -> Ops:
        from shardline_shard.ops.cuda import Hardware, TritonOps

        dtype = torch.float16 if settings.dtype == "float16" else self.dtype
        return TritonOps(self.device, dtype, Hardware.of(self.device).using(settings))

    def seconds(self, work: Callable[[], object]) -> float:
        """From an idle device to an idle device."""
        self._wait()
        started = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - started

    def best(self, trial: Callable[[], float]) -> float:
        """The least of a few times. The first may include a recording."""
        return min(trial() for _ in range(1 if self.rehearsal or self.device_type == "cpu" else REPEATS))

    def _wait(self) -> None:
        if event := mark(self.device):
            event.synchronize()


@dataclass(frozen=True)
class Part:
    function: str
    """`module:name` of a function that takes a `Run` and yields lines."""
    seconds: float

    @property
    def name(self) -> str:
        return self.function.partition(":")[2]


def perform(part: Part, run: Run) -> Figures:
    for line in pkgutil.resolve_name(f"{__package__}.{part.function}")(run):
        if not run.rehearsal:
            print(f"{part.name}: {line}", flush=True)
    gc.collect()
    release_unused_memory()
    return run.figures

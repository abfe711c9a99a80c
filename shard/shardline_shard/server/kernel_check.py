"""The start-up check of a GPU's kernels. It runs this model, so it has the shapes and formats that requests will."""

import gc
import logging
import math
from collections.abc import Callable
from itertools import count
from random import Random

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.engine import Engine
from shardline_shard.execution.sequence import Sequence
from shardline_shard.layers.cache import CacheKind
from shardline_shard.ops.comparison import Comparison, KernelFailure
from shardline_shard.ops.comparison.arguments import tensors_in
from shardline_shard.ops.comparison.calls import replacing
from shardline_shard.ops.comparison.errors import row_errors
from shardline_shard.ops.device import free_and_total_memory, release_unused_memory
from shardline_shard.ops.select import WAY_ON
from shardline_shard.sampling.logprobs import PROMPT_SLICE_ROWS
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.memory import least_of_all
from shardline_shard.server.warmup import ALL_ENCODER_ROWS, dummy_admit

logger = logging.getLogger(__name__)

MOST_ROWS = 2048
"""In a step. Every variant of a kernel must serve some power of two up to this."""
MOST_SEQUENCES = 8
NEW_TOKENS = 4
SOURCE_LENGTH = 20
CACHE_SHARE = 0.25
"""Of the card's free memory."""
REPLAYS = 4
REPLAY_TOLERANCE = 0.25
"""A replay runs the same kernels, but NCCL may sum in another order. A graph that reads stale inputs is off by 1."""
LONGEST_VERDICT = 400


def check_kernels(assembly: Assembly, comparison: Comparison) -> None:
    """Raise LaunchError on every rank if a kernel is wrong on any. `comparison` has watched the model being loaded."""
    logger.info("Checking the kernels")
    free, _ = free_and_total_memory(assembly.ops.device)
    try:
        problems = find_problems(assembly, comparison, room=CACHE_SHARE * free)
    except KernelFailure as failure:  # The other ranks are inside a step, and the launcher stops them.
        raise LaunchError(f"A kernel failed the start-up check: {failure}\n{WAY_ON}") from failure
    gc.collect()
    release_unused_memory()
    summary = "; ".join(problems).encode("ascii", "replace").decode()[:LONGEST_VERDICT]
    for rank, verdict in enumerate(assembly.group.world.gather_text(summary)):
        if verdict:
            cause = "\n".join(problems) or f"on shard {rank}, {verdict}"
            raise LaunchError(f"A kernel failed the start-up check: {cause}\n{WAY_ON}")
    logger.info("These kernels agree with the reference: %s", ", ".join(sorted(comparison.compared)))


def find_problems(assembly: Assembly, comparison: Comparison, room: float) -> list[str]:
    """Compare steps of each size with the reference, and then a graph with the pass that it was captured from."""
    script = Script(assembly, room)
    with comparison.comparing():
        engine = assembly.engine_with_pools(script.pool_sizes())
        # The first round only shows which layers' caches the reference must follow.
        for rows in [1, *(1 << power for power in range(script.most_rows.bit_length()))]:
            for adapter_slot in range(1 + bool(assembly.settings.max_loaded_adapters)):
                comparison.start_sequences()
                script.run_round(engine, rows, adapter_slot)
    return [*comparison.mismatches.values(), *_check_graph(engine, script)]


def _check_graph(engine: Engine, script: "Script") -> list[str]:
    ops = engine.runner.ops
    eager = _first_graph_results(engine, script, capture=lambda run: run)
    try:
        replayed = _first_graph_results(engine, script, ops.capture)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise KernelFailure(f"a CUDA graph could not be captured or replayed: {error}") from error
    if not eager:  # The model has no graphs.
        return []
    errors = row_errors(torch.stack(replayed), torch.stack(eager))
    # In one replay, another order of summation may have chosen other experts.
    if int((errors > REPLAY_TOLERANCE).sum()) > 1 or not bool(errors.isfinite().all()):
        return [f"a replayed CUDA graph differs from the pass that it captured, by up to {float(errors.max()):.0%}"]
    return []


Run = Callable[[], Tensor]


def _first_graph_results(engine: Engine, script: "Script", capture: Callable[[Run], Run]) -> list[Tensor]:
    """Run one prompt token by token, and return the first row of each replay of the model's graph."""
    results: list[Tensor] = []
    numbers = count()

    def noting_capture(run: Run) -> Run:
        is_first, replay = next(numbers) == 0, capture(run)  # Any later graph is a speculator's.

        def noting_replay() -> Tensor:
            result = replay()
            if is_first:
                results.append(next(tensors_in(result))[0].clone())
            return result

        return noting_replay

    engine.runner.drop_captures()
    with replacing(engine.runner.ops, {"capture": noting_capture}):
        script.run_tokens(engine, REPLAYS)
    return results


class Script:
    """Steps of random tokens. Unlike the warm-up's, their sequences have blocks of their own, and so true results."""

    def __init__(self, assembly: Assembly, room: float) -> None:
        """Every rank makes one, and all get the longest script whose cache fits in `room` bytes on each."""
        self._plan, self._spec = assembly.plan, assembly.model.spec
        self._whole_inputs = self._spec.pooling is not None and self._spec.pooling.whole_inputs
        capacity = self._plan.capacity
        self.most_rows = min(MOST_ROWS, capacity.rows, capacity.length)
        while self.most_rows > 1 and self._cache_bytes() > room:
            self.most_rows //= 2
        self.most_rows = int(least_of_all(assembly.group, self.most_rows))

    def pool_sizes(self) -> list[int]:
        lengths = self._prompt_lengths(self.most_rows)
        lengths[0] = max(lengths[0], REPLAYS)
        source_length = self._spec.source_length or SOURCE_LENGTH
        return [
            sum(self._blocks(group.kind, length, source_length) for group in pool.groups for length in lengths)
            for pool in self._plan.pools
        ]

    def run_round(self, engine: Engine, rows: int, adapter_slot: int) -> None:
        """Run a prompt in two chunks beside some decodes, in steps of `rows` rows. Then all decode, with any drafts."""
        lengths = self._prompt_lengths(rows)
        admits = [self._admit(engine, index, length, seed=rows) for index, length in enumerate(lengths)]
        for admit in admits[::2]:
            admit.adapter_slot = adapter_slot
        if rows > PROMPT_SLICE_ROWS:  # More would add no shape.
            admits[0].scoring.ClearField("prefill_from")
        if rows.bit_length() % 2:  # Sample without a mask too.
            for admit in admits:
                admit.limits.ClearField("min_new_tokens")
        others = len(admits) - 1
        mixed = [rows - others, *[1] * others]
        self._run(engine, admits, [mixed, mixed, [min(2, rows // len(admits))] * len(admits)])

    def run_tokens(self, engine: Engine, tokens: int) -> None:
        length = 1 if self._whole_inputs else min(tokens, self._plan.capacity.length)
        self._run(engine, [self._admit(engine, 0, length, seed=0)], [[1]] * length)

    def _prompt_lengths(self, rows: int) -> list[int]:
        capacity = self._plan.capacity
        others = min(max(rows // 2, 1), MOST_SEQUENCES, capacity.sequences) - 1
        chunk = rows - others
        if self._whole_inputs:
            return [chunk, *[1] * others]
        return [max(min(2 * chunk, capacity.length - NEW_TOKENS), 1), *[1] * others]

    def _admit(self, engine: Engine, index: int, length: int, seed: int) -> pb.Admit:
        random = Random(seed * MOST_SEQUENCES + index)
        admit = dummy_admit(engine.runner, index, length, min(SOURCE_LENGTH, self._plan.capacity.length))
        for ids in (admit.token_ids, admit.source_ids):
            ids[:] = [random.randrange(self._spec.vocab_size) for _ in ids]
        if admit.HasField("limits"):
            admit.limits.max_new_tokens = max(min(NEW_TOKENS, self._plan.capacity.length - length), 1)
            admit.sampling.MergeFrom(pb.Sampling(seed=random.getrandbits(63), min_p=0.01, frequency_penalty=0.3))
            if index % 4 == 3:
                admit.sampling.temperature = 0
        return admit

    def _run(self, engine: Engine, admits: list[pb.Admit], steps: list[list[int]]) -> None:
        """`steps` has the most rows of each sequence in each step. The first grants bring all blocks."""
        groups = []
        for pool in self._plan.pools:
            free_blocks = count()
            groups += [(group.kind, free_blocks) for group in pool.groups]
        request = pb.StepRequest(admit=admits, encoder_rows=ALL_ENCODER_ROWS)
        for step in steps:
            for admit, rows in zip(admits, step, strict=True):
                grant = request.grants.add(request_id=admit.request_id, max_rows=rows)
                if not request.admit:
                    continue
                for index, (kind, free_blocks) in enumerate(groups):
                    blocks = self._blocks(kind, admit.prompt_length, Sequence(admit).source.length)
                    grant.new_blocks.add(group=index, ids=[next(free_blocks) for _ in range(blocks)])
            engine.step(request)
            request = pb.StepRequest()
        engine.step(pb.StepRequest(release=[admit.request_id for admit in admits]))

    def _blocks(self, kind: CacheKind, prompt_length: int, source_length: int) -> int:
        if kind == CacheKind.STATE:
            return 1
        tokens = source_length if kind == CacheKind.SOURCE else prompt_length + NEW_TOKENS
        return math.ceil(tokens / self._plan.block_size)

    def _cache_bytes(self) -> int:
        return sum(size * each for size, each in zip(self.pool_sizes(), self._plan.block_bytes, strict=True))

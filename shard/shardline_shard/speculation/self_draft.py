"""Drafts from a 5-bit copy of the target, made at launch.

A decode step for one user is bound by reading the weights. The copy is read in half that time. It uses the target's
KV cache and sampling noise, so it mostly picks the target's tokens. Deep in a context, a step is bound by reading the
KV cache too, so the copy skips its middle.
"""

import logging
import math
from copy import copy
from dataclasses import replace

from shardline_common.process.memory import available_memory
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.layers.cache import CacheKind
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.families.llama import Llama
from shardline_shard.ops.traits import traits_of
from shardline_shard.speculation.draft_model import DraftModelSpeculator, DraftState
from shardline_shard.speculation.interface import AcceptanceRate, LoadedSpeculator, Speculator, Target
from shardline_shard.weights.formats.rounding import SelfDraftOnLoad

logger = logging.getLogger(__name__)

BYTES_PER_WEIGHT = 5.5 / 8
MIN_WEIGHTS = 50_000_000
"""A smaller model's step is not bound by reading its weights."""
MAX_MEMORY_SHARE = 0.25
"""Of the free memory, which the KV cache would otherwise get."""
PRIORS = (0.8,)
FIRST_BLOCKS, LEAST_WINDOW = 4, 1024
WINDOW_SHARE = 0.2
"""The copy attends to a sequence's first blocks, and to as many recent tokens as take this share of its own size."""


def load(target: Target) -> LoadedSpeculator | None:
    """Make the copy, if it can speed the target up and there is memory for it."""
    family, decoder = target.family, target.model
    if family is None or not isinstance(decoder, Decoder):
        return None
    if target.settings.disable_self_draft or not _can_gain(target, family, decoder):
        return None
    if target.settings.enable_training_api and target.settings.speculate is None:
        return None  # Rollouts come in batches, which gain nothing, and making the copy again would double each update.
    weights = _count_weights(family)
    size = weights * BYTES_PER_WEIGHT
    if weights < MIN_WEIGHTS or size > MAX_MEMORY_SHARE * available_memory():
        return None
    logger.info("Making a 5-bit copy of %d MiB to draft with; --disable-self-draft saves that", size / 2**20)
    model = family.derive(decoder, _build_copy)

    def build(runner: Runner) -> Speculator:
        cache = runner.cache
        for own, shared in zip(model.spec.caches, runner.model.spec.caches, strict=True):
            cache.layers[own] = cache.layers[shared]
        capacity = replace(runner.capacity, drafts=0)
        token_bytes = sum(cache.block_bytes[group.pool] for group in cache.groups) / runner.ops.block_size
        window = max(int(WINDOW_SHARE * size / token_bytes), LEAST_WINDOW, *(group.window for group in cache.groups))
        return SelfDraftSpeculator(Runner(model, runner.ops, capacity, cache), window)

    return LoadedSpeculator(build)


def _build_copy(family: Llama, target: Decoder) -> Decoder:
    quantizing = type(family)(replace(family.loader, format=SelfDraftOnLoad(), linears=[]))
    quantizing.table = family.table
    return quantizing.build()


def _can_gain(target: Target, family: Llama, model: Decoder) -> bool:
    if model.spec.pooling is not None:
        return False
    is_quantized = bool(family.loader.format.name)
    if is_quantized or target.settings.world_size > 1 or not traits_of(target.ops).supports_self_draft:
        return False
    # The copy would advance the target's recurrent states, which cannot be rolled back.
    if any(spec.kind == CacheKind.STATE for spec in model.spec.caches):
        return False
    # A mixture of experts reads other experts for each draft that it verifies, so verifying is not cheap.
    return all(block.is_dense for block in model.blocks)


def _count_weights(family: Llama) -> int:
    checkpoint = family.loader.checkpoint
    modules = f"{family.prefix}.layers.", f"{family.prefix}.embed_tokens", f"{family.head}."
    return sum(math.prod(checkpoint.shape(name)) for name in checkpoint if name.startswith(modules))


class SelfDraftSpeculator(DraftModelSpeculator):
    """A draft model that shares the target's KV cache, and so never has a backlog.

    It writes keys and values only at the positions of the coming step, which the target then overwrites.
    """

    name = "self"

    def __init__(self, runner: Runner, window: int) -> None:
        super().__init__(runner, runner.model.spec.vocab_size)
        self._window = window

    def backlog(self, sequence: Sequence) -> int:
        return 0

    def _catch_up(self, sequences: list[Sequence]) -> dict[Sequence, Chunk]:
        return {sequence: self._without_middle(chunk) for sequence, chunk in super()._catch_up(sequences).items()}

    def _without_middle(self, chunk: Chunk) -> Chunk:
        """Return the chunk as if its sequence had lost the blocks in its middle, and kept its rotary positions."""
        block_size = self.runner.ops.block_size
        stop = (chunk.start - self._window) // block_size
        if stop <= FIRST_BLOCKS:
            return chunk
        skipped = (stop - FIRST_BLOCKS) * block_size
        view = copy(chunk.sequence)
        view.tables = [table[:FIRST_BLOCKS] + table[stop:] for table in view.tables]
        view.gaps = [(0, sum(size for _, size in view.gaps) - skipped)]
        return replace(chunk, sequence=view, start=chunk.start - skipped)

    def acceptance_probabilities(self, sequence: Sequence, limit: int) -> list[float]:
        if sequence.computed != len(sequence.tokens) - 1:  # still in prefill
            return []
        state = self._states.get(sequence)
        if state is None:
            state = self._states[sequence] = DraftState(AcceptanceRate(PRIORS))
        state.computed = sequence.computed
        return state.acceptance.probabilities(0, limit)

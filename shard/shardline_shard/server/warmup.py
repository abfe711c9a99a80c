"""Dummy steps that reach peak memory, and that compile every kernel and capture every graph that real steps use."""

import math
from array import array

from shardline_common.modalities import AUDIO
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.engine import Engine
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence

ALL_ENCODER_ROWS = 2**32 - 1
"""A budget with which every encoder ends in one step."""
COSTLIEST_FILTERS = pb.Sampling(temperature=1, top_k=1000, top_p=0.9, typical_p=0.9)
COSTLIEST_PENALTIES = pb.Sampling(
    repetition_penalty=1.1,
    presence_penalty=0.1,
    counts_skip_prompt=True,
    logit_bias=pb.LogitBias(token_ids=[0], values=[1]),
)


def dummy_admit(
    runner: Runner, request_id: int, length: int, source_length: int = 1, adapter_slot: int = 0
) -> pb.Admit:
    """A sequence with every costly feature on. All its blocks are block 0, so the smallest cache will do."""
    admit = pb.Admit(
        request_id=request_id,
        token_ids=[0] * length,
        prompt_length=length,
        sampling=COSTLIEST_FILTERS,
        limits=pb.Limits(max_new_tokens=1, min_new_tokens=1),
        scoring=pb.Scoring(top_n_tokens=20, raw=request_id % 2 == 0, prefill_from=1, prefill_top_n_tokens=20),
        adapter_slot=adapter_slot,
    )
    if request_id < runner.capacity.sequences:  # The others stand in for drafts, which have no penalty state.
        admit.sampling.MergeFrom(COSTLIEST_PENALTIES)
    if AUDIO in runner.model.spec.modalities:
        admit.media.add(modality=AUDIO, source_length=runner.model.spec.source_length)
    elif runner.model.spec.is_encoder_decoder:
        admit.source_ids.extend([0] * source_length)
    pooling = runner.model.spec.pooling
    if pooling is not None and pooling.only:
        spans = [pb.Span(length=length)] if pooling.whole_inputs else []
        admit.MergeFrom(pb.Admit(pooling=pb.Pooling(), spans=spans))
        admit.ClearField("limits")
        admit.ClearField("scoring")
    return admit


def whole_grant(runner: Runner, admit: pb.Admit) -> pb.Grant:
    grant = pb.Grant(request_id=admit.request_id, max_rows=admit.prompt_length)
    for index, group in enumerate(runner.cache.groups):
        if group.kind == pb.CACHE_KIND_STATE:
            blocks = 1
        elif group.kind == pb.CACHE_KIND_SOURCE:
            blocks = math.ceil(Sequence(admit).source.length / runner.ops.block_size)
        else:
            blocks = math.ceil(admit.prompt_length / runner.ops.block_size)
        grant.new_blocks.add(group=index, ids=[0] * blocks)
    return grant


def run_step(engine: Engine, admits: list[pb.Admit]) -> None:
    grants = [whole_grant(engine.runner, admit) for admit in admits]
    engine.step(pb.StepRequest(admit=admits, grants=grants, encoder_rows=ALL_ENCODER_ROWS))
    engine.step(pb.StepRequest(release=[admit.request_id for admit in admits]))


def run_smallest(engine: Engine) -> None:
    """Show that the model runs at all, before the server says that it is ready."""
    run_step(engine, [dummy_admit(engine.runner, 0, length=2)])


def run_largest(engine: Engine, adapters: bool) -> None:
    """Capture all graphs, then run a step with the most rows, the most sampled rows and the longest source at once."""
    runner, capacity = engine.runner, engine.runner.capacity
    idle = Sequence(dummy_admit(runner, 0, length=1))
    runner.cache.open(idle)
    runner.cache.extend(idle, whole_grant(runner, idle.admit))
    row = Chunk(idle, 0, array("i", [0]), samples=1)
    # Capture first: it empties torch's memory cache, which would hide the peak of any earlier step.
    runner.capture_graphs(adapters)
    if engine.drafter is not None:
        engine.drafter.speculator.warm_up(row, capacity.sequences)
    # One-row sequences stand in for decodes and their drafts alike.
    samples = min(capacity.samples, capacity.rows)
    # Kernels are specialized by row count, so run each power of two, as decodes and as a prompt.
    for count in (1 << power for power in range(capacity.rows.bit_length())):
        if count < 2 * samples:
            run_step(engine, [dummy_admit(runner, index, length=1) for index in range(min(count, samples))])
        run_step(engine, [dummy_admit(runner, 0, min(count, capacity.length))])

    # Most requests have no mask, and the sampler has another variant for that.
    unmasked = dummy_admit(runner, 0, length=1)
    if unmasked.HasField("limits"):
        unmasked.limits.min_new_tokens = 0
        run_step(engine, [unmasked])

    singles = samples - 1
    lengths, rows = [], capacity.rows - singles
    while rows:
        lengths.append(min(rows, capacity.length))
        rows -= lengths[-1]
    admits = []
    for index, length in enumerate(lengths + [1] * singles):
        source_length = capacity.length if index == 0 else 1
        admits.append(dummy_admit(runner, index, length, source_length, adapter_slot=1 if adapters else 0))
    run_step(engine, admits)

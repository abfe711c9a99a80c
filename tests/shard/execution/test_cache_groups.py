"""How layers are dealt into cache groups, what that gains, and that nothing behind a window is read."""

from dataclasses import replace

import psutil
import pytest
import torch

from shardline_common.settings import RouterSettings, ShardSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.limits import cache_tokens, derive_capacity
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_shard.execution.pools import arrange
from shardline_shard.layers.cache import KeysAndValues
from shardline_shard.models.registry import load_model
from shardline_shard.ops.interface import Heads
from shardline_shard.parallel import Group
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.service import describe
from tests.checkpoints import PAD, tiny_checkpoint
from tests.comparison import random_prompts
from tests.harness import Shards, block_lists, cpu_ops, request

GEMMA_3 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "sliding_window": 1024,
    "max_position_embeddings": 32_768,
}


def shard_in(path, memory):
    settings = ShardSettings(model_path=str(path), tokenizer_path=str(path / "tokenizer.json"))
    ops = cpu_ops()
    assembly = Assembly(settings, load_model(settings, ops, Group()), ops, Group())
    blocks = assembly.plan.count_blocks(memory)
    assert 0.99 * memory < assembly.plan.cache_bytes(blocks, 0) <= memory
    return describe(assembly.engine(blocks))


def sequences_held(info, length):
    """Feed the real scheduler long prompts until no more get in. Their decodes make no progress, so none leaves."""
    capacity = derive_capacity(RouterSettings(model_path="", tokenizer_path=""), info)
    scheduler = Scheduler(replace(capacity, max_drafts=0, prefill_rows_beside_decodes=512, prefix_caching=False))
    for _ in range(20):
        scheduler.add(Sequence(request([5] * length, max_new_tokens=2), {}))
    while (plan := scheduler.plan()).prefills:
        assert not plan.preemptions
        reply = pb.StepResponse(step=plan.message.step)
        for sequence, rows in plan.rows.items():
            reply.generations.add(request_id=sequence.id, computed=min(sequence.computed + rows, length))
        scheduler.confirm(reply)
    return len(scheduler.running)


def test_windows_let_the_same_memory_hold_four_times_as_many_long_sequences_and_as_many_short_ones(tmp_path):
    no_windows = GEMMA_3 | {"layer_types": ["full_attention"] * 6}
    memory = int(2.02 * 32_768) * 6 * 2 * 3 * 32 * 4  # two sequences: layers, keys and values, heads, width, float32
    whole = shard_in(tiny_checkpoint("gemma3_text", tmp_path / "whole", **no_windows), memory)
    windowed = shard_in(tiny_checkpoint("gemma3_text", tmp_path / "windowed", **GEMMA_3), memory)
    assert sequences_held(whole, 32_760) == 2
    assert sequences_held(windowed, 32_760) == 10
    assert cache_tokens(windowed) == pytest.approx(cache_tokens(whole), abs=16)


@pytest.mark.parametrize(("windows", "fulls"), [(22, 4), (29, 5), (40, 8), (52, 10), (12, 12), (32, 0)])
def test_published_patterns_leave_few_columns_unused(windows, fulls):
    specs = [KeysAndValues(Heads(4, 2, 64), window) for window in [1024] * windows + [None] * fulls]
    (pool,) = arrange(specs)
    assert sorted(map(id, specs)) == sorted(id(spec) for group in pool.groups for spec in group.specs)
    assert len(pool.columns()) * len(pool.groups) <= 1.08 * len(specs)


def test_a_long_source_is_encoded_over_many_steps_beside_a_stream_and_stops_with_its_release(tmp_path):
    (source,) = random_prompts(1100)
    with Shards(tiny_checkpoint("t5", tmp_path)) as shards:
        (whole,) = shards.generate([request([PAD], 1, source_ids=source)])

        def start(request_id, source_ids, first_block):
            blocks = range(first_block, first_block + 70)
            admit = request([PAD], 200, source_ids=source_ids, request_id=request_id)
            new_blocks = block_lists(range(blocks.stop, blocks.stop + 13), blocks)
            return admit, pb.Grant(request_id=request_id, max_rows=1, new_blocks=new_blocks)

        admits, grants = zip(start(1, source, 0), start(2, [7, 8], 84), start(3, source, 168), strict=True)
        replies = [shards.step(pb.StepRequest(admit=admits, grants=grants, encoder_rows=100))]
        while not replies[-1].generations[0].tokens.ids:
            grants = [pb.Grant(request_id=request_id, max_rows=1) for request_id in (1, 2)]
            replies.append(
                shards.step(pb.StepRequest(release=[3] * (len(replies) == 1), grants=grants, encoder_rows=100))
            )
        assert not shards.engines[0].encoders._work

    assert all(reply.generations[0].encoding for reply in replies[:-1]) and len(replies) > 10
    assert all(reply.generations[1].tokens.ids for reply in replies[-5:]), "a short source waited for the long one"
    assert list(replies[-1].generations[0].tokens.logprobs) == whole.logprobs


def test_a_draft_model_captures_nothing_new_for_a_sequence_with_an_adapter(tmp_path):
    path = tiny_checkpoint("llama", tmp_path / "model", dtype=torch.float32)
    with Shards(path, speculate=2, draft_model_path=str(path), max_loaded_adapters=1) as shards:
        runner = shards.engines[0].drafter.speculator.runner
        (answer,) = shards.generate([request([5, 6, 7], adapter_slot=1)])
    assert answer.drafts_accepted
    assert runner._graphs and not any(shape.adapters for shape in runner._graphs)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_discarded_blocks_go_back_to_the_host_and_their_neighbours_stay(tmp_path, family):
    with Shards(tiny_checkpoint(family, tmp_path), blocks=2048, states=512) as shards:
        cache, sizes = shards.engines[0].runner.cache, shards.info.pool_blocks
        columns = [getattr(layer.memory, "memory", layer.memory).fill_(1) for layer in cache.layers.values()]
        before = psutil.Process().memory_info().rss
        discard = [pb.Blocks(group=pool, ids=range(size - 1, 0, -1)) for pool, size in enumerate(sizes)]
        shards.step(pb.StepRequest(discard=discard))
        returned = before - psutil.Process().memory_info().rss
    assert returned > 0.9 * sum(size * each for size, each in zip(sizes, shards.info.pool_block_bytes, strict=True))
    assert all(column[[0, -1]].eq(1).all() for column in columns)

"""How a launch divides free memory between the cache and what requests allocate."""

from shardline_common.modalities import IMAGE
from shardline_common.settings import ShardSettings
from shardline_shard.execution.runner import Capacity
from shardline_shard.models.interface import ModelSpec
from shardline_shard.parallel import Group
from shardline_shard.server import memory
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.memory_plan import MemoryPlan
from tests.harness import reference_ops
from tests.vision import tiny_vision_checkpoint

GIB = 2**30


def test_a_launch_gives_images_what_the_cache_leaves(tmp_path, monkeypatch):
    checkpoint = tiny_vision_checkpoint(tmp_path)
    monkeypatch.setattr(memory, "available_memory", lambda: GIB)

    def started(**flags):
        settings = ShardSettings(model_path=str(checkpoint), tokenizer_path="", speculate=0, **flags)
        engine = memory.start_engine(Assembly.load(settings, reference_ops(), Group()))
        cache = engine.runner.cache
        assert 0 < engine.encoders.output_room < GIB - cache.sizes[0] * cache.block_bytes[0]
        return engine.encoders.output_room

    assert started(max_batch_total_tokens=1024) > 2 * started()


def card_room(image_depth=0, tile_bytes=0, **flags):
    """For a model of width 4,096 that leaves 60 GiB of a card of 80."""
    settings = ShardSettings(model_path="", tokenizer_path="", **flags)
    images = {"modalities": (IMAGE,), "image_depth": image_depth, "tile_bytes": tile_bytes} if image_depth else {}
    spec = ModelSpec(model_type="", vocab_size=1000, width=4096, max_positions=None, caches=(), **images)
    capacity = Capacity(rows=4096, sequences=128, drafts=0, length=2**18)
    plan = MemoryPlan(settings=settings, spec=spec, capacity=capacity, itemsize=2, residual_width=4096, bank_bytes=0)
    return plan.on_gpu(free=60 * GIB, total=80 * GIB, free_on_host=100 * GIB)


def test_a_card_keeps_room_for_a_tower_for_a_step_of_images_and_for_what_a_stage_has_sent():
    text, images, step_bytes = card_room(), card_room(image_depth=4), 4096 * 4096 * 2
    assert text.cache - card_room(world_size=3, pipeline_parallel_size=3).cache == 2 * step_bytes
    assert text.cache - images.cache == images.towers + 3 * 4 * step_bytes
    assert images.encoder_outputs > 16 * 12_000 * 4 * 4096 * 2  # sixteen phone photos


def test_a_smaller_cache_leaves_more_to_towers_and_adapters_unless_other_models_share_the_card():
    whole = card_room(image_depth=1)
    capped = card_room(image_depth=1, max_cache_bytes=whole.cache - 8 * GIB)
    shared = card_room(image_depth=1, max_cache_bytes=capped.cache, models="models.toml")

    assert (capped.towers - whole.towers, capped.saved_modules - whole.saved_modules) == (4 * GIB, 4 * GIB)
    assert capped.encoder_outputs == whole.encoder_outputs  # They are in host memory.
    assert (shared.cache, shared.towers, shared.saved_modules) == (capped.cache, whole.towers, whole.saved_modules)


def test_a_tower_gets_room_for_its_largest_tile_up_to_a_third_of_what_is_free():
    towers = [card_room(image_depth=1, tile_bytes=size * GIB).towers for size in (1, 8, 40)]
    assert towers == [5 * GIB, 8 * GIB, 20 * GIB]

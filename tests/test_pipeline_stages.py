"""With `--pipeline-parallel-size`, every stage has a step to work on, and the answers are those of one shard."""

import asyncio
import threading
from collections import Counter, defaultdict
from functools import partial

import pytest
import torch

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.engine import Engine
from shardline_shard.execution.pools import arrange, leave_out
from shardline_shard.execution.runner import Runner
from shardline_shard.layers.cache import KeysAndValues
from shardline_shard.layers.routes import layer_number
from shardline_shard.models.dry_run import dry_run_load
from shardline_shard.models.stages import cut_stages
from shardline_shard.ops.interface import Heads
from tests.adapters import tiny_adapter
from tests.checkpoints import shared_checkpoint, tiny_checkpoint
from tests.comparison import random_prompts
from tests.embedders import describe_pooling
from tests.harness import Shards, cpu_ops, request
from tests.shard.execution.test_adapter_kinds import write_adapters
from tests.shard.models import test_gemma4_and_mistral3 as gemma4
from tests.shard.models.test_pooling import pool
from tests.speculators import add_prediction_head, nearby_model
from tests.test_combinations import STYLES, TinyModel
from tests.test_shard_counts import answers, quick
from tests.training.rig import fresh_bits, serve
from tests.vision import encoded, image_prompt, markup, picture
from tests.vision_families import tiny_family

DECODERS = ["gpt2", "gemma3_text", "glm_moe_dsa", "deepseek_v4", "nemotron_h", "qwen4_exp_text"]
"""Each has a kind of layer or cache that the others lack."""


def check(path, observe=answers, layouts=((2, 2),), **settings):
    """`layouts` has pairs of shards and stages."""
    settings["make_ops"] = partial(cpu_ops, torch.bfloat16)
    with Shards(path, **settings) as one:
        expected = observe(one)
    for ranks, stages in layouts:
        with Shards(path, ranks, pipeline_parallel_size=stages, **settings) as several:
            assert observe(several) == expected, f"on {ranks} shards in {stages} stages"
            assert several.info.fingerprint == one.info.fingerprint
            check_that_each_layer_is_in_one_stage(several.engines[:: ranks // stages])


def check_that_each_layer_is_in_one_stage(engines):
    holders = Counter()
    for engine in engines:
        model = engine.runner.model
        holders.update({layer_number(linear.parts[0].module) for linear in model.linears} - {-1})
        assert (model.head.weight is not None) == (model.embed.tokens.weight is not None) == (engine is engines[0])
        assert model.spec.absent_caches and not engine.runner.cache.layers.keys() & set(model.spec.absent_caches)
    assert set(holders.values()) == {1}


@pytest.mark.parametrize("family", quick(DECODERS, "nemotron_h"))
def test_families_with_and_without_an_adapter(tmp_path, family):
    path = shared_checkpoint(family)
    targets = {"target_modules": ["in_proj", "o_proj", "fc2_latent_proj"]} if family == "nemotron_h" else {}
    adapter = tiny_adapter(path, tmp_path / "adapter", **targets)

    def observe(shards):
        shards.load_adapter(1, adapter)
        base, adapted = answers(shards), answers(shards, adapter_slot=1)
        assert adapted != base
        return base, adapted

    check(path, observe, max_loaded_adapters=1)


def test_routed_experts_with_stages_of_several_shards_that_have_whole_experts(tmp_path):
    path = tiny_checkpoint("qwen3_moe", tmp_path, num_hidden_layers=3)  # The first layer has no experts.

    def observe(shards):
        (answer,) = shards.generate([request(random_prompts(70)[0], 3, routes_from=0)], chunk=65)
        routes = b"".join(generation.routes.experts for generation in answer.generations)
        assert len(routes) == 72 * 3 * 3 and any(routes)
        return answer.content, routes

    check(path, observe, [(3, 3), (4, 2)], enable_expert_parallel=True)


@pytest.mark.long
def test_an_adapters_own_tables_and_norms(tmp_path):
    path, saved = shared_checkpoint("llama"), ["embed_tokens", "lm_head", "input_layernorm", "norm"]
    (adapter,) = write_adapters(path, tmp_path, {"saved": {"target_modules": ["q_proj"], "modules_to_save": saved}})

    def observe(shards):
        shards.load_adapter(1, adapter)
        return answers(shards, adapter_slot=1)

    check(path, observe, max_loaded_adapters=1)


@pytest.mark.parametrize(
    ("kind", "speculator"),
    [
        ("vision", "default"),
        pytest.param("decoder", "draft", marks=pytest.mark.long),
        pytest.param("decoder", "medusa", marks=pytest.mark.long),
    ],
)
def test_images_grammars_and_drafts(tmp_path, kind, speculator):
    model = TinyModel(kind, tmp_path)

    def observe(shards):
        found = shards.generate([model.request(speculator, style) for style in STYLES], chunk=9)
        assert any(answer.drafts_accepted for answer in found)
        return [answer.content for answer in found]

    check(model.path, observe, [(4, 2)], speculate=3, **model.settings(speculator))


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3", "qwen4-moe"])
def test_later_stages_see_the_positions_features_and_spans_of_images(tmp_path, family):
    tiny_family(family, tmp_path)
    prompt = image_prompt(tmp_path, f"EF{markup(encoded(picture()))}EFG")
    spans = [pb.Span(start=image.start, length=image.length) for image in prompt.media if family == "gemma3"]

    def observe(shards):
        (answer,) = shards.generate([request(prompt.token_ids, 3, media=prompt.media, spans=spans, top_n=3)])
        assert len(answer.ids) == 3
        return answer.content

    check(tmp_path, observe)


@pytest.mark.long
def test_gemma4_and_an_embedding_model(tmp_path):
    check(gemma4.checkpoint("experts", tmp_path / "experts"))
    with pytest.raises(LaunchError, match="reads an embedding of its own"):
        cut_stages(dry_run(gemma4.checkpoint("small", tmp_path / "small")), 2)
    path = tiny_checkpoint("qwen3", tmp_path / "embedder")
    describe_pooling(path, "mean")
    check(path, lambda shards: [vector.tobytes() for vector in pool(shards, random_prompts(70, 5))])


def dry_run(path):
    return dry_run_load(ShardSettings(model_path=str(path), tokenizer_path="")).model


def test_the_first_stage_has_fewer_layers_for_its_output_head(tmp_path):
    model = dry_run(tiny_checkpoint("llama", tmp_path, num_hidden_layers=7, vocab_size=2048))
    first, second, third = (len(stage.blocks) for stage in cut_stages(model, 3))
    assert first < min(second, third) and abs(second - third) <= 1 and first + second + third == 7


@pytest.mark.parametrize(
    ("family", "stages", "message"),
    [
        ("t5", 2, "only decoder-only models have stages"),
        ("llama", 3, "room for at most 2 stages"),
        ("glm_moe_dsa", 3, "room for at most 2 stages"),  # Its third layer uses the second's indexer.
        ("gpt_neox", 2, "needs a native family, and gpt_neox is not one"),
    ],
)
def test_refusals(family, stages, message):
    with pytest.raises(LaunchError, match=message):
        Shards(shared_checkpoint(family), stages, pipeline_parallel_size=stages)


def test_a_stage_needs_memory_only_for_its_own_layers_of_a_pool_with_windows():
    specs = [KeysAndValues(Heads(1, 1, 16), None if index % 6 == 5 else 64) for index in range(48)]
    pools = arrange(specs)
    assert len(pools[0].columns()) == 8
    leave_out(pools, specs[:12] + specs[24:])
    assert len(pools[0].columns()) == 2


async def complete_all(rig, prompts, **fields):
    reply = await rig.complete(prompts, **fields)
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]]


@pytest.mark.parametrize(
    ("prompts", "rows"), [(random_prompts(*[4] * 6), 2), (random_prompts(480), 24)], ids=["decodes", "one prompt"]
)
async def test_all_stages_work_on_different_steps_at_once(tmp_path, monkeypatch, prompts, rows):
    """No stage may run its layers until the next is about to run the step before, and so on to the last stage."""
    stages, moments = 3, range(10, 18)
    barriers = {moment: threading.Barrier(stages, timeout=30) for moment in moments}
    steps, met = {}, defaultdict(list)
    launch, forward = Engine.launch, Runner.forward

    def noting_launch(engine, message):
        steps[engine.runner] = message.step, engine.group.pipeline.stage
        return launch(engine, message)

    def meeting_forward(runner, chunks, *arguments):
        step, stage = steps[runner]
        if step + stage in moments:
            barriers[step + stage].wait()
            met[step + stage].append((step, sum(len(chunk.token_ids) for chunk in chunks)))
        return forward(runner, chunks, *arguments)

    path = tiny_checkpoint("llama", tmp_path / "model", num_hidden_layers=stages)
    flags = {"max_batch_prefill_tokens": 24, "max_total_tokens": 512}
    async with serve(path, tmp_path, **flags) as rig:
        expected = await complete_all(rig, prompts, max_tokens=12)
    async with serve(path, tmp_path, ranks=stages, pipeline_parallel_size=stages, **flags) as rig:
        monkeypatch.setattr(Engine, "launch", noting_launch)
        monkeypatch.setattr(Runner, "forward", meeting_forward)
        assert await complete_all(rig, prompts, max_tokens=12) == expected
    for moment in moments:
        assert sorted(met[moment]) == [(moment - 2, rows), (moment - 1, rows), (moment, rows)]


@pytest.mark.long
async def test_a_mixed_load_with_a_prediction_head_and_too_small_a_cache(tmp_path):
    """Sequences are preempted, stopped and forked while their rows are in the pipeline."""
    path = tiny_checkpoint("qwen3_5_text", tmp_path / "model")
    add_prediction_head(path, like=1)
    grammar = {"structured_outputs": {"regex": "[a-e]{30}"}, "ignore_eos": False}
    bodies = [
        {"max_tokens": 60, "logit_bias": {"40": 30}},
        {"max_tokens": 60, "temperature": 1, "seed": 3, "n": 2, "frequency_penalty": 1},
        {"max_tokens": 60, "logit_bias": {"100": 4, "101": 4}, "stop": ["a", "b", "c"]},
        {"max_tokens": 40, **grammar},
        {"max_tokens": 0, "echo": True},
        {"max_tokens": 6, "n": 2, "use_beam_search": True},
        {"max_tokens": 60, "echo": True},
    ]
    prompts = random_prompts(30, 45, 9, 20, 70, 12, 50)
    flags = {"speculate": 3, "max_batch_prefill_tokens": 32, "max_total_tokens": 128}

    async def run(rig):
        calls = (complete_all(rig, prompt, **body) for prompt, body in zip(prompts, bodies, strict=True))
        return await asyncio.gather(*calls)

    async with serve(path, tmp_path, **flags) as rig:
        expected = await run(rig)
    flags |= {"pipeline_parallel_size": 2, "steps_in_flight": 3, "max_batch_total_tokens": 320}
    async with serve(path, tmp_path, ranks=2, **flags) as rig:
        scheduler, plans = rig.service.load.scheduler, []
        plan = scheduler.plan
        scheduler.plan = lambda: plans.append(plan()) or plans[-1]
        assert rig.service.info.speculator == "mtp"
        assert await run(rig) == expected
    assert any(each.preempted for each in plans if each)


@pytest.mark.long
async def test_a_weight_update_sleep_and_a_restart_on_two_nodes(tmp_path):
    path = shared_checkpoint("deepseek_v3")
    trained = nearby_model(path, tmp_path / "trained")
    expected = await fresh_bits(trained, tmp_path)
    flags = {"pipeline_parallel_size": 2, "enable_expert_parallel": True}
    async with serve(path, tmp_path, ranks=4, nodes=2, **flags) as rig:
        assert await rig.bits() != expected
        await rig.ok("/update_weights_from_disk", {"model_path": str(trained)})
        assert await rig.bits() == expected
        await rig.ok("/sleep")
        await rig.ok("/wake_up")
        assert await rig.bits() == expected
        rig.launches[-1].kill()
        assert await rig.bits() == expected
        assert len(rig.launches) == 2

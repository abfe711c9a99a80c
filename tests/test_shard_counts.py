"""The promise: any number of shards gives the ids and logprobs of one, to the last bit."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline_shard.models.loader import Loader
from shardline_shard.ops.cpu import transport
from shardline_shard.ops.cpu.native import Type
from tests.adapters import tiny_adapter
from tests.checkpoints import NATIVE, edit_tensors, shared_checkpoint, tiny_checkpoint
from tests.comparison import ask, random_prompts
from tests.embedders import tiny_embedder
from tests.gguf_files import write_llama, write_mixtral
from tests.harness import Shards, cpu_ops, request
from tests.shard.execution.test_adapter_kinds import write_adapters
from tests.shard.models import test_gemma4_and_mistral3 as gemma4
from tests.shard.models import test_whisper as whisper
from tests.shard.models.test_pooling import pool
from tests.shard.weights.makers import VARIANTS, assemble, gpt_oss_in_mxfp4
from tests.shard.weights.test_gguf import directory_of
from tests.speculators import add_prediction_head
from tests.speech import StockWhisper, shared_whisper, tones
from tests.vision import encoded, image_prompt, markup, picture, tiny_vision_checkpoint

# The first step is too large for a captured graph, and the later ones are replayed.
PROMPTS = random_prompts(70, 5)
ON_EVERY_COUNT = ("llama", "deepseek_v3", "nemotron_h")
"""The other cases run on three shards, where little divides evenly."""


def answers(shards, prompts=PROMPTS, **fields):
    found = ask(shards, prompts, 3, top_n=3, prefill=True, **fields)
    assert [len(answer.logprobs) for answer in found] == [3, 3]
    return [answer.content for answer in found]


def count_weights(shards):
    return sum(linear.shape[0] * linear.shape[1] for linear in shards.engines[-1].runner.model.linears)


def check(path, observe=answers, counts=(3,), **settings):
    settings["make_ops"] = partial(cpu_ops, torch.bfloat16)
    with Shards(path, **settings) as one:
        expected = observe(one)
    for linear in one.engines[0].runner.model.linears:
        for part in linear.parts:
            assert sum(map(len, part.unsharded)) == sum(map(len, part.outputs)), f"{part} needs `unsharded_outputs`"
    for ranks in counts:
        with Shards(path, ranks, **settings) as several:
            assert count_weights(several) < 0.75 * count_weights(one)
            assert observe(several) == expected, f"on {ranks} shards"
            assert several.info.fingerprint == one.info.fingerprint


def quick(names, *chosen):
    return [name if name in chosen else pytest.param(name, marks=pytest.mark.long) for name in names]


@pytest.mark.parametrize("family", quick(NATIVE, *ON_EVERY_COUNT))
def test_every_family_with_and_without_an_adapter(tmp_path, family):
    path = shared_checkpoint(family)
    # PEFT refuses to adapt some of Mamba's layers.
    targets = {"target_modules": ["in_proj", "o_proj", "fc2_latent_proj"]} if family == "nemotron_h" else {}
    adapter = tiny_adapter(path, tmp_path / "adapter", **targets)

    def observe(shards):
        shards.load_adapter(1, adapter)
        base, adapted = answers(shards), answers(shards, adapter_slot=1)
        assert adapted != base
        return base, adapted

    check(path, observe, (2, 3, 4) if family in ON_EVERY_COUNT else (3,), max_loaded_adapters=1)


def test_shards_that_share_no_memory_as_on_several_nodes(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(transport, "SHARED_MEMORY", tmp_path / "missing")
    with caplog.at_level("INFO"):
        check(shared_checkpoint("qwen3_moe"))
    assert "gather over the network" in caplog.text


def test_partial_sums_would_give_other_bits(monkeypatch):
    monkeypatch.setattr(Loader, "splits_only_outputs", False)
    monkeypatch.setattr(Loader, "can_capture", False)
    with pytest.raises(AssertionError, match="on 2 shards"):
        check(shared_checkpoint("llama"), counts=[2])


@pytest.mark.parametrize("shape", quick(gemma4.SHAPES))
def test_gemma4_and_ministral3(tmp_path, shape):
    check(gemma4.checkpoint(shape, tmp_path))


@pytest.mark.parametrize("variant", quick(VARIANTS, "gptq-v1-int4-act-order"))
def test_quantized_checkpoints(tmp_path, variant):
    prompt, _ = assemble(variant, tmp_path)
    heads = json.loads((tmp_path / "config.json").read_text())["num_attention_heads"]
    check(tmp_path, partial(answers, prompts=[prompt[:20], prompt[:3]]), counts=[min(heads, 3)])


@pytest.mark.parametrize("quantize", quick(["int8", "int4", "fp8"], "int4"))
def test_quantizing_on_load(quantize):
    check(shared_checkpoint("qwen3_moe"), quantize=quantize)


@pytest.mark.long
def test_gguf_and_mxfp4(tmp_path):
    check(directory_of(write_llama(tmp_path / "model.gguf", ("Q8_0", "Q4_K", "Q6_K", "Q4_0", "Q2_K"))))
    check(directory_of(write_mixtral(tmp_path / "experts.gguf", ("IQ3_S", "IQ1_S", "Q2_K", "IQ2_XXS"))))
    gpt_oss_in_mxfp4(tmp_path / "mxfp4")
    check(tmp_path / "mxfp4", counts=[4])


@pytest.mark.parametrize(("tiny_values", "packed_as"), [(18, Type.BF12), (90, Type.BF16)])
def test_the_whole_matrix_decides_how_its_slices_are_packed(tmp_path, tiny_values, packed_as):
    """By itself, the first slice has too many tiny values for 12 bits in both cases, and the last in neither."""

    def with_tiny_values(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"][0, :tiny_values] *= 1e-7
        return tensors

    def observe(shards):
        assert {engine.runner.model.blocks[0].mlp.down.linear.weight.type for engine in shards.engines} == {packed_as}
        return answers(shards)

    edit_tensors(tiny_checkpoint("llama", tmp_path), with_tiny_values)
    check(tmp_path, observe)


@pytest.mark.parametrize("family", quick(["bert", "mpnet"], "bert"))
def test_encoders(tmp_path, family):
    tiny_embedder(family, tmp_path)
    check(tmp_path, lambda shards: [vector.tobytes() for vector in pool(shards, PROMPTS)])


@pytest.mark.long
def test_an_adapters_own_rows_of_the_head_are_packed_as_on_one_shard(tmp_path):
    """The first shard's rows by themselves have too many tiny values for 12 bits, and the last one's have none."""
    path, trained_tokens = shared_checkpoint("llama"), {"lm_head": [7, 250]}
    kinds = {"saved": {"modules_to_save": ["lm_head"]}, "tokens": {"trainable_token_indices": trained_tokens}}
    adapters = write_adapters(path, tmp_path, {name: {"target_modules": ["q_proj"]} | kinds[name] for name in kinds})
    for adapter in adapters:
        tensors = {name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
        for name in tensors:
            if "lm_head" in name:
                tensors[name][0, :70] *= 1e-7
        save_file(tensors, adapter / "adapter_model.safetensors")

    def observe(shards):
        for slot, adapter in enumerate(adapters, 1):
            shards.load_adapter(slot, adapter)
        for engine in shards.engines:
            saved, tokens = (layers.head for layers in engine.runner.model.adapter_layers[1:])
            assert saved.weight.type == Type.BF16
            assert tokens.token_rows is None or tokens.token_rows.type == Type.BF16
        return [answers(shards, adapter_slot=slot) for slot in (1, 2)]

    check(path, observe, max_loaded_adapters=2)


@pytest.mark.long
def test_whisper():
    media = whisper.window(StockWhisper(shared_whisper()).features(tones(2, 0)))

    def observe(shards):
        (answer,) = shards.generate([request(whisper.PROMPT, 3, media=media, top_n=3)])
        assert len(answer.ids) == 3
        return answer.content

    check(shared_whisper(), observe)


@pytest.mark.long
def test_images(tmp_path):
    path = tiny_vision_checkpoint(tmp_path)
    prompt = image_prompt(path, markup(encoded(picture())))

    def observe(shards):
        (answer,) = shards.generate([request(prompt.token_ids, 3, media=prompt.media, top_n=3)])
        assert len(answer.ids) == 3
        return answer.content

    check(path, observe)


@pytest.mark.long
@pytest.mark.parametrize("speculator", ["ngram", "mtp"])
def test_drafts(tmp_path, speculator):
    path = tiny_checkpoint("qwen3_5_text", tmp_path)
    if speculator == "mtp":
        add_prediction_head(path, like=1)

    def observe(shards):
        assert shards.info.speculator == speculator
        (answer,) = shards.generate([request([40] * 9, 12, logit_bias={40: 9.0}, top_n=2, raw=True)])
        assert answer.drafts_accepted
        return answer.content

    check(path, observe, speculate=3)

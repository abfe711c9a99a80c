"""New weights in a running model give the bits of a model that was loaded from them."""

import functools
import itertools
import shutil

import pytest
import torch

from shardline_common.identity import CheckpointIdentity
from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.models.reload import prepare_reload
from shardline_shard.speculation import self_draft
from tests.adapters import tiny_adapter
from tests.checkpoints import NATIVE, edit_config, edit_tensors, shared_checkpoint, tiny_checkpoint
from tests.comparison import ask
from tests.embedders import describe_pooling, tiny_embedder
from tests.harness import Shards, cpu_ops, reference_ops, request
from tests.shard.models.test_gemma4_and_mistral3 import SHAPES, checkpoint
from tests.shard.models.test_pooling import pool, triton_ops, write_logit_score
from tests.shard.weights.makers import VARIANTS, assemble
from tests.speculators import add_prediction_head
from tests.vision import encoded, image_prompt, markup, picture, tiny_vision_checkpoint

BFLOAT16 = {"dtype": "bfloat16", "make_ops": functools.partial(cpu_ops, torch.bfloat16)}
PROMPTS = [list(range(5, 24)), [40, 7, 61]]
DOWN = "model.layers.1.mlp.down_proj.weight"


def answers(shards, **fields):
    found = ask(shards, PROMPTS, 4, top_n=2, **fields)
    assert all(len(answer.ids) == 4 for answer in found)
    return [answer.content for answer in found]


def prepare(shards, path, *, make_ops=None, **settings):
    defaults = {"tokenizer_path": "", "speculate": 0, "dtype": "float32", "world_size": len(shards.engines)}

    def on_rank(engine):
        own = ShardSettings(model_path=str(path), rank=engine.group.rank, **(defaults | settings))
        return prepare_reload(engine.runner.model, engine.runner.ops, engine.group, own)

    return shards.on_every_rank(on_rank, shards.engines)


def reload(shards, path, **settings):
    """Return whether the captures stayed valid on every rank."""
    valid = [prepared.apply() for prepared in prepare(shards, path, **settings)]
    if not all(valid):
        for engine in shards.engines:
            engine.runner.drop_captures()
    return all(valid)


def edited_copy(path, directory, edit):
    shutil.copytree(path, directory, dirs_exist_ok=True)
    edit_tensors(directory, edit)
    return directory


def trained(tensors):
    """Change every value. Integers and narrow floats are quantized weights, whose rows are rotated instead."""
    generator, changed = torch.Generator().manual_seed(1), {}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            changed[name] = (tensor * (0.8 + 0.4 * torch.rand(tensor.shape, generator=generator))).to(tensor.dtype)
        elif tensor.ndim == 2:
            changed[name] = tensor.view(torch.uint8).roll(1, dims=0).view(tensor.dtype)
        else:
            changed[name] = tensor
    return changed


def check_reload(old, new, ranks=1, *, keeps_buffers=True, answers=answers, **settings):
    """Go to the new weights and back, through the steps that were captured on the old ones."""
    with Shards(new, ranks, **settings) as fresh:
        expected = answers(fresh)
    with Shards(old, ranks, **settings) as shards:
        ops, captured = shards.engines[0].runner.ops, []
        capture = ops.capture
        ops.capture = lambda run: captured.append(run) or capture(run)
        before = answers(shards)
        captures_before = len(captured)
        assert before != expected
        if shards.engines[0].runner.model.spec.capturable and ops.name == "cpu":
            assert captures_before

        assert reload(shards, new, **settings) == keeps_buffers
        assert answers(shards) == expected
        assert len(captured) == captures_before * (1 if keeps_buffers else 2)
        reload(shards, old, **settings)
        assert answers(shards) == before


def on_one_and_two_ranks(names, quick):
    """Every name with both rank counts. The pairs that are not in `quick` are long tests."""
    cases = itertools.product(names, (1, 2))
    return [pytest.param(*case, marks=() if case in quick.items() else pytest.mark.long) for case in cases]


QUICK_FAMILIES = {"llama": 2, "gpt_oss": 1, "deepseek_v3": 1, "nemotron_h": 1}


@pytest.mark.parametrize(("family", "ranks"), on_one_and_two_ranks(NATIVE, QUICK_FAMILIES))
def test_every_family(tmp_path, family, ranks):
    old = shared_checkpoint(family)
    check_reload(old, edited_copy(old, tmp_path, trained), ranks)


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("qwen2", 1, BFLOAT16),
        ("mixtral", 1, {"quantize": "int4"}),
        pytest.param("lfm2_moe", 2, {"quantize": "int8"}, marks=pytest.mark.long),
        ("qwen3_moe", 1, {"quantize": "fp8", "make_ops": reference_ops}),
        pytest.param("mixtral", 1, {"quantize": "int4", "make_ops": triton_ops}, marks=pytest.mark.long),
    ],
)
def test_narrow_types(tmp_path, family, ranks, settings):
    old = shared_checkpoint(family)
    check_reload(old, edited_copy(old, tmp_path, trained), ranks, **settings)


QUICK_VARIANTS = {"gptq-v1-int4-act-order": 1, "ct-mixed": 1}


@pytest.mark.parametrize(("variant", "ranks"), on_one_and_two_ranks(VARIANTS, QUICK_VARIANTS))
def test_quantized_checkpoints(tmp_path, variant, ranks):
    assemble(variant, tmp_path / "old")
    new = edited_copy(tmp_path / "old", tmp_path / "new", trained)
    # In ct-mixed an unquantized matrix is held as float16, in which its trained values no longer fit.
    check_reload(tmp_path / "old", new, ranks, keeps_buffers=variant != "ct-mixed")


@pytest.mark.parametrize(("tiny_values", "keeps_buffers"), [(12, True), (500, False)])
def test_values_that_do_not_fit_in_12_bits(tmp_path, tiny_values, keeps_buffers):
    def shrink(tensors):
        tensors[DOWN].view(-1)[::17][:tiny_values] = 1e-20
        return tensors

    old = shared_checkpoint("llama")
    check_reload(old, edited_copy(old, tmp_path, shrink), keeps_buffers=keeps_buffers, **BFLOAT16)


@pytest.mark.parametrize("stays_tied", [True, False])
def test_a_tied_head_that_the_new_checkpoint_stores(tmp_path, stays_tied):
    def with_head(tensors):
        tensors = trained(tensors)
        embedding = tensors["model.embed_tokens.weight"]
        return tensors | {"lm_head.weight": embedding.clone() if stays_tied else embedding.flip(0)}

    old = shared_checkpoint("qwen2")
    check_reload(old, edited_copy(old, tmp_path, with_head), keeps_buffers=stays_tied)


def test_experts_may_come_in_another_layout(tmp_path):
    """As a trainer has them in memory."""

    def stacked(tensors):
        tensors, module = trained(tensors), "model.layers.1.mlp.experts"
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{expert}.{name}_proj.weight") for expert in range(6)])
            for name in ("gate", "up", "down")
        )
        return tensors | {f"{module}.gate_up_proj": torch.cat([gate, up], dim=1), f"{module}.down_proj": down}

    old = shared_checkpoint("qwen3_moe")
    check_reload(old, edited_copy(old, tmp_path, stacked))


@pytest.mark.parametrize(("shape", "ranks"), on_one_and_two_ranks(SHAPES, {"small": 1}))
def test_gemma4_whose_norms_and_scales_are_derived_at_load(tmp_path, shape, ranks):
    old = checkpoint(shape, tmp_path / "old")
    check_reload(old, edited_copy(old, tmp_path / "new", trained), ranks)


def test_a_vision_tower(tmp_path):
    def with_tower_trained(tensors):
        return tensors | trained({name: tensor for name, tensor in tensors.items() if "vision_model" in name})

    def describe(shards):
        return shards.generate([request(prompt.token_ids, 3, media=prompt.media)])[0].content

    old = tiny_vision_checkpoint(tmp_path / "old")
    prompt = image_prompt(old, markup(encoded(picture())))
    check_reload(old, edited_copy(old, tmp_path / "new", with_tower_trained), answers=describe)


@pytest.mark.parametrize("kind", ["classifier", "logit score", pytest.param("embedder", marks=pytest.mark.long)])
def test_pooling_heads(tmp_path, kind):
    def vectors(shards):
        return [vector.tobytes() for vector in pool(shards, PROMPTS)]

    old = tmp_path / "old"
    if kind == "logit score":
        write_logit_score(tiny_checkpoint("qwen3", old))
    else:
        tiny_embedder("bert", old, reranks=kind == "classifier")
    if kind == "embedder":
        describe_pooling(old, "mean", "Normalize")
    check_reload(old, edited_copy(old, tmp_path / "new", trained), answers=vectors)


def answers_and_drafts(shards):
    found = ask(shards, PROMPTS, 12)
    return [(answer.content, answer.drafts_accepted) for answer in found]


def test_the_self_draft_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(self_draft, "MIN_WEIGHTS", 0)
    old, new = shared_checkpoint("llama"), tiny_checkpoint("llama", tmp_path, seed=1)
    with Shards(new, speculate=3) as fresh, Shards(old, speculate=3) as shards:
        assert shards.info.speculator == "self"
        answers(shards)
        assert reload(shards, new, speculate=3)
        expected = answers_and_drafts(fresh)
        assert answers_and_drafts(shards) == expected
        assert all(accepted for _, accepted in expected)


@pytest.mark.long
def test_the_mtp_head_is_replaced_or_else_kept(tmp_path, caplog):
    def join_matrix(shards):
        (derived,) = shards.engines[0].runner.model.derived
        return derived.model.from_state(torch.eye(96)).tolist()

    headless = shared_checkpoint("glm4_moe")
    old = add_prediction_head(shutil.copytree(headless, tmp_path / "old"), like=1)
    new = edited_copy(old, tmp_path / "new", trained)
    with Shards(new, 2, speculate=3) as fresh, Shards(old, 2, speculate=3) as shards:
        before = answers(shards)
        assert join_matrix(shards) != join_matrix(fresh)
        assert reload(shards, new, speculate=3)
        assert (answers(shards), join_matrix(shards)) == (answers(fresh), join_matrix(fresh))
        assert reload(shards, headless, speculate=3)
        assert (answers(shards), join_matrix(shards)) == (before, join_matrix(fresh))
    assert "Only prompt lookup will draft" in caplog.text


def test_a_loaded_adapter_applies_to_the_new_weights(tmp_path):
    old = shared_checkpoint("llama")
    new, adapter = edited_copy(old, tmp_path / "new", trained), tiny_adapter(old, tmp_path / "adapter")
    with Shards(new, max_loaded_adapters=1) as fresh, Shards(old, max_loaded_adapters=1) as shards:
        fresh.load_adapter(1, adapter)
        shards.load_adapter(1, adapter)
        answers(shards, adapter_slot=1)
        assert reload(shards, new)
        assert answers(shards, adapter_slot=1) == answers(fresh, adapter_slot=1) != answers(fresh)


def test_a_model_on_the_transformers_back_end_is_refused():
    path = shared_checkpoint("olmo2")
    with Shards(path) as shards, pytest.raises(LaunchError, match="Only native models"):
        prepare(shards, path)


def without(name):
    return lambda path: edit_tensors(path, lambda tensors: {key: tensors[key] for key in tensors.keys() - {name}})


def with_tensor(name, *shape):
    return lambda path: edit_tensors(path, lambda tensors: tensors | {name: torch.ones(shape)})


@pytest.fixture(scope="module")
def llama():
    with Shards(shared_checkpoint("llama")) as shards:
        yield shards


def cut_off(path):
    file = path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without(DOWN), "no tensor `model.layers.1.mlp.down_proj"),
        (with_tensor(DOWN, 96, 64), r"has shape \[96, 64\]"),
        (with_tensor("model.layers.1.mlp.down_proj.bias", 5), r"bias` has shape \[5\]"),
        (with_tensor("model.layers.1.input_layernorm.weight", 95), r"from torch.float32 \[96\] to torch.float32 \[95"),
        (with_tensor("model.extra.weight", 3), "does not use: `model.extra.weight`"),
        (cut_off, "Cannot read"),
        (lambda path: (path / "model.safetensors").unlink(), "has no weights"),
        (lambda path: edit_config(path, rms_norm_eps=0.1), "eps would change from 1e-06 to 0.1"),
        (lambda path: edit_config(path, model_type="olmo2"), "has the model type olmo2"),
        (lambda path: tiny_checkpoint("llama", path, num_hidden_layers=3), "would change from 2 to 3"),
        (lambda path: tiny_checkpoint("llama", path, intermediate_size=64), "would change from 256 to 128"),
        (lambda path: tiny_checkpoint("llama", path, dtype=torch.bfloat16), "would be served in torch.bfloat16"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(llama, tmp_path, spoil, message):
    old = shared_checkpoint("llama")
    spoil(edited_copy(old, tmp_path, trained))
    before = answers(llama)
    with pytest.raises(LaunchError, match=message):
        prepare(llama, tmp_path, dtype="auto")
    assert answers(llama) == before


def test_nothing_changes_before_apply_and_the_identity_follows(tmp_path):
    old = shared_checkpoint("llama")
    new = edited_copy(old, tmp_path, trained)
    with Shards(old) as shards:
        model, before = shards.engines[0].runner.model, answers(shards)
        (prepared,) = prepare(shards, new)
        edit_tensors(new, trained)
        with pytest.raises(LaunchError, match=r"model\.safetensors has changed"):
            prepared.apply()
        assert answers(shards) == before
        assert model.identity.digest == CheckpointIdentity(old).digest
        reload(shards, new)
        assert model.identity.digest == CheckpointIdentity(new).digest != CheckpointIdentity(old).digest

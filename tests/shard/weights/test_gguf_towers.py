"""Tiny random vision models as llama.cpp converts them, against transformers on their checkpoints."""

import json
import logging
import shutil

import pytest

from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.directory import write_directory
from tests import llama_cpp, vision
from tests.checkpoints import edit_config, edit_tensors
from tests.gguf_files import rewritten
from tests.harness import Shards
from tests.shard.models.test_vision_families import ask, assert_like_stock, serving
from tests.shard.weights.test_gguf_architectures import prepared
from tests.vision_families import tiny_family

pytestmark = pytest.mark.long

FILES, TEXT = [vision.encoded(vision.picture(0, (47, 37)))], "What is {} of?"
BREAKS = ["[IMG_BREAK]", "[IMG_END]"]
QWEN = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", *BREAKS]
GEMMA4 = ["<|image|>", "<|image>", "<image|>", *BREAKS]
TOKENS = {  # In a file, the marks of `vision_families` must have their published names.
    **dict.fromkeys(("qwen2.5-vl", "qwen3-vl", "qwen3.5", "qwen4-moe"), QWEN),
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>", *BREAKS],
    **dict.fromkeys(("gemma4", "gemma4-e", "gemma4-12b"), GEMMA4),
    "mistral3": ["[IMG]", "<start>", "<end>", *BREAKS],
}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2], "do_normalize": True}


def edit_section(path, section, **changes):
    edit_config(path, **{section: json.loads((path / "config.json").read_text())[section] | changes})


def write_family(family, path):
    """Give the checkpoint the published values of the settings for which GGUF has no key."""
    tiny_family(family, path)
    preprocessor, options = COLOURS.copy(), {}
    if family == "qwen2.5-vl":
        edit_section(path, "vision_config", window_size=112)
    elif family == "qwen4-moe":
        edit_section(path, "text_config", output_gate_type="sigmoid")
        edit_section(path, "text_config", layer_types=["linear_attention", "full_attention", "linear_attention"])
        options = {"architecture": "Qwen4ExpForConditionalGeneration", "as_written": True}
    elif family == "gemma3":
        edit_section(path, "text_config", query_pre_attn_scalar=16, layer_types=["sliding_attention"] * 2)
        preprocessor["image_seq_length"] = 16
        nested = "vision_tower.", "vision_tower.vision_model."
        edit_tensors(path, lambda tensors: {name.replace(*nested): tensor for name, tensor in tensors.items()})
    elif family.startswith("gemma4"):
        preprocessor["max_soft_tokens"] = 280
        edit_section(path, "text_config", sliding_window=300)
    if family == "gemma4-12b":
        edit_section(path, "text_config", moe_intermediate_size=None)
        edit_config(path, audio_config={"audio_embed_dim": 32})
    file = path / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | preprocessor))
    llama_cpp.conversion_options(path, tokens=TOKENS[family], **options)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    home = tmp_path_factory.mktemp("towers")
    for family in TOKENS:
        write_family(family, home / family)
    tokenizer = json.loads((vision.tiny_vision_checkpoint(home / "idefics3") / "tokenizer.json").read_text())
    edit_section(home / "idefics3", "text_config", architectures=["VLlama3ForCausalLM"])
    llama_cpp.conversion_options(home / "idefics3", tokens=[each["content"] for each in tokenizer["added_tokens"][3:]])
    llama_cpp.convert_tiny(list(home.iterdir()), "F32")
    return home


@pytest.mark.parametrize("family", TOKENS)
async def test_a_model_with_its_mmproj_answers_as_its_checkpoint_does(converted, family):
    async with serving(prepared(converted / family / "F32.gguf"), rows=400) as service:
        result = await ask(service, TEXT, FILES, count=3)
    assert_like_stock(family, converted / family, TEXT, FILES, result)


@pytest.mark.parametrize("swapped", [False, True])
async def test_idefics3_also_with_the_swapped_names_of_early_files(converted, swapped, tmp_path):
    path, names = converted / "idefics3", {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    renamed = lambda name: ".".join(names.get(part, part) if swapped else part for part in name.split("."))  # noqa: E731
    rewritten(path / "mmproj-F32.gguf", tmp_path / "mmproj-F32.gguf", lambda name, data: (renamed(name), data, None))
    async with serving(prepared(shutil.copy(path / "F32.gguf", tmp_path / "m.gguf"))) as service:
        result = await ask(service, TEXT, FILES, count=3)

    prompt, ids, logprobs = vision.stock_answer(path, TEXT.format("<image>"), FILES, 3)
    assert list(result.prompt.token_ids) == prompt
    assert [token.id for token in result.answers[0].tokens] == ids
    assert [token.logprob for token in result.answers[0].tokens] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "metadata", "cause"),
    [
        ("gemma3", {"clip.vision.feature_layer": 1}, "`clip.vision.feature_layer` = 1, but that setting is not"),
        ("gemma3", {"clip.vision.projection_dim": 7}, "the width of the text model"),
        ("gemma3", {"clip.vision.block_count": 1}, "the number of layers that have tensors"),
        ("mistral3", {}, "is not the tower of a"),
    ],
)
def test_a_tower_that_does_not_fit_is_named_and_left_out(converted, model, metadata, cause, tmp_path, caplog):
    tower = rewritten(converted / "gemma3" / "mmproj-F32.gguf", tmp_path / "mmproj.gguf", metadata=metadata)
    with caplog.at_level(logging.WARNING):
        directory = write_directory([converted / model / "F32.gguf"], tmp_path / "prepared", tower=tower)
    assert cause in caplog.text
    assert not (directory / tower.name).exists()


def test_an_unknown_tensor_of_a_tower_is_refused(converted, tmp_path):
    def rename(name, data):
        return name.replace("v.post_ln", "v.sideways"), data, None

    tower = rewritten(converted / "gemma3" / "mmproj-F32.gguf", tmp_path / "mmproj.gguf", rename)
    with pytest.raises(LaunchError, match=r"`v\.sideways\.\w+`, which is unknown in the tower of gemma3"):
        Shards(write_directory([converted / "gemma3" / "F32.gguf"], tmp_path / "prepared", tower=tower))

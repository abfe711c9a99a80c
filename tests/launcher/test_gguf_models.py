"""Finding a GGUF model, making a checkpoint of its metadata, and refusing what is broken."""

import base64
import json
import os
import random
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from tokenizers import Tokenizer

from shardline_common.gguf_files import read_header
from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options
from shardline_launcher.commands.cli import main
from shardline_launcher.prepare import checks
from shardline_launcher.prepare.gguf.directory import write_directory
from shardline_launcher.prepare.gguf.files import choose_files, choose_head, choose_tower
from shardline_launcher.prepare.gguf.tokenizer import GgufTokenizer
from shardline_shard.weights.checkpoint import Checkpoint
from tests import llama_cpp
from tests.gguf_files import METADATA, write_llama
from tests.launcher.hub import using_hub
from tests.server import clean_environment

COMMIT = "a" * 40
SPLIT = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
PUBLISHED = [
    "README.md",
    "m-Q4_K_M.gguf",
    "m-Q4_K_XL.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.f16.gguf",
    *(f"{draft}-m-F16.gguf" for draft in ("mtp", "dflash", "eagle3", "dspark")),
    "m-DFlash-F16.gguf",
    "mmproj-F16.gguf",
    *SPLIT,
]


@pytest.fixture
def prepare(tmp_path):
    def prepared(name, **flags):
        return Path(checks.prepare(Options(model_id=str(name), **flags), tmp_path / "run", on_cpu=True).model_path)

    (tmp_path / "run").mkdir()
    return prepared


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("q4_k_xl", ["m-Q4_K_XL.gguf"]),
        ("UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("m.f16.gguf", ["m.f16.gguf"]),
        ("Q8_0", SPLIT),
    ],
)
def test_a_tag_names_one_model_with_all_its_parts(tag, expected):
    assert choose_files("owner/name", PUBLISHED, tag) == expected


@pytest.mark.parametrize(
    ("model", "files", "tower", "head"),
    [
        ("m-Q4_K_M.gguf", PUBLISHED, "mmproj-F16.gguf", "mtp-m-F16.gguf"),
        (SPLIT[0], ["mmproj-m-Q8_0.gguf", "mmproj-m-bf16.gguf", "mmproj-F16.gguf"], "mmproj-m-bf16.gguf", None),
        ("m-UD-Q2_K_XL.gguf", ["mmproj-model-f32.gguf", "mmproj-model-f16.gguf"], "mmproj-model-f16.gguf", None),
        (
            "m.Q4_0.gguf",
            ["m.mmproj-f16.gguf", "mtp-m-Q8_0.gguf", "mtp-m-Q4_0.gguf"],
            "m.mmproj-f16.gguf",
            "mtp-m-Q4_0.gguf",
        ),
        ("m-Q4_0.gguf", ["mmproj-other-f16.gguf", "mtp-other-Q4_0.gguf", "m-mtp-Q4_0.gguf"], None, None),
    ],
)
def test_a_model_gets_the_tower_and_the_head_that_have_its_name_or_none(model, files, tower, head):
    assert (choose_tower(model, files), choose_head(model, files)) == (tower, head)


def test_a_tower_that_cannot_be_served_is_left_on_the_hub(prepare, tmp_path, monkeypatch, caplog):
    tower = write_llama(tmp_path / "t.gguf", architecture="clip", metadata={"clip.projector_type": "ldp"})
    files = {"m-Q8_0.gguf": write_llama(tmp_path / "m.gguf").read_bytes(), "mmproj-F16.gguf": tower.read_bytes()}
    with using_hub(monkeypatch, tmp_path / "home", {"main": COMMIT}, {COMMIT: files}):
        assert Checkpoint(prepare("owner/open")).config["gguf_files"] == ["m-Q8_0.gguf"]
    assert "Serving text only" in caplog.text and "the projector ldp" in caplog.text
    assert not list((tmp_path / "home").rglob("mmproj*"))


def test_a_model_whose_name_mentions_its_prediction_head_is_still_a_model():
    files = ["m-MTP-Q8_0.gguf", "mtp-m-Q8_0.gguf"]
    assert choose_files("owner/name", files, "Q8_0") == choose_files("owner/name", files, None) == files[:1]


@pytest.mark.parametrize(
    ("files", "tag", "cause"),
    [
        (PUBLISHED, "Q5_K_M", "no GGUF file for `Q5_K_M`.*Q8_0, Q4_K_M"),
        (["m-Q4_0.gguf", "m-Q6_K.gguf"], None, "several GGUF files.*owner/name:Q4_0"),
        (SPLIT[:1], "Q8_0", "00002-of-00002.gguf is not there"),
        (["mmproj-F16.gguf"], None, "no GGUF file of a model"),
    ],
)
def test_a_tag_that_names_no_single_model_is_refused_with_the_choices(files, tag, cause):
    with pytest.raises(LaunchError, match=cause):
        choose_files("owner/name", files, tag)


def test_a_file_gives_its_own_tokenizer_template_and_end_tokens(prepare, tmp_path):
    path = prepare(write_llama(tmp_path / "m.gguf", metadata={"general.sampling.temp": 0.6}))

    assert Tokenizer.from_file(str(path / "tokenizer.json")).encode("ab</s>").ids == [258, 1]
    template = json.loads((path / "tokenizer_config.json").read_text())["chat_template"]
    assert template == METADATA["tokenizer.chat_template"]
    generation = json.loads((path / "generation_config.json").read_text())
    assert generation == {"eos_token_id": [1], "bos_token_id": 2, "temperature": 0.6}


def test_a_directory_that_was_prepared_before_is_written_afresh(prepare, tmp_path):
    path = prepare(write_llama(tmp_path / "m.gguf", metadata={"llama.pooling_type": 1}))
    assert (path / "modules.json").exists()
    assert prepare(write_llama(tmp_path / "m.gguf")) == path
    assert not (path / "modules.json").exists()


def test_a_split_model_is_read_from_any_of_its_parts(prepare, tmp_path):
    whole = Checkpoint(write_directory([write_llama(tmp_path / "whole.gguf")], tmp_path / "whole"))
    write_llama(tmp_path / "m.gguf", split_max_tensors=5)
    split = Checkpoint(prepare(tmp_path / "m-00002-of-00003.gguf"))

    assert {name: split.view(name).tolist() for name in split if "norm" in name or "down" in name} == {
        name: whole.view(name).tolist() for name in whole if "norm" in name or "down" in name
    }
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(LaunchError, match=r"m-00003-of-00003\.gguf is not beside it"):
        prepare(tmp_path / "m-00001-of-00003.gguf")


def test_only_the_tagged_file_of_a_repository_is_fetched_and_it_serves_offline(prepare, tmp_path, monkeypatch):
    files = {f"m-{kind}.gguf": write_llama(tmp_path / "m.gguf", [kind]).read_bytes() for kind in ("Q4_0", "Q8_0")}
    with using_hub(monkeypatch, tmp_path / "home", {"main": COMMIT}, {COMMIT: files}) as hub:
        assert "lm_head.blocks_Q8_0" in Checkpoint(prepare("owner/open:Q8_0"))
        assert hub.fetched == {"m-Q8_0.gguf"}
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "lm_head.blocks_Q8_0" in Checkpoint(prepare("owner/open:Q8_0"))


def test_a_file_on_the_hub_is_refused_from_its_header(prepare, tmp_path, monkeypatch):
    files = {"m-Q8_0.gguf": write_llama(tmp_path / "m.gguf", architecture="rwkv7").read_bytes()}
    hub = using_hub(monkeypatch, tmp_path / "home", {"main": COMMIT}, {COMMIT: files})
    with hub, pytest.raises(LaunchError, match=r"owner/open:m-Q8_0\.gguf has the architecture rwkv7"):
        prepare("owner/open")
    assert not list((tmp_path / "home").rglob("*.gguf"))


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("changes", "status", "printed"),
    [
        ({"metadata": {"llama.pooling_type": 1}}, 0, "native"),
        ({"metadata": {"llama.context_length": "128"}}, 1, "`llama.context_length` = '128'"),
        ({"matrices": {"blk.0.ffn_sideways": (32, 32)}}, 1, "`blk.0.ffn_sideways.weight`, which is unknown"),
        ({"matrices": {"blk.0.attn_q_norm": (64,)}}, 1, "does not use: `model.layers.0.self_attn.q_norm.weight`"),
        ({"matrices": {"blk.0.ffn_up": None}}, 1, "no tensor `model.layers.0.mlp.up_proj.weight`"),
    ],
)
def test_check_refuses_what_the_launch_would(changes, status, printed, on_hub, tmp_path, monkeypatch, capsys):
    file = write_llama(tmp_path / "m.gguf", **changes)
    with using_hub(monkeypatch, tmp_path / "home", {"main": COMMIT}, {COMMIT: {"m.gguf": file.read_bytes()}}):
        monkeypatch.setattr(os, "environ", clean_environment() | {"PORT": "0", "DEVICE": "cpu"})
        assert main(["check", "--model-id", "owner/open" if on_hub else str(file)]) == status
    assert printed in " ".join(capsys.readouterr().out.split())
    assert not list((tmp_path / "home").rglob("*.gguf"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "is not a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data[:2000], "download it again"),
        (lambda data: data[:-2000], "download it again"),
        (lambda data: data[:4] + b"\x09" + data[5:], "version 9"),
    ],
)
def test_a_damaged_file_is_refused(damage, cause, prepare, tmp_path):
    file = write_llama(tmp_path / "m.gguf")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(LaunchError, match=cause):
        prepare(file)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "clip"}, "no language model"),
        ({"metadata": {"general.type": "adapter"}}, "its type is adapter"),
        ({"metadata": {"llama.block_count": None}}, "no `llama.block_count`"),
        ({"metadata": {"llama.block_count": "one"}}, "`llama.block_count` = 'one', but it must be a positive integer"),
        ({"metadata": {"llama.attention.head_count": 0}}, "head_count` = 0, but it must be a positive integer"),
        ({"metadata": {"llama.attention.head_count": 195}}, "no tensor fits 195 heads of width 1"),
        ({"metadata": {"llama.block_count": 2**30}}, "no tensors of `blk.1`"),
        ({"metadata": {"llama.attention.causal": False}}, "both directions"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer of the kind rwkv"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "splits text as `new`"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "tokenizer .* is damaged"),
        ({"metadata": {"tokenizer.ggml.token_type": [1]}}, "an entry for each of the 259 tokens"),
        ({"matrices": {"token_embd": None}}, "no whole model"),
    ],
)
def test_a_file_that_holds_no_model_to_serve_says_why(changes, cause, prepare, tmp_path):
    with pytest.raises(LaunchError, match=cause):
        prepare(write_llama(tmp_path / "m.gguf", **changes))


def test_no_damage_to_a_header_gives_another_error_than_a_refusal(tmp_path):
    file, generator = write_llama(tmp_path / "m.gguf"), random.Random(0)
    data, refusals = file.read_bytes(), 0
    header = min(tensor.offset for tensor in read_header(file)[1].values())
    for attempt in range(150):
        place = generator.choice([generator.randrange(700), header - generator.randrange(1, 1000)])
        file.write_bytes(data[:place] + generator.randbytes(1) + data[place + 1 :])
        try:
            Checkpoint(write_directory([file], tmp_path / str(attempt)))
        except LaunchError:
            refusals += 1
    assert 0 < refusals < 150


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["bert-bge", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "starcoder"]
)
def test_a_vocabulary_gives_the_ids_that_llama_cpp_expects_of_it(name):
    file = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = GgufTokenizer(read_header(file)[0]).build()
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{file}.out").read_text().splitlines()

    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        expected = list(map(int, line.split()))
        if name != "bert-bge":  # WordPiece loses case and spacing.
            assert tokenizer.decode(expected, skip_special_tokens=False) == text
        if unicodedata.is_normalized("NFC", text):  # Qwen's own tokenizer composes accents, and llama.cpp does not
            assert tokenizer.encode(text, add_special_tokens=False).ids == expected


@pytest.mark.long
def test_a_unigram_vocabulary_gives_the_ids_of_t5s_own_tokenizer(tmp_path):
    own = Tokenizer.from_file(hf_hub_download("google-t5/t5-small", "tokenizer.json"))
    settings = json.loads(own.to_str())
    tokens, scores = map(list, zip(*settings["model"]["vocab"], strict=True))
    charsmap = list(base64.b64decode(settings["normalizer"]["precompiled_charsmap"]))
    vocabulary = {"model": "t5", "tokens": tokens, "scores": scores, "precompiled_charsmap": charsmap}
    vocabulary |= {"token_type": None, "add_space_prefix": True, "remove_extra_whitespaces": True}
    metadata = {f"tokenizer.ggml.{name}": value for name, value in vocabulary.items()}
    built = GgufTokenizer(read_header(write_llama(tmp_path / "m.gguf", metadata=metadata))[0]).build()

    text = " Translate  to German:\tthe \N{LATIN SMALL LIGATURE FI}rst café, in 1889 ☺ "
    assert built.encode(text).ids == own.encode(text).ids

"""What the launcher finds out about checkpoints on disk before any shard loads them."""

import json
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import Tokenizer, models

from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options
from shardline_launcher.prepare import checks as prepare

CONFIG = {"model_type": "llama", "vocab_size": 8, "num_attention_heads": 4, "dtype": "bfloat16"}


@pytest.fixture
def folder(tmp_path):
    def write(name, files):
        directory = tmp_path / name
        directory.mkdir()
        for file, content in files.items():
            (directory / file).write_text(content if isinstance(content, str) else json.dumps(content))
        return str(directory)

    return write


@pytest.fixture
def prepared(tmp_path):
    return lambda **options: prepare.prepare(Options(**options), tmp_path, on_cpu=True)


def model_files(tokens="abc"):
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    return {"config.json": CONFIG, "tokenizer.json": tokenizer.to_str(), "model.safetensors": "w" * 1000}


def with_config(**keys):
    return model_files() | {"config.json": CONFIG | keys}


def without(name):
    return {file: content for file, content in model_files().items() if file != name}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"model.gguf": ""}, {}, "GGUF"),
        ({"adapter_config.json": {}}, {}, "--lora-adapters"),
        (model_files() | {"config.json": "{"}, {}, "Cannot read config.json"),
        (model_files() | {"config.json": {}}, {}, "no model_type"),
        (without("tokenizer.json"), {}, "no tokenizer"),
        (without("model.safetensors"), {}, "no weights"),
        (model_files(), {"num_shard": 10}, "4 attention heads"),
        (model_files(), {"quantize": "awq"}, "already quantized"),
        (model_files(), {"kv_cache_dtype": "fp8_e5m2"}, "needs a GPU"),
        (model_files(), {"kv_cache_dtype": "int8", "disable_custom_kernels": True}, "needs the CPU kernels"),
        (with_config(max_position_embeddings=64), {"max_input_tokens": 64}, "less than the 64 positions"),
        (with_config(n_positions=64), {"max_total_tokens": 129, "rope_factor": 2}, "only 128 positions"),
        (model_files(), {"lora_adapter_dir": "/no/such/place"}, "--lora-adapter-dir"),
        (model_files(), {"lora_adapters": ["a=/no/such/place"]}, "not a directory"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(folder, prepared, files, options, message):
    with pytest.raises(LaunchError, match=message):
        prepared(model_id=folder("model", files), **options)


@pytest.mark.parametrize(("options", "needed"), [({}, 1000), ({"dtype": "float32"}, 2000), ({"quantize": "int8"}, 500)])
def test_weights_must_fit_in_memory_as_they_will_be_held(folder, prepared, monkeypatch, options, needed):
    model = folder("model", model_files())
    monkeypatch.setattr(prepare, "available_memory", lambda: needed)
    assert prepared(model_id=model, **options).model_path == model

    monkeypatch.setattr(prepare, "available_memory", lambda: needed - 1)
    with pytest.raises(LaunchError, match="Too little memory"):
        prepared(model_id=model, **options)


def test_a_draft_model_must_give_each_token_the_same_id(folder, prepared):
    model, twin = folder("model", model_files()), folder("twin", model_files())

    assert prepared(model_id=model, draft_model_id=twin).draft_model_path == twin
    with pytest.raises(LaunchError, match="different vocabularies"):
        prepared(model_id=model, draft_model_id=folder("shuffled", model_files("acb")))


def test_a_draft_model_may_differ_in_added_tokens(folder, prepared):
    def with_added(*tokens):
        tokenizer = Tokenizer.from_str(model_files()["tokenizer.json"])
        tokenizer.add_special_tokens(list(tokens))
        return model_files() | {"tokenizer.json": tokenizer.to_str()}

    model, draft = folder("model", with_added("<think>", "</think>", "<tool>")), folder("draft", with_added("<tool>"))

    assert prepared(model_id=model, draft_model_id=draft).draft_model_path == draft
    assert prepared(model_id=draft, draft_model_id=model).draft_model_path == model
    with pytest.raises(LaunchError, match="different vocabularies"):
        prepared(model_id=draft, draft_model_id=folder("larger", model_files("abcde")))


@pytest.mark.parametrize(
    ("config", "message"), [({"r": 65}, "above --max-lora-rank 64"), ({"r": 8, "peft_type": "IA3"}, "only LORA")]
)
def test_download_refuses_an_adapter_that_serve_would(folder, tmp_path, config, message):
    adapter = folder("tuned", {"adapter_config.json": config, "adapter_model.safetensors": ""})
    options = Options(model_id=folder("model", model_files()), lora_adapters=[adapter])

    with pytest.raises(LaunchError, match=message):
        prepare.prepare(options, tmp_path, on_cpu=False, thorough=True)


def test_medusa_heads_bring_their_base_model(folder, prepared):
    base = folder("base", model_files())
    config = {"medusa_num_heads": 2, "base_model_name_or_path": base}
    heads = folder("heads", {"config.json": config, "medusa_lm_head.safetensors": ""})

    result = prepared(model_id=heads)

    assert (result.model_path, result.medusa_path, result.tokenizer_path) == (base, heads, f"{base}/tokenizer.json")


def test_adapters_are_named_by_their_alias_or_else_their_source(folder, prepared):
    model = folder("model", model_files())
    adapter = folder("tuned@v2", {"adapter_config.json": {}, "adapter_model.safetensors": ""})

    assert prepared(model_id=model, lora_adapters=[f"a={adapter}", adapter]).lora_adapters == {
        "a": adapter,
        adapter: adapter,
    }
    with pytest.raises(LaunchError, match="twice"):
        prepared(model_id=model, lora_adapters=[f"a={adapter}"] * 2)


def test_weights_can_come_from_another_directory(folder, prepared):
    model, weights = folder("model", model_files()), folder("weights", {"pytorch_model.bin": "other"})

    merged = Path(prepared(model_id=model, weights_cache_override=weights).model_path)

    assert {path.name for path in merged.iterdir()} == {"config.json", "tokenizer.json", "pytorch_model.bin"}
    assert (merged / "pytorch_model.bin").read_text() == "other"


def test_a_sentencepiece_model_is_converted_outside_the_checkpoint(folder, prepared):
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    model = Path(folder("model", without("tokenizer.json") | {"tokenizer_config.json": settings}))
    with (model / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the ferry leaves at noon", "the keeper sleeps at night"] * 10),
            model_writer=file, model_type="bpe", vocab_size=300, byte_fallback=True, minloglevel=2,
        )  # fmt: skip
    original = sentencepiece.SentencePieceProcessor(str(model / "tokenizer.model"))

    converted = Tokenizer.from_file(prepared(model_id=str(model)).tokenizer_path)

    text = "the keeper leaves at żółw"
    assert converted.encode(text).ids == original.encode(text, add_bos=True)
    assert not (model / "tokenizer.json").exists()

"""Fetch and check everything that the shards will load: `python -m shardline_launcher.prepare.checks`.

It is a process of its own, so that a signal can end a download and the launcher never imports transformers.
"""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from shardline_common.model_files import text_config
from shardline_common.process import lifeline, logs
from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import available_memory
from shardline_common.settings import QUANTIZED_CHECKPOINTS, SETTINGS_VARIABLE, Options, Prepared
from shardline_launcher.config.plan import PREPARED_FILE
from shardline_launcher.prepare.download import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MEDUSA_WEIGHTS,
    MODEL_CONFIG,
    MODEL_WEIGHTS,
    Repository,
)

_HEAD_COUNT_KEYS = ("num_attention_heads", "n_head", "num_heads", "n_heads")
_BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "bfloat16": 2}


def prepare(options: Options, directory: Path, on_cpu: bool) -> Prepared:
    """Files that have to be made go in `directory`. With `on_cpu`, the weights must fit this machine's memory."""
    _check_local_paths(options)
    named = Repository.open(options.model_id, options.revision, code=options.trust_remote_code)
    model, medusa = _find_base_model(named, options)
    config = model.read_json(MODEL_CONFIG)
    _check_model(model, config, options)
    tokenizer = _find_tokenizer(model, directory / "tokenizer.json", options)
    draft = _open_draft(options, tokenizer, directory) if options.draft_model_id else None
    adapters = _fetch_adapters(options.lora_adapters)

    if options.weights_cache_override:
        model = _with_weights_from(model, Path(options.weights_cache_override), directory / "merged")
    weights = model.fetch_weights(MODEL_WEIGHTS)
    if on_cpu:
        _check_memory(model.name, config, weights, options)
    if draft:
        draft.fetch_weights(MODEL_WEIGHTS)
    if medusa:
        medusa.fetch_weights(MEDUSA_WEIGHTS)
    return Prepared(
        model_path=str(model.path),
        tokenizer_path=str(tokenizer),
        model_sha=named.sha,
        model_pipeline_tag=model.pipeline_tag,
        config_digest=hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:12],
        draft_model_path=str(draft.path) if draft else None,
        medusa_path=str(medusa.path) if medusa else None,
        lora_adapters=adapters,
    )


def _check_local_paths(options: Options) -> None:
    if options.tokenizer_config_path and not Path(options.tokenizer_config_path).is_file():
        raise LaunchError(f"--tokenizer-config-path {options.tokenizer_config_path} is not a file.")
    if options.lora_adapter_dir and not Path(options.lora_adapter_dir).is_dir():
        raise LaunchError(f"--lora-adapter-dir {options.lora_adapter_dir} is not a directory.")
    if options.weights_cache_override and not Path(options.weights_cache_override).is_dir():
        raise LaunchError(f"--weights-cache-override {options.weights_cache_override} is not a directory.")


def _find_base_model(named: Repository, options: Options) -> tuple[Repository, Repository | None]:
    """Return the model to serve and, if the repository holds Medusa heads for it, the repository."""
    config = named.read_json(MODEL_CONFIG)
    if "medusa_num_heads" not in config:
        return named, None
    if options.draft_model_id:
        raise LaunchError(f"{named.name} holds Medusa heads, which cannot be combined with --draft-model-id.")
    if not config.get("base_model_name_or_path"):
        raise LaunchError(f"{named.name} holds Medusa heads, but its config.json has no base_model_name_or_path.")
    return Repository.open(config["base_model_name_or_path"], code=options.trust_remote_code), named


def _check_model(model: Repository, config: dict[str, Any], options: Options) -> None:
    if "model_type" not in config:
        raise LaunchError(f"{model.name} is not supported: its config.json has no model_type.")
    text = text_config(config)
    heads = next((text[key] for key in _HEAD_COUNT_KEYS if isinstance(text.get(key), int)), None)
    if heads is not None and options.num_shard is not None and options.num_shard > heads:
        raise LaunchError(
            f"{model.name} has {heads} attention heads, so it cannot be split into {options.num_shard} shards. "
            f"Use --num-shard {heads} or fewer."
        )
    quantized = "quantization_config" in text
    if options.quantize in QUANTIZED_CHECKPOINTS and not quantized:
        raise LaunchError(
            f"--quantize {options.quantize} needs a checkpoint that is already quantized, and the config.json of "
            f"{model.name} has no quantization_config. To quantize on load, use --quantize int8."
        )


def _find_tokenizer(model: Repository, converted: Path, options: Options) -> Path:
    """Return the checkpoint's tokenizer.json, or write one to `converted` from the files it has."""
    if "tokenizer.json" in model.files:
        return model.path / "tokenizer.json"
    if not any(file.endswith((".model", ".spm", ".tiktoken")) or file.startswith("vocab.") for file in model.files):
        raise LaunchError(f"{model.name} has no tokenizer: expected tokenizer.json or a SentencePiece model.")
    from transformers import AutoTokenizer  # It takes seconds to import, and few checkpoints need it.

    try:
        tokenizer = AutoTokenizer.from_pretrained(model.path, trust_remote_code=options.trust_remote_code)
        tokenizer.backend_tokenizer.save(str(converted))
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise LaunchError(f"{model.name} has no tokenizer.json, and converting its tokenizer failed: {error}") from None
    return converted


def _open_draft(options: Options, tokenizer: Path, directory: Path) -> Repository:
    draft = Repository.open(*_split_revision(str(options.draft_model_id)), code=options.trust_remote_code)
    target_vocabulary = _read_vocabulary(tokenizer)
    draft_vocabulary = _read_vocabulary(_find_tokenizer(draft, directory / "draft-tokenizer.json", options))
    if draft_vocabulary != target_vocabulary:
        shared = len(draft_vocabulary.items() & target_vocabulary.items())
        raise LaunchError(
            f"The draft model {draft.name} and {options.model_id} have different vocabularies: {len(draft_vocabulary)} "
            f"and {len(target_vocabulary)} tokens, {shared} of them alike. Choose a draft model of the same family."
        )
    return draft


def _read_vocabulary(tokenizer: Path) -> dict[str, int]:
    try:
        return dict(Tokenizer.from_file(str(tokenizer)).get_vocab())
    except Exception as error:  # tokenizers raises nothing more specific.
        raise LaunchError(f"Cannot read {tokenizer}: {error}") from None


def _fetch_adapters(entries: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for entry in entries:
        alias, _, source = entry.rpartition("=")
        source, revision = _split_revision(source)
        name = alias or source
        if name in adapters:
            raise LaunchError(f"--lora-adapters names {name!r} twice.")
        adapter = Repository.open(source, revision, config=ADAPTER_CONFIG)
        adapter.fetch_weights(ADAPTER_WEIGHTS)
        adapters[name] = str(adapter.path)
    return adapters


def _split_revision(source: str) -> tuple[str, str | None]:
    if Path(source).is_dir():
        return source, None
    name, _, revision = source.partition("@")
    return name, revision or None


def _with_weights_from(model: Repository, weights: Path, merged: Path) -> Repository:
    """Link the model's configuration and another directory's weights into one directory."""

    def holds_weights(path: Path) -> bool:
        return path.name.endswith((".safetensors", ".bin", ".index.json"))

    links = {path.name: path for path in model.path.iterdir() if not holds_weights(path)}
    links |= {path.name: path.absolute() for path in weights.iterdir() if holds_weights(path)}
    merged.mkdir()
    for name, target in links.items():
        (merged / name).symlink_to(target)
    return Repository(str(weights), merged, links.keys(), pipeline_tag=model.pipeline_tag)


def _check_memory(name: str, config: dict[str, Any], weights: list[Path], options: Options) -> None:
    """Refuse weights that cannot fit, which the kernel would otherwise answer by killing a shard without a word."""
    needed = sum(path.stat().st_size for path in weights) / options.nnodes
    if "quantization_config" not in config:
        stored = _BYTES_PER_WEIGHT.get(config.get("dtype") or config.get("torch_dtype") or "", 4)
        needed *= (1 if options.quantize == "int8" else _BYTES_PER_WEIGHT.get(options.dtype, stored)) / stored
    available = available_memory()
    if needed > available:
        raise LaunchError(
            f"Too little memory: the weights of {name} need {needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB "
            "is available. Use a smaller model or --quantize int8, or give the server more memory."
        )


def main() -> None:
    lifeline.exit_with_launcher()
    task = json.loads(os.environ[SETTINGS_VARIABLE])
    options, directory = Options(**task["options"]), Path(task["directory"])
    logs.configure(options, "download")
    with lifeline.reporting_failure():
        prepared = prepare(options, directory, task["on_cpu"])
    (directory / PREPARED_FILE).write_text(json.dumps(asdict(prepared)))


if __name__ == "__main__":
    main()

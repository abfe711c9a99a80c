"""Fetch and check everything that the shards will load: `python -m shardline_launcher.prepare.checks`.

It is a process of its own, so that a signal can end a download and the launcher never imports transformers.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from shardline_common.generation_config import read_generation_config
from shardline_common.model_files import MODEL_CONFIG, read_config, text_config
from shardline_common.pooling import ENCODERS
from shardline_common.process import lifeline, logs
from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import available_memory
from shardline_common.settings import QUANTIZED_CHECKPOINTS, SETTINGS_VARIABLE, Options, Prepared, ShardSettings
from shardline_launcher.config.plan import PREPARED_FILE, shard_settings
from shardline_launcher.prepare import sizes
from shardline_launcher.prepare.download import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MEDUSA_WEIGHTS,
    MODEL_WEIGHTS,
    Repository,
)
from shardline_launcher.prepare.gguf.source import open_model
from shardline_launcher.prepare.hub import HubError
from shardline_launcher.prepare.tokenizer import find_tokenizer, read_tokenizer

logger = logging.getLogger(__name__)

Opener = Callable[..., Repository]


@dataclass(frozen=True)
class Resolved:
    """The repositories that the flags name, with their small files on disk and checked."""

    model: Repository
    draft: Repository | None
    medusa: Repository | None
    adapters: dict[str, Repository]
    prepared: Prepared
    """What the router and the shards are told. Its paths hold the weights only after those are fetched."""

    def weights(self) -> list[tuple[Repository, tuple[str, ...]]]:
        """Each repository, with the formats to look for in it."""
        wanted: list[tuple[Repository, tuple[str, ...]]] = [(each, ADAPTER_WEIGHTS) for each in self.adapters.values()]
        wanted += [(each, MODEL_WEIGHTS) for each in (self.model, self.draft) if each]
        if self.medusa:
            wanted.append((self.medusa, MEDUSA_WEIGHTS))
        return wanted

    def with_sizes(self, options: Options) -> Prepared:
        """`prepared`, with the memory that the model and its draft model take once they are loaded."""
        total = sum(weight_bytes(each, options) for each in (self.model, self.draft) if each)
        return replace(self.prepared, weight_bytes=total)


def prepare(options: Options, directory: Path, on_cpu: bool, thorough: bool = False) -> Prepared:
    """Files that have to be made go in `directory`. With `on_cpu`, the weights must fit this machine's memory.

    The dry run of the configs imports torch, which takes seconds. Unless `thorough`, it is done only before a
    download, since the shards are about to make the same checks.
    """
    try:
        return _fetch(resolve(options, directory, on_cpu), options, on_cpu, thorough)
    except HubError as error:
        # The Hub may have served a new commit's small files but not its weights. Try the cached commit.
        try:
            prepared = _fetch(resolve(options, directory, on_cpu, online=False), options, on_cpu, thorough)
        except LaunchError:
            raise error from None
        logger.warning("Using the cached copy of %s, commit %s. %s", options.model_id, prepared.model_sha, error)
        return prepared


def _fetch(resolved: Resolved, options: Options, on_cpu: bool, thorough: bool) -> Prepared:
    needs_download = any(each.missing(each.weights(formats)) for each, formats in resolved.weights())
    if thorough or needs_download:
        choose_lane(resolved, options)
    if on_cpu:
        check_memory(resolved.model, options)
    for repository, formats in resolved.weights():
        repository.fetch_weights(formats)
    return resolved.with_sizes(options)


def resolve(options: Options, directory: Path, on_cpu: bool, online: bool = True) -> Resolved:
    """Find each repository and fetch its small files, but no weights. Raise LaunchError for what those rule out."""
    _check_local_paths(options)
    on_cpu_kernels = on_cpu and not options.disable_custom_kernels
    if on_cpu_kernels and options.kv_cache_dtype.startswith("fp8"):
        raise LaunchError(f"--kv-cache-dtype {options.kv_cache_dtype} needs a GPU. On a CPU, use int8.")
    if not on_cpu_kernels and options.kv_cache_dtype == "int8":
        raise LaunchError("--kv-cache-dtype int8 needs the CPU kernels. On a GPU, use fp8_e4m3fn or fp8_e5m2.")
    open_ = partial(Repository.open, code=options.trust_remote_code, online=online)
    open_named = partial(open_model, code=options.trust_remote_code, online=online)
    named = open_named(options.model_id, options.revision, directory / "from-gguf")
    model, medusa = _find_base_model(named, options, open_)
    config = read_config(model.path)
    _check_model(model, config, options)
    if not options.ignore_generation_config:
        _, warnings = read_generation_config(model.path)
        for warning in warnings:
            logger.warning("%s", warning)
    tokenizer = find_tokenizer(model, directory / "tokenizer.json", options.trust_remote_code)
    draft = None
    if options.draft_model_id:
        draft = open_named(*_split_revision(options.draft_model_id), directory / "draft-from-gguf")
        _check_draft(draft, config, tokenizer, directory, options)
    adapters = _open_adapters(options, online)
    if options.weights_cache_override and "gguf_files" in config:
        raise LaunchError("--weights-cache-override does not apply to GGUF files. Give the file as --model-id.")
    if options.weights_cache_override:
        model.remember()  # Its weights will not be fetched, so the cached copy is already complete.
        model = _with_weights_from(model, Path(options.weights_cache_override), directory / "merged")
    prepared = Prepared(
        model_path=str(model.path),
        tokenizer_path=str(tokenizer),
        model_sha=named.sha,
        model_pipeline_tag=model.pipeline_tag,
        config_digest=hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:12],
        is_encoder=config["model_type"] in ENCODERS,
        max_positions=sizes.most_positions(text_config(config), options) or 0,
        draft_model_path=str(draft.path) if draft else None,
        medusa_path=str(medusa.path) if medusa else None,
        lora_adapters={name: str(adapter.path) for name, adapter in adapters.items()},
    )
    return Resolved(model, draft, medusa, adapters, prepared)


def choose_lane(resolved: Resolved, options: Options) -> str:
    """Return the model's lane, or raise what the shards would on reading the configs."""
    from shardline_shard.models import dry_run, registry  # It brings torch.
    from shardline_shard.weights import peft_config

    def lane_of(settings: ShardSettings) -> str:
        lane = registry.choose_lane(settings)
        if lane == "native":
            dry_run.dry_run_native(settings)
        return lane

    settings = shard_settings(options, resolved.prepared)
    lane = lane_of(settings)
    if resolved.draft:
        draft_lane = lane_of(settings.unsharded(str(resolved.draft.path)))
        if draft_lane == "stock" and lane != "stock":
            raise LaunchError("The draft model runs in the stock lane, where its guesses could not be undone.")
    for name, adapter in resolved.adapters.items():
        try:
            peft_config.read_config(adapter.path / ADAPTER_CONFIG)
        except ValueError as error:
            raise LaunchError(f"The adapter {name} cannot be served: {error}.") from None
    return lane


def _check_local_paths(options: Options) -> None:
    if options.tokenizer_config_path and not Path(options.tokenizer_config_path).is_file():
        raise LaunchError(f"--tokenizer-config-path {options.tokenizer_config_path} is not a file.")
    if options.lora_adapter_dir and not Path(options.lora_adapter_dir).is_dir():
        raise LaunchError(f"--lora-adapter-dir {options.lora_adapter_dir} is not a directory.")
    if options.weights_cache_override and not Path(options.weights_cache_override).is_dir():
        raise LaunchError(f"--weights-cache-override {options.weights_cache_override} is not a directory.")


def _find_base_model(named: Repository, options: Options, open_: Opener) -> tuple[Repository, Repository | None]:
    """Return the model to serve and, if the repository holds Medusa heads for it, the repository."""
    config = named.read_json(MODEL_CONFIG)
    if "medusa_num_heads" not in config:
        return named, None
    if options.draft_model_id:
        raise LaunchError(f"{named.name} holds Medusa heads, which cannot be combined with --draft-model-id.")
    if not config.get("base_model_name_or_path"):
        raise LaunchError(f"{named.name} holds Medusa heads, but its config.json has no base_model_name_or_path.")
    return open_(config["base_model_name_or_path"]), named


def _check_model(model: Repository, config: dict[str, Any], options: Options) -> None:
    if "model_type" not in config:
        raise LaunchError(f"{model.name} is not supported: its config.json has no model_type.")
    text = text_config(config)
    heads = sizes.head_count(text)
    in_stage = (options.num_shard or 1) // options.pipeline_parallel_size
    if heads is not None and in_stage > heads:
        raise LaunchError(
            f"{model.name} has {heads} attention heads, so it cannot be split into {in_stage} shards. "
            f"Use --num-shard {heads * options.pipeline_parallel_size} or fewer, or a larger --pipeline-parallel-size."
        )
    quantized = "quantization_config" in text
    if options.quantize in QUANTIZED_CHECKPOINTS and not quantized:
        raise LaunchError(
            f"--quantize {options.quantize} needs a checkpoint that is already quantized, and the config.json of "
            f"{model.name} has no quantization_config. To quantize on load, use --quantize int8."
        )
    if options.quantize in ("int8", "int4") and quantized:
        raise LaunchError(f"{model.name} is already quantized; leave out --quantize {options.quantize}.")
    _check_length(model, text, options)


def _check_length(model: Repository, text: Mapping[str, Any], options: Options) -> None:
    positions = sizes.most_positions(text, options)
    if positions is None:
        return
    if (options.max_total_tokens or 0) > positions:
        raise LaunchError(
            f"--max-total-tokens is {options.max_total_tokens}, but {model.name} has only {positions} positions."
        )
    if (options.max_input_tokens or 0) >= positions:
        raise LaunchError(
            f"--max-input-tokens is {options.max_input_tokens}, but must be less than the {positions} positions "
            f"of {model.name}."
        )


def _check_draft(
    draft: Repository, config: Mapping[str, Any], tokenizer: Path, directory: Path, options: Options
) -> None:
    """The vocabularies may differ in added tokens, as they often do within a family. Such drafts are just rejected."""
    if bool(draft.read_json(MODEL_CONFIG).get("is_encoder_decoder")) != bool(config.get("is_encoder_decoder")):
        raise LaunchError("The model and the draft model must both be encoder-decoder models, or neither.")
    ours = read_tokenizer(tokenizer)
    theirs = read_tokenizer(find_tokenizer(draft, directory / "draft-tokenizer.json", options.trust_remote_code))
    added = ours.get_added_tokens_decoder().keys() | theirs.get_added_tokens_decoder().keys()
    ours_by_token, theirs_by_token = ours.get_vocab(), theirs.get_vocab()
    differing = ours_by_token.items() ^ theirs_by_token.items()
    if any(token_id not in added for _, token_id in differing):
        shared = len(ours_by_token.items() & theirs_by_token.items())
        raise LaunchError(
            f"The draft model {draft.name} and {options.model_id} have different vocabularies: {len(theirs_by_token)} "
            f"and {len(ours_by_token)} tokens, {shared} of them alike. Choose a draft model of the same family."
        )


def _open_adapters(options: Options, online: bool) -> dict[str, Repository]:
    adapters: dict[str, Repository] = {}
    for entry in options.lora_adapters:
        alias, _, source = entry.rpartition("=")
        source, revision = _split_revision(source)
        name = alias or source
        if name in adapters:
            raise LaunchError(f"--lora-adapters names {name!r} twice.")
        adapters[name] = Repository.open(source, revision, config=ADAPTER_CONFIG, online=online)
        config = adapters[name].read_json(ADAPTER_CONFIG)
        rank = config.get("r")
        if isinstance(rank, int) and rank > options.max_lora_rank and not config.get("rank_pattern"):
            raise LaunchError(f"The adapter {name} has rank {rank}, above --max-lora-rank {options.max_lora_rank}.")
    return adapters


def _split_revision(source: str) -> tuple[str, str | None]:
    if Path(source).exists():
        return source, None
    name, _, revision = source.partition("@")
    return name, revision or None


def _with_weights_from(model: Repository, weights: Path, merged: Path) -> Repository:
    """Link the model's configuration and another directory's weights into one directory."""

    def holds_weights(path: Path) -> bool:
        return path.name.endswith((".safetensors", ".bin", ".index.json"))

    links = {path.name: path for path in model.path.iterdir() if not holds_weights(path)}
    links |= {path.name: path.absolute() for path in weights.iterdir() if holds_weights(path)}
    shutil.rmtree(merged, ignore_errors=True)
    merged.mkdir()
    for name, target in links.items():
        (merged / name).symlink_to(target)
    return Repository(str(weights), merged, links.keys(), pipeline_tag=model.pipeline_tag)


def weight_bytes(model: Repository, options: Options) -> int:
    stored = model.count_bytes(model.weights())
    return sizes.weight_bytes(stored, text_config(read_config(model.path)), options)


def check_memory(model: Repository, options: Options) -> None:
    """Refuse weights that cannot fit, which the kernel would otherwise answer by killing a shard without a word."""
    needed = weight_bytes(model, options) / options.nnodes
    available = available_memory()
    if needed > available:
        raise LaunchError(
            f"Too little memory: the weights of {model.name} need {needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB "
            "is available. Use a smaller model or --quantize int8 or int4, or give the server more memory."
        )


def main() -> None:
    lifeline.exit_with_launcher()
    task = json.loads(os.environ[SETTINGS_VARIABLE])
    options, directory = Options(**task["options"]), Path(task["directory"])
    logs.configure(options, "download")
    with lifeline.reporting_failure():
        prepared = prepare(options, directory, task["on_cpu"], thorough=task["purpose"] == "download")
    (directory / PREPARED_FILE).write_text(json.dumps(asdict(prepared)))


if __name__ == "__main__":
    main()

"""The steps of a launch that need no weights in memory, each by the code that a launch runs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from shardline_common.model_files import read_config, text_config
from shardline_common.pooling import read_pooling
from shardline_common.settings import Options, RouterSettings, ShardSettings
from shardline_common.tenants import read_api_keys
from shardline_launcher.commands.check import memory
from shardline_launcher.commands.check.findings import Findings
from shardline_launcher.commands.check.headers import with_headers
from shardline_launcher.config import host
from shardline_launcher.config.plan import router_settings, shard_settings
from shardline_launcher.prepare import checks, sizes
from shardline_launcher.prepare.download import ADAPTER_WEIGHTS
from shardline_launcher.prepare.tokenizer import read_tokenizer
from shardline_router.admission.input_template import load_input_template
from shardline_router.text.tokenizer import Tokenizer
from shardline_shard.execution.lora_layout import LoraLayout
from shardline_shard.models.dry_run import dry_run_load
from shardline_shard.models.interface import Model
from shardline_shard.models.registry import LACKS, checkpoint_dtype
from shardline_shard.ops.select import DTYPES, select_dtype, uses_gpu
from shardline_shard.weights.checkpoint import Checkpoint


def dry_run(options: Options, environment: Mapping[str, str], findings: Findings) -> None:
    """Fill `findings` for settled options. Raise LaunchError for a refusal that makes the later checks impossible."""
    gpus = host.gpus_for(options, environment)
    with host.runtime_directory(options.shard_uds_path) as directory:
        if gpus and not options.disable_custom_kernels:
            with findings.refusing():
                host.triton_cache(environment, directory)
        resolved = checks.resolve(options, directory, host.runs_on_cpu(options, gpus))
        commit = f", commit {resolved.prepared.model_sha[:12]}" if resolved.prepared.model_sha else ""
        findings.facts["Model"] = f"{options.model_id} ({read_config(resolved.model.path)['model_type']}){commit}"
        lane = checks.choose_lane(resolved, options)
        findings.facts["Lane"] = f"{lane}, which lacks {LACKS[lane]}" if LACKS[lane] else lane
        with findings.refusing():
            read_tokenizer(Path(resolved.prepared.tokenizer_path))
            if options.node_rank == 0:
                _read_router_files(router_settings(options, resolved.prepared, directory))
        dry_model = None
        with findings.refusing():
            dry_model = _check_tensors(resolved, options, directory, findings)
        _plan(resolved, options, dry_model, findings)


def _read_router_files(settings: RouterSettings) -> None:
    Tokenizer(settings)
    pooling = read_pooling(settings.model_path)
    if pooling is not None:
        load_input_template(pooling, settings.model_path, settings.tokenizer_config_path)
    if settings.api_keys_file:
        read_api_keys(Path(settings.api_keys_file))


def _check_tensors(
    resolved: checks.Resolved, options: Options, directory: Path, findings: Findings
) -> memory.DryRun | None:
    """Load the model, its draft model and its adapters in a dry run. Return None if a model has no headers to read."""
    path = with_headers(resolved.model, directory / "headers")
    if path is None:
        findings.facts["Tensors"] = "not checked until `shardline download` has fetched them"
        return None
    settings = replace(shard_settings(options, resolved.prepared), model_path=str(path))
    loaded = dry_run_load(settings)
    _check_adapters(loaded.model, settings, resolved, findings)
    if resolved.draft:
        draft_path = with_headers(resolved.draft, directory / "draft-headers")
        if draft_path is None:
            return None
        dry_run_load(settings.unsharded(str(draft_path)))
        settings = replace(settings, draft_model_path=str(draft_path))
    return memory.DryRun(settings, loaded)


def _check_adapters(model: Model, settings: ShardSettings, resolved: checks.Resolved, findings: Findings) -> None:
    if not model.linears:  # Outside the native lane, only a real load makes them.
        return
    dtype = select_dtype(settings, _device(settings), checkpoint_dtype(settings.model_path))
    layout = LoraLayout(model, dtype, settings.max_lora_rank)
    for name, adapter in resolved.adapters.items():
        if adapter.missing(adapter.weights(ADAPTER_WEIGHTS)):
            continue
        try:
            layout.read([(str(adapter.path), 1.0)])
        except ValueError as error:
            findings.refusals.append(f"The adapter {name} cannot be served: {error}.")


def _device(settings: ShardSettings) -> torch.device:
    return torch.device("cuda" if uses_gpu(settings) else "cpu")


def _plan(resolved: checks.Resolved, options: Options, dry_model: memory.DryRun | None, findings: Findings) -> None:
    settings = shard_settings(options, resolved.prepared)
    missing = sum(each.count_bytes(each.missing(each.weights(formats))) for each, formats in resolved.weights())
    if missing:
        findings.facts["Download"] = memory.show(missing)
    config = text_config(read_config(resolved.model.path))
    device, wanted = _device(settings), DTYPES[sizes.stored_type(config)]
    if dry_model is not None:  # As in a launch, the tensors decide. Configs may leave their type out, or name another.
        path = dry_model.settings.model_path
        wanted = checkpoint_dtype(path)
        config["dtype"] = str(Checkpoint(path).float_type()).removeprefix("torch.")
    dtype = select_dtype(settings, device, wanted)
    dtype_name = str(dtype).removeprefix("torch.")
    findings.facts["Shards"] = f"{settings.world_size} on {device.type}, in {dtype_name}"
    if settings.enable_expert_parallel:
        findings.facts["Shards"] += ", with whole experts"

    as_held = replace(options, dtype=dtype_name)
    weights = sizes.weight_bytes(resolved.model.count_bytes(resolved.model.weights()), config, as_held)
    draft_weights = checks.weight_bytes(resolved.draft, as_held) if resolved.draft else 0
    plan = memory.plan(settings, device, dtype, weights, dry_model, draft_weights)
    findings.facts |= plan.describe()
    plan.check(settings)

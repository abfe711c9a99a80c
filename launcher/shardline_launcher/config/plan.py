"""From options to the commands that one node runs. No I/O."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from shardline_common.settings import SETTINGS_VARIABLE, RouterSettings, ShardSettings
from shardline_launcher.config.flags import Options

PREPARED_FILE = "prepared.json"
# What the nodes of a group may set differently.
_NODE_SETTINGS = {"threads", "cuda_memory_fraction", "json_output", "log_level"}


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """Where the files are, once they are on disk. Fields are named as in the settings."""

    model_path: str
    tokenizer_path: str
    config_digest: str
    model_sha: str | None = None
    model_pipeline_tag: str | None = None
    draft_model_path: str | None = None
    medusa_path: str | None = None
    lora_adapters: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Command:
    name: str
    module: str
    environment: dict[str, str] = field(repr=False)


def child_environment(options: Options, environment: Mapping[str, str]) -> dict[str, str]:
    """The launcher's environment, with TGI's names for the Hub's settings changed to those its client reads."""
    result = dict(environment)
    tokens = (environment.get(name) for name in ("HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"))
    if token := next(filter(None, tokens), None):
        result["HF_TOKEN"] = token
    if options.huggingface_hub_cache:
        result["HF_HUB_CACHE"] = options.huggingface_hub_cache
    if options.json_output:
        result["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    result.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    return result


def prepare_command(options: Options, directory: Path, on_cpu: bool) -> Command:
    task = {"options": asdict(options) | {"api_key": None}, "directory": str(directory), "on_cpu": on_cpu}
    return Command("download", "shardline_launcher.prepare.checks", {SETTINGS_VARIABLE: json.dumps(task)})


def shard_commands(options: Options, prepared: Prepared, directory: Path, rendezvous: str) -> list[Command]:
    world_size = options.num_shard or 1
    local_world_size = world_size // options.nnodes
    commands = []
    for local_rank in range(local_world_size):
        rank = options.node_rank * local_world_size + local_rank
        settings = ShardSettings(
            **_values_for(ShardSettings, options, prepared),
            # Only shards that the router reaches over the network listen on it.
            address=_socket(directory, rank) if options.node_rank == 0 else _any_port(options.master_addr),
            rank=rank,
            world_size=world_size,
            local_rank=local_rank,
            local_world_size=local_world_size,
            rendezvous=rendezvous,
        )
        commands.append(Command(f"shard {rank}", "shardline_shard", settings.to_environment()))
    return commands


def router_command(options: Options, prepared: Prepared, directory: Path) -> Command:
    settings = RouterSettings(**_values_for(RouterSettings, options, prepared), shard_address=_socket(directory, 0))
    return Command("router", "shardline_router", settings.to_environment())


def group_terms(options: Options, prepared: Prepared) -> dict[str, Any]:
    """What all nodes must agree on for their shards to be parts of one model."""
    names = ({entry.name for entry in fields(ShardSettings)} - _NODE_SETTINGS) | {"nnodes", "num_shard"}
    terms = {name: value for name, value in asdict(options).items() if name in names}
    return terms | {"model_config": prepared.config_digest, "model_revision": prepared.model_sha}


def _values_for(settings: type, options: Options, prepared: Prepared) -> dict[str, Any]:
    # A quantized checkpoint describes itself, so the shard is told only what to do on load.
    known = asdict(options) | asdict(prepared) | {"quantize": "int8" if options.quantize == "int8" else None}
    return {entry.name: known[entry.name] for entry in fields(settings) if entry.name in known}


def _socket(directory: Path, rank: int) -> str:
    return f"unix:{directory}/shard-{rank}"


def _any_port(master_addr: str) -> str:
    return "[::]:0" if ":" in master_addr else "0.0.0.0:0"

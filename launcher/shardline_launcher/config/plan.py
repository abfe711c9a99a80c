"""From options to the commands that one node runs. No I/O."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from shardline_common.flags import flags_of
from shardline_common.settings import (
    QUANTIZED_ON_LOAD,
    SETTINGS_VARIABLE,
    Options,
    Prepared,
    RouterSettings,
    ShardSettings,
)

PREPARED_FILE = "prepared.json"
MODEL_SET_FILE = "models.json"
CONTROL_SOCKET = "launcher"
SHARD_MODULE = "shardline_shard"
# Which command wants a model's files.
Purpose = Literal["serve", "download"]
# How requests reach the router: on the port, on a private socket, or as calls in the launcher's own process.
Front = Literal["port", "socket", "caller"]


@dataclass(frozen=True, eq=False)
class Command:
    """One start of one process. The same shard, started again, is another command."""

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


def prepare_command(options: Options, directory: Path, on_cpu: bool, purpose: Purpose) -> Command:
    task = {"options": _without_secrets(options), "directory": str(directory), "on_cpu": on_cpu, "purpose": purpose}
    return Command("download", "shardline_launcher.prepare.checks", {SETTINGS_VARIABLE: json.dumps(task)})


def shard_settings(options: Options, prepared: Prepared) -> ShardSettings:
    """What all shards have in common."""
    world_size = options.num_shard or 1
    return ShardSettings(
        **_settings(_without_secrets(options), prepared),
        world_size=world_size,
        local_world_size=world_size // options.nnodes,
    )


def shard_commands(options: Options, prepared: Prepared, directory: Path, rendezvous: str) -> list[Command]:
    common = shard_settings(options, prepared)
    commands = []
    for local_rank in range(common.local_world_size):
        rank = options.node_rank * common.local_world_size + local_rank
        # Only shards that the router reaches over the network listen on it.
        if options.node_rank == 0:
            address = _socket(directory, rank)
        else:
            address = _any_port(options.master_addr)
        settings = replace(
            common,
            address=address,
            rank=rank,
            local_rank=local_rank,
            rendezvous=rendezvous,
            runtime_directory=str(directory),
        )
        name = f"shard {rank} of {options.model_names[0]}" if options.models else f"shard {rank}"
        commands.append(Command(name, SHARD_MODULE, settings.to_environment()))
    return commands


def router_settings(options: Options, prepared: Prepared, directory: Path, front: Front = "port") -> RouterSettings:
    """`directory` is the model's: the server's own or, with `--models`, one within that."""
    server_directory = directory.parent if options.models else directory
    settings = RouterSettings(
        **_settings(asdict(options), prepared),
        shard_address=_socket(directory, 0),
        model_set_file=str(server_directory / MODEL_SET_FILE) if options.models else "",
        launcher_socket=str(server_directory / CONTROL_SOCKET),
    )
    if front == "port":
        return settings
    # The one client keeps to --max-concurrent-requests itself, but the router counts each answer of a request.
    return replace(
        settings,
        http_socket=str(directory / "router") if front == "socket" else "",
        api_key=None,
        api_keys_file=None,
        max_concurrent_requests=sys.maxsize,
        log_level="warn" if options.log_level == "info" else options.log_level,  # No line for each request.
    )


def router_command(settings: RouterSettings) -> Command:
    return Command("router", "shardline_router", settings.to_environment())


def group_terms(options: Options, prepared: Prepared) -> dict[str, str]:
    """What all nodes must agree on for their shards to be parts of one model."""
    terms = {name: str(getattr(options, name)) for name, flag in flags_of(Options).items() if flag.agreed}
    terms["model_config"] = prepared.config_digest
    if prepared.model_sha:  # A local directory has no revision, and may well hold the same model.
        terms["model_revision"] = prepared.model_sha
    return terms


def _without_secrets(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name, flag in flags_of(Options).items() if not flag.secret}


def _settings(flags: dict[str, Any], prepared: Prepared) -> dict[str, Any]:
    settings = flags | asdict(prepared)
    if settings["quantize"] not in QUANTIZED_ON_LOAD:
        settings["quantize"] = None  # A quantized checkpoint describes itself.
    return settings


def _socket(directory: Path, rank: int) -> str:
    return f"unix:{directory}/shard-{rank}"


def _any_port(master_addr: str) -> str:
    return "[::]:0" if ":" in master_addr else "0.0.0.0:0"

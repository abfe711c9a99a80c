"""The file of `--models`: a table of flags for each model."""

import tomllib
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from shardline_common.flags import flags_of
from shardline_common.model_files import UnreadableFile, read_text
from shardline_common.process.errors import LaunchError
from shardline_common.settings import LogFlags, NodeFlags, Options, ServerFlags
from shardline_launcher.config.host import gpus_for
from shardline_launcher.config.keywords import read_keywords
from shardline_launcher.config.options import settle

_SERVER_FLAGS_OF_A_MODEL = {
    "validation_workers",
    "logprobs_mode",
    "enable_return_routed_experts",
    "watermark_gamma",
    "watermark_delta",
    "compute_type",
    "step_timeout",
    "max_shard_restarts",
}
WHOLE_SERVER = {
    *flags_of(NodeFlags),
    *flags_of(LogFlags),
    *("state_dir", "max_disk_cache_bytes"),
    *(flags_of(ServerFlags).keys() - _SERVER_FLAGS_OF_A_MODEL),
    *("models", "max_loaded_models", "huggingface_hub_cache", "payload_limit", "max_json_depth", "client_timeout"),
}
"""The flags that no table may have."""


def settle_models(options: Options, environment: Mapping[str, str]) -> list[Options]:
    """The settled options of each model: those of the tables in `--models`, or else of the only one."""
    if not options.models:
        return [settle(options, environment, gpus_for(options, environment))]
    if options.nnodes > 1:
        raise LaunchError("--models serves from one node. Give a model that needs several nodes a server of its own.")
    settled = []
    for model in read_model_set(options):
        try:
            settled.append(settle(model, environment, gpus_for(model, environment)))
        except LaunchError as error:
            raise LaunchError(f"[{model.model_names[0]}] {error}") from None
    return settled


def read_model_set(options: Options) -> list[Options]:
    """Return `options` for each table, with the table's flags in place of their own."""
    path = Path(options.models or "")
    if options.served_model_name:
        raise LaunchError(f"With --models, each model has the name of its table in {path}. Drop --served-model-name.")
    try:
        tables = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UnreadableFile(path, f"it is not valid TOML ({error})") from None
    if not tables:
        raise UnreadableFile(path, 'it names no model. Add a line [NAME], and under it a line model-id = "..."')
    models = []
    owners: dict[str, str] = {}
    for name, table in tables.items():
        try:
            model = _read_table(name, table, options)
        except ValueError as error:
            raise UnreadableFile(path, str(error)) from None
        for given in model.model_names:
            alias = given.removesuffix(":latest")  # Requests may add this tag to any name.
            if owners.setdefault(alias, name) != name:
                raise UnreadableFile(path, f"[{owners[alias]}] and [{name}] are both named {alias!r}")
        models.append(model)
    return models


def _read_table(name: str, table: Any, options: Options) -> Options:
    if not name or not isinstance(table, dict):
        raise ValueError(f"`{name}` is in no model's table. Flags for all models go on the command line")
    keywords = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise ValueError(f'[{name}] holds a table. A name with a dot needs quotes, as in ["{name}.{key}"]')
        keywords[_flag_of(key, name)] = value
    if "model_id" not in keywords:
        raise ValueError(f'[{name}] needs a line model-id = "..."')
    try:
        own = read_keywords(keywords)
    except ValueError as error:
        keyword, _, problem = str(error).partition(": ")
        raise ValueError(f"`{keyword.replace('_', '-')}` of [{name}] is wrong: {problem}") from None
    flags = {keyword: getattr(own, keyword) for keyword in keywords}
    flags["served_model_name"] = list(dict.fromkeys([name, *own.served_model_name]))
    return replace(options, **flags)


def _flag_of(key: str, table: str) -> str:
    name = key.replace("-", "_")
    if name in WHOLE_SERVER:
        raise ValueError(f"`{key}` of [{table}] applies to the whole server. Give it on the command line")
    if name not in flags_of(Options):
        message = f"`{key}` of [{table}] is no flag"
        if similar := get_close_matches(name, flags_of(Options), n=1):
            message += f"; the nearest is `{similar[0].replace('_', '-')}`"
        raise ValueError(message)
    return name

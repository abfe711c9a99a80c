"""From the command line and the environment to checked options. No I/O."""

import argparse
import ipaddress
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardline_common import flags, settings
from shardline_common.flags import Flag, flags_of, spelling
from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options

SECRET_VARIABLE = "SHARDLINE_GROUP_SECRET"
# For a container image, whose own HOSTNAME Docker and Kubernetes would overwrite.
DEFAULT_HOSTNAME_VARIABLE = "SHARDLINE_DEFAULT_HOSTNAME"
ALL_ADDRESSES = "0.0.0.0"
# Kubernetes gives every pod NAME_PORT=tcp://... for each service in its namespace.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


class UsageError(Exception):
    """A value that cannot be read, as opposed to values that do not fit together."""


def add_flags(parser: argparse.ArgumentParser, default_hostname: str | None = None) -> None:
    """`default_hostname` is for the help of a command that sets DEFAULT_HOSTNAME_VARIABLE."""
    for title, members in settings.groups():
        group = parser.add_argument_group(title)
        for name, flag in members.items():
            spellings = _spellings(name, flag)
            if flag.read is None:
                group.add_argument(*spellings, action="store_true", default=argparse.SUPPRESS, help=flag.help)
                continue
            default = show_default(flag)
            if name == "hostname" and default_hostname:
                default = default_hostname
            description = describe(flag)
            if default:
                description += f" [default: {default}]"
            group.add_argument(
                *spellings,
                action="extend" if flag.repeatable else "store",
                type=argument_type(flag.read),
                default=argparse.SUPPRESS,
                metavar=_placeholder(flag),
                help=description,
            )


def _spellings(name: str, flag: Flag) -> list[str]:
    if flag.short:
        return [flag.short, spelling(name)]
    return [spelling(name)]


def split_words(arguments: Sequence[str]) -> list[str]:
    """Split an argument that holds a flag and more, such as "--model-id x", and drop stray empty ones.

    TGI's image splits every argument at blanks, and manifests rely on it. Here a value with a blank stays whole.
    """
    takes_value: dict[str, bool] = {}
    for name, flag in flags_of(Options).items():
        takes_value |= dict.fromkeys(_spellings(name, flag), flag.read is not None)
    words: list[str] = []
    for argument in arguments:
        parts = argument.split()
        has_later_flag = any(part.partition("=")[0] in takes_value for part in parts[1:])
        is_a_value = bool(words) and takes_value.get(words[-1], False)
        starts_with_flag = bool(parts) and parts[0] in takes_value
        starts_with_unknown_flag = argument.startswith("--") and "=" not in parts[0] and not is_a_value
        if starts_with_flag or starts_with_unknown_flag or has_later_flag:
            words += parts
        elif parts or is_a_value:
            words.append(argument)
    return [part for word in words for part in _split_missing_value(word)]


def _split_missing_value(word: str) -> list[str]:
    """Python 3.11's argparse reads `--flag=--` as an empty list. As two words, it reports the missing value."""
    if re.fullmatch("-[^=]+=--", word):
        return word.split("=")
    return [word]


def argument_type(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap a reader so that argparse shows its message."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, got {text!r}") from None

    return convert


def describe(flag: Flag) -> str:
    if isinstance(flag.read, flags.OneOf):
        return f"{flag.help} One of {', '.join(flag.read.choices)}."
    return flag.help


def show_default(flag: Flag) -> str:
    if flag.default is None or flag.read is None:
        return ""
    if isinstance(flag.default, list):
        return ",".join(map(str, flag.default))
    if isinstance(flag.default, bool):
        return str(flag.default).lower()
    return str(flag.default)


def _placeholder(flag: Flag) -> str:
    if flag.read is flags.boolean:
        return "true|false"
    if flag.repeatable or isinstance(flag.default, list):
        return "LIST"
    if flag.read in (str, flags.level) or isinstance(flag.read, flags.OneOf):
        return "VALUE"
    return "N"


def read_options(arguments: argparse.Namespace, environment: Mapping[str, str]) -> tuple[Options, list[str]]:
    """Return the options, and a notice for each value that is ignored or replaced. The command line wins."""
    given: dict[str, Any] = {}
    notices: list[str] = []
    for name, flag in flags_of(Options).items():
        if name in arguments:
            given[name] = getattr(arguments, name)
            continue
        for variable in flag.variables(name):
            text = environment.get(variable, "")
            if name.endswith("port") and _SERVICE_LINK.match(text):
                notices.append(f"Ignoring {variable}={text}, which is a Kubernetes service link.")
            elif text and (variable, text) != ("SM_NUM_GPUS", "0"):
                given[name] = _read_variable(flag, variable, text)
                break

    default_hostname = _default_hostname(environment)
    hostname = given.setdefault("hostname", default_hostname)
    # Docker and Kubernetes set HOSTNAME to the container's name, so only the flag can mean localhost.
    if "hostname" in arguments and hostname == "localhost":
        given["hostname"] = "127.0.0.1"
    elif not _is_address(hostname):
        given["hostname"] = default_hostname
        notices.append(f"The hostname {hostname!r} is not an IP address; listening on {default_hostname}.")
    if given.get("quantize") in settings.INT8_ALIASES:
        notices.append(f"--quantize {given['quantize']} is served as --quantize int8.")
        given["quantize"] = "int8"
    for name, flag in flags_of(settings.InertFlags).items():
        if name in given:
            notices.append(f"{spelling(name)} has no effect. {flag.help}")
    for variable, reason in settings.INERT_VARIABLES.items():
        if environment.get(variable):
            notices.append(f"{variable} has no effect. {reason}")
    return Options(**given), notices


def _default_hostname(environment: Mapping[str, str]) -> str:
    # SageMaker and Vertex AI name the port in variables of their own, and call it from outside the container.
    if any(environment.get(variable) for variable in flags_of(Options)["port"].overriding_variables):
        return ALL_ADDRESSES
    return environment.get(DEFAULT_HOSTNAME_VARIABLE) or Options().hostname


def _read_variable(flag: Flag, variable: str, text: str) -> Any:
    try:
        return (flag.read or flags.boolean)(text)
    except ValueError as error:
        raise UsageError(f"environment variable {variable}: {error}, got {text!r}") from None


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def settle(options: Options, environment: Mapping[str, str], gpus: int) -> Options:
    """Fill in the options that follow from others. Raises LaunchError for options that contradict each other."""
    if options.max_input_tokens and options.max_input_length:
        raise LaunchError("--max-input-length is the old name of --max-input-tokens. Give only one of them.")
    settled = replace(
        options,
        num_shard=_count_shards(options, gpus),
        max_input_tokens=options.max_input_tokens or options.max_input_length,
        max_batch_size=options.max_batch_size or options.max_concurrent_requests,
        max_loaded_adapters=_count_adapter_slots(options),
    )
    _check_stages(settled)
    if options.rope_scaling or options.rope_factor:
        settled = replace(
            settled, rope_scaling=options.rope_scaling or "linear", rope_factor=options.rope_factor or 1.0
        )
    _check_token_limits(settled)
    if options.quantize in settings.UNIMPLEMENTED_QUANTIZATION:
        raise LaunchError(
            f"--quantize {options.quantize} is not implemented. "
            "Use --quantize int8 or int4, or a GPTQ, AWQ or compressed-tensors checkpoint."
        )
    if options.draft_model_id and options.speculate == 0:
        raise LaunchError("--speculate 0 turns speculation off, so --draft-model-id would go unused. Drop one of them.")
    if options.nnodes > 1 and options.node_rank >= options.nnodes:
        raise LaunchError(f"--node-rank {options.node_rank} must be less than --nnodes {options.nnodes}.")
    if options.nnodes > 1 and not environment.get(SECRET_VARIABLE):
        raise LaunchError(f"Several nodes need a shared secret. Set {SECRET_VARIABLE} to the same value on each.")
    if options.nnodes == 1:
        return replace(settled, node_rank=0)  # Job schedulers export NODE_RANK for their own purposes.
    return settled


def _count_adapter_slots(options: Options) -> int:
    slots = len(options.lora_adapters)
    if options.lora_adapter_dir is not None or options.allow_hub_adapters or options.enable_training_api:
        slots += settings.ON_DEMAND_ADAPTER_SLOTS
    if slots == 0:
        return 0
    return options.max_loaded_adapters or slots


def _count_shards(options: Options, gpus: int) -> int:
    if options.sharded is False:
        if (options.num_shard or 1) > 1 or options.nnodes > 1:
            raise LaunchError("--sharded false means one shard, but --num-shard or --nnodes asks for more.")
        return 1
    count = options.num_shard or max(gpus, 1) * options.nnodes
    if options.sharded and count < 2:
        raise LaunchError(f"--sharded true needs at least 2 shards, but there is 1 ({gpus} visible GPUs).")
    if count % options.nnodes:
        raise LaunchError(
            f"--num-shard {count} counts all nodes, so it must be a multiple of --nnodes {options.nnodes}."
        )
    return count


def _check_stages(options: Options) -> None:
    shards, stages = options.num_shard or 1, options.pipeline_parallel_size
    if shards % stages:
        raise LaunchError(
            f"--num-shard counts the shards of all stages, so it must be a multiple of --pipeline-parallel-size "
            f"{stages}, and it is {shards}."
        )


def _check_token_limits(options: Options) -> None:
    for smaller, larger, gap in (
        ("max_input_tokens", "max_total_tokens", 1),
        ("max_input_tokens", "max_batch_total_tokens", 1),
        ("max_total_tokens", "max_batch_total_tokens", 0),
        ("max_batch_prefill_tokens", "max_batch_total_tokens", 0),
    ):
        low, high = getattr(options, smaller), getattr(options, larger)
        if low and high and low + gap > high:
            relation = "less than" if gap else "at most"
            raise LaunchError(f"{spelling(smaller)} ({low}) must be {relation} {spelling(larger)} ({high}).")

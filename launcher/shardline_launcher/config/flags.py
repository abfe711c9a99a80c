"""Every flag of `shardline serve`, declared once. The parser, `--help` and docs/flags.md are made from these classes.

A field that has the name of a field in `shardline_common.settings` is passed on to that process.
"""
# ruff: noqa: RUF009  (`flag` gives each instance a copy of the default)

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any

from shardline_common.settings import RouterSettings, ShardSettings
from shardline_launcher.config import values
from shardline_launcher.config.values import OneOf, natural, positive, positive_number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_DEMAND_ADAPTER_SLOTS = 16
QUANTIZED_CHECKPOINTS = ("awq", "gptq", "marlin", "compressed-tensors", "fp8")
INT8_ALIASES = ("eetq", "bitsandbytes")
UNIMPLEMENTED_QUANTIZATION = ("exl2", "bitsandbytes-nf4", "bitsandbytes-fp4")

_ROUTER = RouterSettings(model_path="", tokenizer_path="")
_SHARD = ShardSettings(model_path="", tokenizer_path="")


@dataclass(frozen=True)
class Flag:
    default: Any
    help: str
    read: Callable[[str], Any] | None
    """None for a switch, which takes no value on the command line."""
    short: str | None = None
    overriding_variables: tuple[str, ...] = ()
    """A platform's names for it, which win over the variable of the flag's own name."""
    own_variable: bool = True
    repeatable: bool = False

    def variables(self, name: str) -> tuple[str, ...]:
        """The environment variables to look at, in order."""
        return (*self.overriding_variables, name.upper()) if self.own_variable else ()


def flag(default: Any, read: Callable[[str], Any] | None, help: str, **details: Any) -> Any:
    return field(default_factory=lambda: copy(default), metadata={"flag": Flag(default, help, read, **details)})


def switch(help: str, **details: Any) -> Any:
    return flag(False, None, help, **details)


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """Model"""

    model_id: str = flag(
        DEFAULT_MODEL,
        str,
        "A Hub id or a local directory. Medusa heads bring their base model with them.",
        overriding_variables=("HF_MODEL_ID",),
    )
    revision: str | None = flag(
        None, str, "A branch, tag or commit on the Hub.", overriding_variables=("HF_MODEL_REVISION",)
    )
    trust_remote_code: bool = switch(
        "Run code from the model's repository.", overriding_variables=("HF_MODEL_TRUST_REMOTE_CODE",)
    )
    huggingface_hub_cache: str | None = flag(None, str, "Where downloads are kept; by default, the Hub's usual cache.")
    weights_cache_override: str | None = flag(None, str, "A directory to take the weights from instead of the Hub.")
    tokenizer_config_path: str | None = flag(None, str, "A tokenizer_config.json to take the chat template from.")
    dtype: str = flag(
        _SHARD.dtype,
        OneOf(("auto", "float16", "bfloat16", "float32")),
        "The type of the weights. float32 is for comparing with transformers.",
    )
    quantize: str | None = flag(
        None,
        OneOf(("int8", *INT8_ALIASES, *QUANTIZED_CHECKPOINTS, *UNIMPLEMENTED_QUANTIZATION)),
        "int8 quantizes on load; eetq and bitsandbytes mean int8. Quantized checkpoints need no flag. "
        "exl2 and the 4-bit bitsandbytes formats are refused.",
        overriding_variables=("HF_MODEL_QUANTIZE",),
    )
    rope_scaling: str | None = flag(None, OneOf(("linear", "dynamic")), "Stretch the rotary positions.")
    rope_factor: float | None = flag(None, positive_number, "The factor of --rope-scaling. Alone, it means linear.")


@dataclass(frozen=True, kw_only=True)
class HardwareFlags:
    """Hardware"""

    device: str = flag(_SHARD.device, OneOf(("auto", "cpu", "cuda")), "auto takes a GPU when there is one.")
    num_shard: int | None = flag(
        None,
        positive,
        "Tensor-parallel processes on all nodes together; by default one for each visible GPU.",
        overriding_variables=("SM_NUM_GPUS",),
    )
    sharded: bool | None = flag(None, values.boolean, "false means one shard; true insists on two or more.")
    threads: int | None = flag(None, positive, "CPU threads for each shard; by default its share of the cores.")
    disable_custom_kernels: bool = switch("Use plain torch in place of the C++ and Triton kernels.")
    kv_cache_dtype: str = flag(
        _SHARD.kv_cache_dtype, OneOf(("auto", "fp8_e4m3fn", "fp8_e5m2")), "The type of the KV cache on a GPU."
    )
    cuda_graphs: list[int] = flag(_SHARD.cuda_graphs, values.graph_sizes, "Row counts to capture; 0 captures none.")
    cuda_memory_fraction: float = flag(_SHARD.cuda_memory_fraction, values.fraction, "The share of each GPU to use.")


@dataclass(frozen=True, kw_only=True)
class NodeFlags:
    """Several nodes"""

    nnodes: int = flag(1, positive, "Nodes in the group. All need the same SHARDLINE_GROUP_SECRET.")
    node_rank: int = flag(0, natural, "This node's number. Node 0 runs the router.")
    master_addr: str = flag("localhost", str, "The address of node 0.")
    master_port: int = flag(29500, values.integer(1, 65535), "The port on node 0 where the nodes meet.")


@dataclass(frozen=True, kw_only=True)
class BatchingFlags:
    """Batching"""

    max_concurrent_requests: int = flag(
        _ROUTER.max_concurrent_requests, positive, "Queued plus running requests; the next one gets 429."
    )
    max_batch_size: int | None = flag(None, positive, "Requests in one step; by default --max-concurrent-requests.")
    max_batch_total_tokens: int | None = flag(None, positive, "Tokens in the KV cache; by default what memory allows.")
    max_batch_prefill_tokens: int | None = flag(
        None, positive, "Tokens in one step; by default what suits the device. Longer prompts are chunked."
    )
    prefix_caching: bool = flag(_ROUTER.prefix_caching, values.boolean, "Reuse the KV cache of earlier prompts.")
    steps_in_flight: int | None = flag(None, positive, "Steps sent ahead; by default what suits the device.")
    speculate: int | None = flag(None, natural, "The most drafts in a step; 0 turns speculation off.")
    draft_model_id: str | None = flag(
        None, str, "A small model with the same vocabulary to draft with: an id, id@revision or a directory."
    )


@dataclass(frozen=True, kw_only=True)
class AdapterFlags:
    """LoRA adapters"""

    lora_adapters: list[str] = flag(
        [], values.comma_list, "Adapters to offer, as a comma list of id, id@revision or name=path.", repeatable=True
    )
    lora_adapter_dir: str | None = flag(None, str, "A directory of adapters that requests may name.")
    allow_hub_adapters: bool = switch("Download from the Hub any adapter that a request names.")
    max_loaded_adapters: int | None = flag(
        None,
        positive,
        f"Adapters in memory at once; by default those of --lora-adapters, plus {ON_DEMAND_ADAPTER_SLOTS} "
        "if requests may name others.",
    )
    max_lora_rank: int = flag(_SHARD.max_lora_rank, positive, "The highest rank of an adapter.")


@dataclass(frozen=True, kw_only=True)
class LimitFlags:
    """Limits on a request"""

    max_input_tokens: int | None = flag(None, positive, "The longest prompt; by default --max-total-tokens less one.")
    max_input_length: int | None = flag(None, positive, "The old name of --max-input-tokens.")
    max_total_tokens: int | None = flag(
        None, values.integer(2), "Prompt plus output; by default what the model and the cache allow."
    )
    max_best_of: int = flag(_ROUTER.max_best_of, positive, "The highest best_of and n.")
    max_stop_sequences: int = flag(_ROUTER.max_stop_sequences, natural, "Stop strings.")
    max_top_n_tokens: int = flag(_ROUTER.max_top_n_tokens, natural, "Alternatives for each token.")
    max_client_batch_size: int = flag(_ROUTER.max_client_batch_size, positive, "Prompts in one request.")
    allowed_max_new_tokens: int | None = flag(
        None, positive, "A cap on max_new_tokens for the transformers-bloom-inference routes."
    )
    payload_limit: int = flag(_ROUTER.payload_limit, positive, "Bytes in a body.")
    max_json_depth: int = flag(_ROUTER.max_json_depth, positive, "Nesting in a body.")
    max_grammar_bytes: int = flag(_ROUTER.max_grammar_bytes, positive, "Bytes in a grammar or schema.")
    disable_grammar_support: bool = switch("Refuse grammars.")
    allowed_image_hosts: list[str] = flag(
        [], values.comma_list, "Hosts that image links may point to. data: links always work.", repeatable=True
    )
    max_image_fetch_size: int = flag(_ROUTER.max_image_fetch_size, positive, "Bytes in a linked image.")
    max_image_pixels: int = flag(_ROUTER.max_image_pixels, positive, "Pixels in an image.")
    client_timeout: float = flag(
        _ROUTER.client_timeout, positive_number, "Seconds a client may take to send, or go without reading."
    )


@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    """Server"""

    hostname: str = flag(_ROUTER.hostname, str, "The IP address to listen on.")
    port: int = flag(
        _ROUTER.port,
        values.port_number,
        "The port to listen on; 0 takes a free one.",
        short="-p",
        overriding_variables=("AIP_HTTP_PORT", "SAGEMAKER_BIND_TO_PORT"),
    )
    api_key: str | None = flag(None, str, "A bearer key that requests must carry.")
    cors_allow_origin: list[str] = flag(
        [], values.comma_list, "Origins that browsers may call from; by default any.", repeatable=True
    )
    validation_workers: int = flag(_ROUTER.validation_workers, positive, "Threads that tokenize and check requests.")
    watermark_gamma: float = flag(_ROUTER.watermark_gamma, values.fraction, "The watermark's share of the vocabulary.")
    watermark_delta: float = flag(_ROUTER.watermark_delta, values.number, "What the watermark adds to those logits.")
    compute_type: str | None = flag(None, str, "The value of the x-compute-type header.")
    vertex_predict_route: str | None = flag(
        None, str, "Another path for /vertex.", overriding_variables=("AIP_PREDICT_ROUTE",)
    )
    vertex_health_route: str | None = flag(
        None, str, "Another path for /health.", overriding_variables=("AIP_HEALTH_ROUTE",)
    )
    graceful_termination_timeout: int = flag(
        90, natural, "Seconds that accepted requests get to finish after SIGTERM.", short="-g"
    )
    step_timeout: float = flag(_ROUTER.step_timeout, positive_number, "Seconds after which a step counts as hung.")
    shard_uds_path: str | None = flag(
        None, str, "A prefix for the private directory of sockets; by default in the temporary directory."
    )


@dataclass(frozen=True, kw_only=True)
class LogFlags:
    """Logs and traces"""

    json_output: bool = switch("Log one JSON object a line.")
    log_level: str = flag(_ROUTER.log_level, values.level, "debug, info, warn, error or off.")
    otlp_endpoint: str | None = flag(None, str, "An OpenTelemetry collector to send traces to, over gRPC.")
    otlp_service_name: str = flag(_ROUTER.otlp_service_name, str, "The service.name of traces.")
    env: bool = switch("Log versions and hardware, then start as usual.", short="-e", own_variable=False)


@dataclass(frozen=True, kw_only=True)
class InertFlags:
    """Accepted for TGI's sake, without effect"""

    waiting_served_ratio: float | None = flag(None, values.number, "Prompts join the running batch at every step.")
    max_waiting_tokens: int | None = flag(None, natural, "Prompts join the running batch at every step.")
    enable_prefill_logprobs: bool = switch("Prompt logprobs always work.")
    prometheus_port: int | None = flag(None, values.port_number, "Metrics are on the main port, at /metrics.")
    usage_stats: str | None = flag(None, OneOf(("on", "off", "no-stack")), "No usage statistics are ever sent.")
    ngrok: bool = switch("No tunnel is opened.")
    ngrok_authtoken: str | None = flag(None, str, "No tunnel is opened.")
    ngrok_edge: str | None = flag(None, str, "No tunnel is opened.")


INERT_VARIABLES = {
    "ATTENTION": "There is one attention kernel for each device.",
    "USE_FLASH_ATTENTION": "There is one attention kernel for each device.",
    "PREFILL_CHUNKING": "Long prompts are always chunked.",
    "TGI_WIGGLE_ROOM": "The cache is sized from measured memory.",
    "LOG_COLORIZE": "Logs are never coloured.",
}


@dataclass(frozen=True, kw_only=True)
class Options(
    ModelFlags, HardwareFlags, NodeFlags, BatchingFlags, AdapterFlags, LimitFlags, ServerFlags, LogFlags, InertFlags
):
    """The value of every flag."""


def flags_of(group: type) -> dict[str, Flag]:
    return {entry.name: entry.metadata["flag"] for entry in fields(group)}


def groups() -> Iterator[tuple[str, dict[str, Flag]]]:
    """Each group's title and flags, in the order of `--help`."""
    for group in Options.__bases__:
        yield str(group.__doc__), flags_of(group)

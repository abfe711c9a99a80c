"""Every flag, declared once, and the settings that the launcher makes of them for the processes that it starts.

A new flag is one field of one group here. The parser, its variable, `--help`, docs/flags.md, `shardline.LLM` and the
router's and the shards' settings all follow from that field.
"""
# ruff: noqa: RUF009  (`flag` gives each instance a copy of the default)

import json
import os
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from shardline_common.flags import (
    Flag,
    OneOf,
    SomeOf,
    boolean,
    comma_list,
    flag,
    flags_of,
    fraction,
    graph_sizes,
    integer,
    level,
    natural,
    number,
    port_number,
    positive,
    positive_number,
    switch,
)

# In the environment and not on the command line, where other users could read the API key.
SETTINGS_VARIABLE = "SHARDLINE_SETTINGS"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_DEMAND_ADAPTER_SLOTS = 16
MOST_ANSWERS, TGI_MOST_ANSWERS = 64, 16
MOST_ALTERNATIVES, TGI_MOST_ALTERNATIVES = 100, 20
DECODE_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
MIXED_GRAPH_SIZES = (160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)
"""From here on a row costs time, so padding is kept under a fifth of a step. A larger step outlasts its launches."""
QUANTIZED_CHECKPOINTS = ("awq", "gptq", "marlin", "compressed-tensors")
QUANTIZED_ON_LOAD = ("int8", "int4", "fp8")
INT8_ALIASES = ("eetq", "bitsandbytes")
UNIMPLEMENTED_QUANTIZATION = ("exl2", "bitsandbytes-nf4", "bitsandbytes-fp4")


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """Model"""

    model_id: str = flag(
        DEFAULT_MODEL,
        str,
        "A Hub id, a local directory, a GGUF file, or REPO:Q4_K_M for one on the Hub. "
        "Medusa heads bring their base model with them.",
        overriding_variables=("HF_MODEL_ID",),
    )
    served_model_name: list[str] = flag(
        [],
        comma_list,
        "The model's names in the API; replies have the first. With it, a request for another model gets 404.",
        repeatable=True,
    )
    revision: str | None = flag(
        None, str, "A branch, tag or commit on the Hub.", overriding_variables=("HF_MODEL_REVISION",)
    )
    trust_remote_code: bool = switch(
        "Run code from the model's repository.", overriding_variables=("HF_MODEL_TRUST_REMOTE_CODE",), agreed=True
    )
    huggingface_hub_cache: str | None = flag(None, str, "Where downloads are kept; by default, the Hub's usual cache.")
    weights_cache_override: str | None = flag(None, str, "A directory to take the weights from instead of the Hub.")
    tokenizer_config_path: str | None = flag(None, str, "A tokenizer_config.json to take the chat template from.")
    ignore_generation_config: bool = switch(
        "Take only the end tokens from the checkpoint's generation config, and not its sampling or its constraints."
    )
    dtype: str = flag(
        "auto",
        OneOf(("auto", "float16", "bfloat16", "float32")),
        "The type of the weights. float32 is for comparing with transformers.",
        agreed=True,
    )
    quantize: str | None = flag(
        None,
        OneOf((*QUANTIZED_ON_LOAD, *INT8_ALIASES, *QUANTIZED_CHECKPOINTS, *UNIMPLEMENTED_QUANTIZATION)),
        "int8, int4 and fp8 quantize on load; eetq and bitsandbytes mean int8. Quantized checkpoints need no flag. "
        "exl2 and the 4-bit bitsandbytes formats are refused.",
        overriding_variables=("HF_MODEL_QUANTIZE",),
        agreed=True,
    )
    rope_scaling: str | None = flag(None, OneOf(("linear", "dynamic")), "Stretch the rotary positions.", agreed=True)
    rope_factor: float | None = flag(
        None, positive_number, "The factor of --rope-scaling. Alone, it means linear.", agreed=True
    )


@dataclass(frozen=True, kw_only=True)
class ModelSetFlags:
    """Several models"""

    models: str | None = flag(
        None, str, "A TOML file with a table of flags for each model, in place of --model-id.", own_variable=False
    )
    max_loaded_models: int | None = flag(
        None, positive, "Models in memory at once. They then load on first use, and the least recently used leaves."
    )
    model_idle_timeout: float | None = flag(
        None, positive_number, "Seconds without a request after which a model is unloaded, until its next one."
    )


@dataclass(frozen=True, kw_only=True)
class HardwareFlags:
    """Hardware"""

    device: str = flag("auto", OneOf(("auto", "cpu", "cuda")), "auto takes a GPU when there is one.", agreed=True)
    num_shard: int | None = flag(
        None,
        positive,
        "Processes that share the model, on all nodes together; by default one for each visible GPU.",
        overriding_variables=("SM_NUM_GPUS",),
        agreed=True,
    )
    pipeline_parallel_size: int = flag(
        1, positive, "Stages that the layers are cut into. Each has an equal part of --num-shard.", agreed=True
    )
    enable_expert_parallel: bool = switch(
        "Give each shard whole experts, in place of a slice of every expert.", agreed=True
    )
    sharded: bool | None = flag(None, boolean, "false means one shard; true insists on two or more.")
    threads: int | None = flag(
        None, positive, "CPU threads for each shard; by default its share of the cores, or 1 on a GPU."
    )
    disable_custom_kernels: bool = switch("Use plain torch in place of the C++ and Triton kernels.", agreed=True)
    disable_paged_lane: bool = switch(
        "Run a model without native code in the stock lane, on transformers' own attention."
    )
    kv_cache_dtype: str = flag(
        "auto",
        OneOf(("auto", "int8", "fp8_e4m3fn", "fp8_e5m2")),
        "The type of the KV cache: int8 on a CPU, or fp8 on a GPU.",
        agreed=True,
    )
    cuda_graphs: list[int] = flag(
        [*DECODE_GRAPH_SIZES, *MIXED_GRAPH_SIZES], graph_sizes, "Row counts to capture; 0 captures none.", agreed=True
    )
    cuda_kernels: list[str] = flag(
        [],
        SomeOf(("gemlite", "torch-int4", "torch-fp8", "split-prefill", "w8a16")),
        "Other GPU kernels to use, which have not been timed: gemlite, torch-int4, torch-fp8, split-prefill and w8a16.",
        agreed=True,
    )
    reproducible: bool = switch(
        "On a GPU, give a request the same bits in any batch and on any number of shards. The CPU kernels always do.",
        agreed=True,
    )
    cuda_memory_fraction: float = flag(1.0, fraction, "The share of each GPU to use.")


@dataclass(frozen=True, kw_only=True)
class NodeFlags:
    """Several nodes"""

    nnodes: int = flag(1, positive, "Nodes in the group. All need the same SHARDLINE_GROUP_SECRET.", agreed=True)
    node_rank: int = flag(0, natural, "This node's number. Node 0 runs the router.")
    master_addr: str = flag("localhost", str, "The address of node 0.")
    master_port: int = flag(29500, integer(1, 65535), "The port on node 0 where the nodes meet.")


@dataclass(frozen=True, kw_only=True)
class BatchingFlags:
    """Batching"""

    max_concurrent_requests: int = flag(128, positive, "Queued plus running requests; the next one gets 429.")
    max_batch_size: int | None = flag(
        None, positive, "Requests in one step; by default --max-concurrent-requests.", agreed=True
    )
    max_batch_total_tokens: int | None = flag(
        None, positive, "Tokens in the KV cache; by default what memory allows.", agreed=True
    )
    max_cache_bytes: int | None = flag(
        None, positive, "Memory for each shard's KV cache; by default most of what is free, or its part of --models."
    )
    max_batch_prefill_tokens: int | None = flag(
        None, positive, "Tokens in one step; by default what suits the device. Longer prompts are chunked.", agreed=True
    )
    prefix_caching: bool = flag(True, boolean, "Reuse the KV cache of earlier prompts.")
    steps_in_flight: int | None = flag(None, positive, "Steps sent ahead; by default what suits the device.")
    speculate: int | None = flag(None, natural, "The most drafts in a step; 0 turns speculation off.", agreed=True)
    disable_prediction_head: bool = switch(
        "Leave out the checkpoint's multi-token-prediction head, which drafts by default.", agreed=True
    )
    disable_self_draft: bool = switch("On a CPU, do not keep a 5-bit copy of the model to draft with.")
    draft_model_id: str | None = flag(
        None, str, "A small model with the same vocabulary to draft with: an id, id@revision or a directory."
    )


@dataclass(frozen=True, kw_only=True)
class StateFlags:
    """What outlives a restart"""

    state_dir: str | None = flag(
        None, str, "A directory for cached prefixes and stored responses. Replicas may share it.", agreed=True
    )
    max_disk_cache_bytes: int = flag(
        2**34, natural, "Room for prefixes in --state-dir, for all that share it; 0 keeps none.", agreed=True
    )
    max_host_cache_bytes: int | None = flag(
        None,
        natural,
        "Host memory on each node for prefixes, as a tier before the disk. By default none, "
        "or a quarter of what is available with GPUs and --state-dir.",
        agreed=True,
    )


@dataclass(frozen=True, kw_only=True)
class AdapterFlags:
    """LoRA adapters"""

    lora_adapters: Collection[str] = flag(
        [], comma_list, "Adapters to offer, as a comma list of id, id@revision or name=path.", repeatable=True
    )
    lora_adapter_dir: str | None = flag(None, str, "A directory of adapters that requests may name.")
    allow_hub_adapters: bool = switch("Download from the Hub any adapter that a request names.")
    max_loaded_adapters: int | None = flag(
        None,
        positive,
        f"Adapters in memory at once; by default those of --lora-adapters, plus {ON_DEMAND_ADAPTER_SLOTS} "
        "if requests may name others.",
        agreed=True,
    )
    max_lora_rank: int = flag(64, positive, "The highest rank of an adapter.", agreed=True)


@dataclass(frozen=True, kw_only=True)
class LimitFlags:
    """Limits on a request"""

    max_input_tokens: int | None = flag(None, positive, "The longest prompt; by default --max-total-tokens less one.")
    max_input_length: int | None = flag(None, positive, "The old name of --max-input-tokens.")
    max_total_tokens: int | None = flag(
        None, integer(2), "Prompt plus output; by default what the model and the cache allow.", agreed=True
    )
    max_best_of: int | None = flag(
        None, positive, f"The highest best_of and n; by default {MOST_ANSWERS}, and {TGI_MOST_ANSWERS} on TGI's routes."
    )
    max_stop_sequences: int = flag(16, natural, "Stop strings.")
    max_top_n_tokens: int | None = flag(
        None,
        natural,
        f"Alternatives for each token; by default {MOST_ALTERNATIVES}, and {TGI_MOST_ALTERNATIVES} on TGI's routes.",
    )
    max_client_batch_size: int = flag(1024, positive, "Prompts in one request.")
    max_reply_tokens: int = flag(
        2**22, positive, "Tokens in all the answers to one request, with their alternatives and scored prompts."
    )
    allowed_max_new_tokens: int | None = flag(
        None, positive, "A cap on max_new_tokens for the transformers-bloom-inference routes."
    )
    payload_limit: int | None = flag(
        None, positive, "Bytes in a body; by default 2,000,000, and 50,000,000 with its images or its recording."
    )
    max_json_depth: int = flag(64, positive, "Nesting in a body.")
    max_grammar_bytes: int = flag(262_144, positive, "Bytes in a grammar or schema.")
    disable_grammar_support: bool = switch("Refuse grammars.")
    allow_control_tokens: bool = switch(
        "Read control tokens that are typed in chat messages, such as the end of a turn, as tokens and not as text."
    )
    allowed_image_hosts: list[str] = flag(
        [], comma_list, "Hosts that image links may point to. data: links always work.", repeatable=True
    )
    max_image_fetch_size: int = flag(20_000_000, positive, "Bytes in a linked image.")
    max_image_pixels: int = flag(2**26, positive, "Pixels in an image.")
    max_audio_seconds: float = flag(3600.0, positive_number, "The length of a recording.")
    client_timeout: float = flag(60.0, positive_number, "Seconds a client may take to send, or go without reading.")

    def most_answers(self, default: int = MOST_ANSWERS) -> int:
        return self.max_best_of or default

    def most_alternatives(self, default: int = MOST_ALTERNATIVES) -> int:
        return default if self.max_top_n_tokens is None else self.max_top_n_tokens


@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    """Server"""

    hostname: str = flag(
        "127.0.0.1", str, "The IP address to listen on. 0.0.0.0 is all, and the default of text-generation-launcher."
    )
    port: int = flag(
        3000,
        port_number,
        "The port to listen on; 0 takes a free one.",
        short="-p",
        overriding_variables=("AIP_HTTP_PORT", "SAGEMAKER_BIND_TO_PORT"),
    )
    api_key: str | None = flag(None, str, "A bearer key that requests must carry.", secret=True)
    api_keys_file: str | None = flag(
        None, str, "A TOML file with a key for each tenant. It is read again when it changes."
    )
    enable_training_api: bool = switch(
        "Serve the routes with which a trainer pauses the server and replaces its weights and adapters.", agreed=True
    )
    cors_allow_origin: list[str] = flag(
        [],
        comma_list,
        "Other origins whose pages may call the server, or *. By default none, or any if a key is required.",
        repeatable=True,
    )
    validation_workers: int = flag(2, positive, "Threads that tokenize and check one tenant's requests, for each size.")
    max_stored_response_bytes: int = flag(2**27, natural, "Room for stored responses; 0 stores none.")
    logprobs_mode: str = flag(
        "raw_logprobs",
        OneOf(("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")),
        "What OpenAI's and vLLM's routes report as logprobs. processed is after penalties, temperature and filters.",
    )
    enable_return_routed_experts: bool = switch("Make `return_routed_experts` true by default, as vLLM's flag does.")
    watermark_gamma: float = flag(0.5, fraction, "The watermark's share of the vocabulary.")
    watermark_delta: float = flag(2.0, number, "What the watermark adds to those logits.")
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
    step_timeout: float = flag(300.0, positive_number, "Seconds after which a step counts as hung.")
    max_shard_restarts: int = flag(
        10, natural, "Restarts of dead or hung shards before the server gives up. Ten stable minutes reset the count."
    )
    shard_uds_path: str | None = flag(
        None, str, "A prefix for the private directory of sockets; by default in the temporary directory."
    )


@dataclass(frozen=True, kw_only=True)
class LogFlags:
    """Logs and traces"""

    json_output: bool = switch("Log one JSON object a line.")
    log_level: str = flag("info", level, "debug, info, warn, error or off.")
    otlp_endpoint: str | None = flag(None, str, "An OpenTelemetry collector to send traces to, over gRPC.")
    otlp_service_name: str = flag("text-generation-inference.router", str, "The service.name of traces.")
    env: bool = switch("Log versions and hardware, then start as usual.", short="-e", own_variable=False)


@dataclass(frozen=True, kw_only=True)
class InertFlags:
    """Accepted for TGI's sake, without effect"""

    waiting_served_ratio: float | None = flag(None, number, "Prompts join the running batch at every step.")
    max_waiting_tokens: int | None = flag(None, natural, "Prompts join the running batch at every step.")
    enable_prefill_logprobs: bool = switch("Prompt logprobs always work.")
    prometheus_port: int | None = flag(None, port_number, "Metrics are on the main port, at /metrics.")
    usage_stats: str | None = flag(None, OneOf(("on", "off", "no-stack")), "No usage statistics are ever sent.")
    ngrok: bool = switch("No tunnel is opened.")
    ngrok_authtoken: str | None = flag(None, str, "No tunnel is opened.", secret=True)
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
    ModelFlags,
    ModelSetFlags,
    HardwareFlags,
    NodeFlags,
    BatchingFlags,
    StateFlags,
    AdapterFlags,
    LimitFlags,
    ServerFlags,
    LogFlags,
    InertFlags,
):
    """The value of every flag."""

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.api_keys_file)

    @property
    def model_names(self) -> list[str]:
        """What clients call the model. Replies have the first."""
        return self.served_model_name or [self.model_id]

    @property
    def loads_on_demand(self) -> bool:
        """Whether the model is first loaded for a request, and not at the start."""
        return bool(self.models and (self.max_loaded_models or self.model_idle_timeout))


def groups() -> Iterator[tuple[str, dict[str, Flag]]]:
    """Each group's title and flags, in the order of `--help`."""
    for group in Options.__bases__:
        yield str(group.__doc__), flags_of(group)


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """Where the launcher has put what the flags name."""

    model_path: str
    """A local directory with the checkpoint."""
    tokenizer_path: str
    """A tokenizer.json: the checkpoint's, or one that the launcher has made of its files."""
    config_digest: str = ""
    model_sha: str | None = None
    model_pipeline_tag: str | None = None
    weight_bytes: int = 0
    """An estimate of the memory that the weights take on all shards together."""
    is_encoder: bool = False
    """It is BERT or one of its kind."""
    max_positions: int = 0
    """The longest sequence by the model's config, or 0 if that sets no limit."""
    download_failure: str | None = None
    """Why a model of `--models` has no files, and so cannot be served."""
    draft_model_path: str | None = None
    medusa_path: str | None = None
    """A directory with Medusa heads for the model in `model_path`."""
    lora_adapters: dict[str, str] = field(default_factory=dict)
    """The names of `--lora-adapters`, each with its local directory."""


@dataclass(frozen=True, kw_only=True)
class Settings(Prepared, Options):
    """The flags, with the defaults that follow from others filled in, and the files."""

    max_batch_size: int = 128
    max_loaded_adapters: int = 0

    def to_environment(self) -> dict[str, str]:
        return {SETTINGS_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[SETTINGS_VARIABLE]))


@dataclass(frozen=True, kw_only=True)
class ShardSettings(Settings):
    address: str = ""
    """The gRPC target to listen on: `unix:PATH`, or `HOST:0` for a free port."""
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    rendezvous: str = ""
    """An `init_method` for torch.distributed: `file://PATH` on one node, `tcp://HOST:PORT` on several."""
    runtime_directory: str = ""
    """The launcher's, for what outlasts a restart of the shards: their caches' sizes, and updated weights."""

    @property
    def tensor_parallel_size(self) -> int:
        """The ranks of one pipeline stage."""
        return self.world_size // self.pipeline_parallel_size

    def unsharded(self, model_path: str) -> Self:
        """Return the settings of a draft model, which runs whole on the first rank with its own rotary settings."""
        alone = replace(self, rank=0, world_size=1, pipeline_parallel_size=1)
        return replace(alone, model_path=model_path, rope_scaling=None, rope_factor=None)


@dataclass(frozen=True, kw_only=True)
class RouterSettings(Settings):
    shard_address: str = ""
    """The gRPC target of rank 0, which names the others."""
    http_socket: str = ""
    """A Unix socket to listen on in place of the port."""
    launcher_socket: str = ""
    """A Unix socket on which the launcher starts and stops shards."""
    model_set_file: str = ""
    """With `--models`: a JSON list of each model's settings."""

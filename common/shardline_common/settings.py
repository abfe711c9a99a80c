"""What the launcher tells the processes it starts. The defaults here are the defaults of the flags."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Self

# In the environment and not on the command line, where other users could read the API key.
SETTINGS_VARIABLE = "SHARDLINE_SETTINGS"


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_path: str
    """A local directory with the checkpoint."""
    tokenizer_path: str
    """A tokenizer.json. For a checkpoint without one, the launcher has converted what there is."""
    json_output: bool = False
    log_level: str = "info"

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

    device: str = "auto"
    """`cpu`, `cuda`, or `auto` for a GPU when there is one."""
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantize: str | None = None
    """`int8` quantizes on load. Quantized checkpoints are recognised without it."""
    disable_custom_kernels: bool = False
    threads: int | None = None
    trust_remote_code: bool = False
    rope_scaling: str | None = None
    rope_factor: float | None = None

    max_total_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    """The most tokens the KV cache holds; by default, what memory allows."""
    max_batch_prefill_tokens: int | None = None
    """Rows in one step; by default, what suits the device."""
    max_batch_size: int = 128
    cuda_graphs: list[int] = field(default_factory=lambda: [1, 2, 4, 8, 16, 32, 64, 128])
    cuda_memory_fraction: float = 1.0

    speculate: int | None = None
    """The most drafts in a step; by default, what suits the speculator."""
    draft_model_path: str | None = None
    medusa_path: str | None = None
    """A directory with Medusa heads for the model in `model_path`."""

    max_loaded_adapters: int = 0
    max_lora_rank: int = 64


@dataclass(frozen=True, kw_only=True)
class RouterSettings(Settings):
    shard_address: str = ""
    """The gRPC target of rank 0, which names the others."""
    model_id: str = ""
    model_sha: str | None = None
    model_pipeline_tag: str | None = None
    tokenizer_config_path: str | None = None

    hostname: str = "0.0.0.0"
    port: int = 3000
    api_key: str | None = field(default=None, repr=False)
    cors_allow_origin: list[str] = field(default_factory=list)
    """Empty allows any origin."""
    compute_type: str | None = None
    vertex_predict_route: str | None = None
    vertex_health_route: str | None = None

    max_concurrent_requests: int = 128
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_best_of: int = 16
    """Limits `n` as well."""
    max_stop_sequences: int = 16
    max_top_n_tokens: int = 20
    max_client_batch_size: int = 32
    allowed_max_new_tokens: int | None = None
    """A cap on `max_new_tokens` for the transformers-bloom-inference routes."""
    payload_limit: int = 2_000_000
    max_json_depth: int = 64
    max_grammar_bytes: int = 262_144
    client_timeout: float = 60.0
    """Seconds that a client may take to send a request, or go without reading its stream."""
    validation_workers: int = 2
    disable_grammar_support: bool = False
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0

    prefix_caching: bool = True
    steps_in_flight: int | None = None
    """By default, what suits the device."""
    step_timeout: float = 300.0
    """Seconds after which a step counts as hung."""

    allowed_image_hosts: list[str] = field(default_factory=list)
    max_image_fetch_size: int = 20_000_000
    max_image_pixels: int = 50_000_000

    lora_adapters: dict[str, str] = field(default_factory=dict)
    """Names and local directories."""
    lora_adapter_dir: str | None = None
    allow_hub_adapters: bool = False

    otlp_endpoint: str | None = None
    otlp_service_name: str = "text-generation-inference.router"

"""adapter_config.json. Each key is obeyed, is harmless for a known reason, or makes the adapter a ValueError."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardline_common.model_files import UnreadableFile, read_json

OBEYED = (
    "alpha_pattern",
    "init_lora_weights",
    "lora_alpha",
    "peft_type",
    "peft_version",
    "r",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_rslora",
)
HARMLESS = {
    "the adapter's tensors name the modules that it changes": (
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "modules_to_save",
        "ensure_weight_tying",
        "bias",
        "lora_bias",
    ),
    "describes the base model, whose shapes are checked instead": (
        "auto_mapping",
        "base_model_name_or_path",
        "revision",
        "task_type",
    ),
    "tells how the base model holds its matrices; lora_A and lora_B are saved the same way": (
        "fan_in_fan_out",
        "megatron_config",
        "megatron_core",
        "runtime_config",
    ),
    "applies only in training": (
        "inference_mode",
        "lora_dropout",
        "monteclora_config",
        "velora_config",
    ),
    "configures the method in init_lora_weights, which is checked": (
        "astra_config",
        "corda_config",
        "eva_config",
        "loftq_config",
        "lora_ga_config",
    ),
    "applies only with a setting that is refused": ("qalora_group_size",),
    "a setting for training, from an early PEFT, ms-swift or Unsloth Studio": (
        "merge_weights",
        "lora_dtype",
        "lorap_emb_lr",
        "lorap_lr_ratio",
        "loraplus_lr_ratio",
        "unsloth_training_method",
    ),
}
"""By reason."""
UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)
KEEP_THE_BASE = ("none", "true", "false", "eva", "gaussian", "mica", "nora", "orthogonal")
"""Values of `init_lora_weights`, in lower case."""
CHANGE_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")
"""These initialisations also change the base weights, so the adapter does not fit the original model."""


def read_config(file: Path) -> dict[str, Any]:
    """Raises ValueError for an adapter that its config rules out. Clients see the message, so it has no path."""
    try:
        config = read_json(file)
    except UnreadableFile as error:
        raise ValueError(f"{file.name} cannot be read: {error.reason}") from error
    if config.get("peft_type", "LORA") != "LORA":
        raise ValueError(f"its peft_type is {config['peft_type']}, and only LORA is supported")
    accepted = set(OBEYED).union(*HARMLESS.values())
    # PEFT saves every field. One for a feature that is not in use is null, false or empty.
    for key in sorted(key for key, value in config.items() if value and key not in accepted):
        if key in UNSUPPORTED:
            raise ValueError(f"it sets {key}, which is not supported")
        raise ValueError(f"it sets {key}, which is unknown; if that changes no result, remove it from {file.name}")
    method = str(config.get("init_lora_weights")).lower()
    if method.startswith(CHANGE_THE_BASE):
        raise ValueError(f"it was initialised with {method}, which changes the base model; convert it to plain LoRA")
    if method not in KEEP_THE_BASE:
        raise ValueError(f"its init_lora_weights is {method}, which is unknown and may have changed the base model")
    return config


def peft_release(config: Mapping[str, Any]) -> tuple[int, int, int]:
    """Return the release of PEFT that saved the adapter. Releases before 0.18 wrote no version."""
    version = config.get("peft_version") or "0.17.0"
    match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?", str(version))
    if match is None:
        raise ValueError(f"its peft_version is {version!r}, which is not a version")
    major, minor, patch = map(int, match.groups()[:3])
    if match[4]:  # A development build comes before its release.
        patch -= 1
    return major, minor, patch

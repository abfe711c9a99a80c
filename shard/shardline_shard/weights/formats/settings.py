"""The keys of a `quantization_config`: those that a format obeys or refuses, and those that change no weight."""

import logging
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger(__name__)

READ = {
    *("quant_method", "producer", "quantization", "quant_algo", "quantized_layers"),
    *("bits", "w_bit", "group_size", "q_group_size", "weight_block_size", "config_groups", "desc_act", "static_groups"),
    *("format", "checkpoint_format", "is_marlin_format", "pack_dtype", "version", "backend"),
    *("zero_point", "has_zero_point", "pre_quant_scale", "adapter", "rotation", "sparsity_config", "transform_config"),
}
HARMLESS = {
    "the tensors show which modules are quantized": {
        *("modules_to_not_convert", "modules_to_convert", "modules_in_block_to_quantize", "block_name_to_quantize"),
        *("ignore", "ignored_layers", "exclude_modules", "lm_head", "quantization_status"),
    },
    "the tensors show each module's type, groups and zero points": {
        *("dynamic", "sym", "act_group_aware", "fmt", "scale_fmt", "expert_dtype"),
    },
    "the server chooses how activations and the KV cache are rounded": {
        *("activation_scheme", "activation_scale_ub", "kv_cache_scheme", "kv_cache_quant_algo"),
    },
    "records how the weights were calibrated": {
        *("tokenizer", "dataset", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs", "mse"),
        *("damp_percent", "damp_auto_increment", "true_sequential", "module_name_preceding_first_block"),
        *("meta", "model_name_or_path", "model_file_base_name", "global_compression_ratio"),
    },
    "chooses another server's kernels": {
        *("use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length"),
        *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "run_compressed", "dequantize", "use_optimized_inference"),
    },
}
"""By reason."""


def unknown_keys(section: Mapping[str, Any]) -> list[str]:
    known = READ.union(*HARMLESS.values())
    return sorted(key for key, value in section.items() if value and key not in known)


def warn_of_unknown_keys(section: Mapping[str, Any]) -> None:
    """Only a warning: quantizers save their own arguments here, and `refuse_unread` catches any unknown tensors."""
    keys = unknown_keys(section)
    if keys:
        logger.warning("These keys of the checkpoint's quantization_config are unknown and unused: %s", ", ".join(keys))

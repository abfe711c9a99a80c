"""Loads a model as transformers builds it, unless its config already shows that it cannot be served."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardline_common.settings import ShardSettings
from shardline_shard.layers.linear import Part
from shardline_shard.layers.positions import LENGTH_DEPENDENT, context_length, rope_parameters
from shardline_shard.models.loader import Loader
from shardline_shard.ops.reference import ReferenceOps

PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention"}
QUANTIZED_TENSORS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
LOADING = threading.Lock()
"""transformers patches torch for the whole process while it builds a model."""


class UnsupportedError(Exception):
    """Why a model cannot be served, as a clause."""


def read_config(settings: ShardSettings, stored: Mapping[str, Any]) -> tuple[Any, int | None]:
    """Return transformers' config, with the rotary flags applied, and the number of positions to serve."""
    if stored["model_type"] not in transformers.CONFIG_MAPPING and not settings.trust_remote_code:
        if "auto_map" in stored:
            raise UnsupportedError(
                "it needs code from its repository. If you trust that code, pass --trust-remote-code"
            )
        raise UnsupportedError(f"transformers {transformers.__version__} does not know this model type")
    config = transformers.AutoConfig.from_pretrained(settings.model_path, trust_remote_code=settings.trust_remote_code)
    text = config.get_text_config()
    if config.is_encoder_decoder:
        raise UnsupportedError("of encoder-decoder models, only T5 and Flan-T5 are supported")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and "auto_map" not in stored:
        raise UnsupportedError("it is not a causal language model")
    if others := set(getattr(text, "layer_types", None) or ()) - PLAIN_LAYERS:
        raise UnsupportedError(f"it has layers other than plain attention: {', '.join(sorted(others))}")
    if getattr(text, "kv_lora_rank", None):
        raise UnsupportedError("it uses latent attention")
    check_shards(text, settings.world_size)
    return config, apply_rope_settings(text, settings)


def check_shards(config: Any, ranks: int) -> None:
    if ranks == 1:
        return
    if not config.base_model_tp_plan:
        raise UnsupportedError("transformers has no plan for sharding it. Use --num-shard 1")
    kv = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if kv % ranks:
        raise UnsupportedError(f"its {kv} key-value heads do not divide among {ranks} shards. Change --num-shard")


def apply_rope_settings(config: Any, settings: ShardSettings) -> int | None:
    trained: int | None = getattr(config, "max_position_embeddings", None)
    stored = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in stored or trained is None:
        if settings.rope_scaling or settings.rope_factor is not None:
            cause = "its layers differ in their rotary settings" if stored else "it has no rotary positions"
            raise UnsupportedError(f"{cause}, so --rope-scaling and --rope-factor do not apply")
        return trained
    rope = rope_parameters({"rope_parameters": stored, "max_position_embeddings": trained}, settings)
    if rope.get("from_flags"):
        config.rope_parameters = {key: rope[key] for key in ("rope_type", "rope_theta", "factor")}
        config.rope_parameters["partial_rotary_factor"] = rope["partial_rotary_factor"]
    return context_length(rope, settings)


def load(loader: Loader, config: Any, max_positions: int | None) -> Any:
    """Return the model on the host, with eager attention, which is the one that applies every feature."""
    transformers.logging.disable_progress_bar()
    remote = {"trust_remote_code": loader.settings.trust_remote_code}
    options = {"config": config, "dtype": loader.ops.dtype, "attn_implementation": "eager", "output_loading_info": True}
    options["use_kernels"] = False  # transformers would fetch compiled code from the Hub
    for section in ("quantization_config", "compression_config"):
        vars(config).pop(section, None)
    with LOADING:
        with torch.device("meta"):
            skeleton = transformers.AutoModelForCausalLM.from_config(config, **remote)
        if getattr(skeleton, "_is_stateful", False):
            raise UnsupportedError("it keeps a recurrent state, which a paged cache cannot hold")
        if quantized := quantized_modules(loader, skeleton):
            state = state_without_matrices(loader, quantized)
            model, report = type(skeleton).from_pretrained(None, state_dict=state, **options)
        else:
            model, report = type(skeleton).from_pretrained(loader.settings.model_path, **options)
    if missing := sorted(report["missing_keys"]):
        raise UnsupportedError(f"its checkpoint lacks {len(missing)} tensors, such as `{missing[0]}`")
    for name, module in quantized.items():
        model.get_submodule(name).forward = partial(quantized_linear, loader, name, module.out_features)
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if max_positions and set(kinds.values() if isinstance(kinds, dict) else [kinds]) & set(LENGTH_DEPENDENT):
            module.forward = partial(rotate_as_if_full, module.forward, max_positions)
    return model


def is_quantized(loader: Loader, module: str) -> bool:
    return any(f"{module}.{name}" in loader.checkpoint for name in QUANTIZED_TENSORS)


def quantized_modules(loader: Loader, skeleton: nn.Module) -> dict[str, nn.Linear]:
    stored = {name.rpartition(".")[0] for name in loader.checkpoint if name.rpartition(".")[2] in QUANTIZED_TENSORS}
    linears = {name: module for name, module in skeleton.named_modules() if type(module) is nn.Linear}
    # transformers would merge or rename these without their scales, and then agree with us on nonsense.
    if others := sorted(stored - linears.keys()):
        raise UnsupportedError(f"`{others[0]}` is quantized but is no plain linear. Use an unquantized checkpoint")
    return {name: linears[name] for name in stored}


def state_without_matrices(loader: Loader, quantized: dict[str, nn.Linear]) -> dict[str, Tensor]:
    """Return the checkpoint's tensors, where each quantized matrix is a stand-in that takes no memory."""
    checkpoint, zero = loader.checkpoint, torch.zeros((), dtype=loader.ops.dtype)
    state = {name: checkpoint.view(name) for name in checkpoint if name.rpartition(".")[0] not in quantized}
    for module_name, module in quantized.items():
        state[f"{module_name}.weight"] = zero.expand(module.weight.shape)
        if module.bias is not None:
            state[f"{module_name}.bias"] = checkpoint.view(f"{module_name}.bias")
    return state


def quantized_linear(loader: Loader, module: str, outputs: int, x: Tensor) -> Tensor:
    ops, inputs = ReferenceOps(x.device, torch.float32), x.shape[-1]
    weight = ops.pack(loader.read(Part(module, (outputs, inputs), [range(outputs)], range(inputs))))
    return ops.linear(x.flatten(0, -2).float(), weight).view(*x.shape[:-1], -1).to(x.dtype)


def rotate_as_if_full(
    rotary: Callable[..., tuple[Tensor, ...]], length: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    """Some rotary tables follow the batch's last position. Adding the context's last keeps rows independent."""
    padded = nn.functional.pad(position_ids, (0, 1), value=length - 1)
    return tuple(table[:, :-1] for table in rotary(x, padded, *args, **kwargs))

"""Every private or undocumented name of transformers that the shard uses. A minor release may change any of them."""

import inspect
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.initialization import no_init_weights as no_init_weights

BUILD_LOCK = threading.Lock()
"""Hold it while building a model: transformers patches torch for the whole process meanwhile."""

# The functions that recurrent layers call. Each family's file has its own copies.
CONVOLUTION = "causal_conv1d_forward"
MAMBA2_SCAN = "mamba2_scan_forward"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
"""The forms that a layer calls when it is given no cache."""


def has_model(auto_class: str, config: Any) -> bool:
    """Whether an auto class, such as `AutoModelForCausalLM`, has a model for this config."""
    return type(config) in getattr(transformers, auto_class)._model_mapping


def uses_attention_interface(network: Any) -> bool:
    """transformers guesses this from the model's source, and says yes for a few models that do not."""
    return bool(network._can_set_attn_implementation())


def is_stateful(network: Any) -> bool:
    """Whether the model declares a recurrent state. The pinned release no longer sets this; a repository's code may."""
    return bool(getattr(network, "_is_stateful", False))


def called_functions(module: nn.Module) -> set[str]:
    """Return the global names and attributes that a module's `forward` refers to."""
    return set(inspect.unwrap(type(module).forward).__code__.co_names)


def replace_functions(module: Any, functions: Mapping[str, Callable[..., Any]]) -> None:
    """Make this one module's `forward` call `functions` in place of its file's. Other models are not affected.

    Its decorators are dropped. They only rename old arguments and load offloaded weights.
    """
    original = inspect.unwrap(type(module).forward)
    names = {**original.__globals__, **functions}
    forward = FunctionType(original.__code__, names, original.__name__, original.__defaults__, original.__closure__)
    forward.__kwdefaults__ = original.__kwdefaults__
    module.forward = MethodType(forward, module)


def generation_positions(network: Any, inputs: Mapping[str, Any]) -> Tensor:
    """Return a prompt's positions, `[1, tokens]`. Under M-RoPE they are `[1 + axes, 1, tokens]`."""
    positions: Tensor = network._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
    return positions


def request_attention(config: Any, implementation: str) -> None:
    """Choose the attention of the modules that will be built from this config."""
    config._attn_implementation = implementation


def has_plain_experts(module: nn.Module) -> bool:
    """Whether this is a stack of gated experts without biases, laid out as `[experts, outputs, inputs]`."""
    layout = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
    if any(getattr(module, flag, None) != value for flag, value in layout.items()):
        return False
    return len(list(module.parameters())) == 2


def has_dense_experts(module: nn.Module) -> bool:
    """Whether this is a stack like Llama 4's, laid out as `[experts, inputs, outputs]`.

    It is given every row once for each expert, as zeros where the router did not choose that expert.
    """
    dimensions = {name: parameter.ndim for name, parameter in module.named_parameters(recurse=False)}
    if dimensions != {"gate_up_proj": 3, "down_proj": 3} or not hasattr(module, "act_fn"):
        return False
    return len(inspect.signature(module.forward).parameters) == 1


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Run the gated activation of a stack of experts."""
    activated: Tensor = experts._apply_gate(gate_and_up)
    return activated


def forward_inputs(
    network: Any, token_ids: Tensor, model_kwargs: dict[str, Any], new_tokens: int | None, is_first: bool
) -> dict[str, Any]:
    """Return the arguments of the forward pass over the last `new_tokens` of `token_ids`, or with None over all."""
    inputs: dict[str, Any] = network.prepare_inputs_for_generation(
        token_ids, next_sequence_length=new_tokens, is_first_iteration=is_first, **model_kwargs
    )
    return inputs


def next_model_kwargs(network: Any, outputs: Any, model_kwargs: dict[str, Any], new_tokens: int) -> dict[str, Any]:
    """Carry the cache, masks and positions over to the next forward pass, as `generate` does."""
    options = {"is_encoder_decoder": network.config.is_encoder_decoder}
    if new_tokens > 1:  # Some models override the method without this argument.
        options["num_new_tokens"] = new_tokens
    updated: dict[str, Any] = network._update_model_kwargs_for_generation(outputs, model_kwargs, **options)
    return updated


def load_order(names: Iterable[str]) -> list[str]:
    """Sort tensor names as transformers does, with `experts.2` before `experts.10`."""
    return sorted(names, key=dot_natural_key)


@dataclass(frozen=True, slots=True)
class Destination:
    """Where `from_pretrained` puts one tensor of a checkpoint."""

    parameter: str
    operations: list[str]
    """The class names of the operations that join, split or reshape it on the way."""
    operand: int = 0
    """Its place among the inputs of those operations. Of a gate and an up projection, the gate is 0."""
    other_parameters: tuple[str, ...] = ()
    """Those that get the rest of a tensor that is split."""


class Conversions:
    """How `from_pretrained` maps a checkpoint's tensors to a model's parameters."""

    def __init__(self, skeleton: Any) -> None:
        self.parameters: dict[str, Tensor] = skeleton.state_dict()
        conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._converter_of = {pattern: entry for entry in self._converters for pattern in entry.source_patterns}
        self._prefix = skeleton.base_model_prefix
        self._ignored = skeleton._keys_to_ignore_on_load_unexpected or ()
        self._optional = skeleton._keys_to_ignore_on_load_missing or ()
        self._tied_to: dict[str, str] = skeleton.all_tied_weights_keys

    def destination(self, stored: str) -> Destination:
        """The model may have no parameter of the name that is returned."""
        name, pattern = rename_source_key(stored, self._renamings, self._converters, self._prefix, self.parameters)
        if name not in self.parameters and stored in self.parameters:
            return Destination(stored, operations=[])
        if not pattern:
            return Destination(name, operations=[])
        converter = self._converter_of[pattern]
        operations = [type(operation).__name__ for operation in converter.operations]
        first_target, *other_targets = converter.target_patterns
        other_parameters = tuple(name.replace(first_target, target) for target in other_targets)
        return Destination(name, operations, converter.source_patterns.index(pattern), other_parameters)

    def missing(self, filled: Iterable[str]) -> list[str]:
        """Return the parameters that the model needs, and that are neither among `filled` nor tied to one of them."""
        sources = {self._tied_to.get(name, name) for name in filled}
        empty = [name for name in self.parameters if self._tied_to.get(name, name) not in sources]
        return [name for name in empty if not any(re.search(pattern, name) for pattern in self._optional)]

    def is_ignored(self, parameter: str) -> bool:
        """Whether the model lists this name as one that a checkpoint may have in excess."""
        return any(re.search(pattern, parameter) for pattern in self._ignored)

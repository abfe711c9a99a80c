"""Loads a checkpoint into transformers' model, except for the matrices that are to stay quantized."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardline_shard.layers.linear import Part
from shardline_shard.layers.positions import LENGTH_DEPENDENT
from shardline_shard.models.hf.config import HfConfig, UnsupportedError
from shardline_shard.models.hf.internals import BUILD_LOCK, Conversions, Destination, has_plain_experts, load_order
from shardline_shard.models.loader import Loader
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats import quantized_modules

logger = logging.getLogger(__name__)

ROUTERS = ("gate", "router", "shared_expert_gate")
STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
"""The operations by which transformers stacks the experts' matrices, and joins their gate and up projections."""
PROBE_LENGTH = 24
BORROWED = "borrowed"
"""The module name under which the loader finds tensors that come from the network and not from the files."""


@dataclass(frozen=True, slots=True)
class QuantizedMatrices:
    """Where the checkpoint's quantized matrices belong in transformers' model."""

    linears: dict[str, str] = field(default_factory=dict)
    """Maps transformers' name of a linear layer to the checkpoint's."""
    experts: dict[str, list[list[Part]]] = field(default_factory=dict)
    """Maps the name of a stack of experts to the parts of the checkpoint that make up each expert's matrix."""
    others: list[str] = field(default_factory=list)
    """The checkpoint's modules that are neither, and have to be dequantized."""

    def stored_modules(self) -> set[str]:
        modules = {*self.linears.values(), *self.others}
        for stack in self.experts.values():
            for parts in stack:
                modules.update(part.module for part in parts)
        return modules


@dataclass(frozen=True, slots=True)
class HfModel:
    network: Any
    """transformers' model, on the host. Its quantized linear layers and experts have their shapes, but no values."""
    quantized: QuantizedMatrices

    @contextmanager
    def stored_name(self, loader: Loader, module: str) -> Iterator[str]:
        """Yield a name under which the loader can read one of the network's modules.

        transformers may have renamed or rearranged an unquantized module, so its tensors are taken from the network.
        """
        if module in self.quantized.linears:
            yield self.quantized.linears[module]
            return
        tensors = self.network.get_submodule(module).state_dict(prefix=f"{BORROWED}.")
        with loader.checkpoint.borrowing(tensors):
            yield BORROWED

    def pack(self, loader: Loader, part: Part) -> Any:
        """Pack a slice of one of the network's modules, with its bias, for the kernels."""
        with self.stored_name(loader, part.module) as stored:
            return loader.pack([replace(part, module=stored)])


def is_router(module: str) -> bool:
    return module.rpartition(".")[2] in ROUTERS


def load_hf_model(loader: Loader, hf_config: HfConfig, auto_class: str, attention: str | None) -> HfModel:
    """`attention` names one of transformers' implementations. With None, transformers chooses."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Its load report would list each unexpected or missing tensor.
    skeleton, checkpoint = hf_config.skeleton(auto_class), loader.checkpoint
    tensors_of = quantized_modules(checkpoint)
    quantized = place_quantized(skeleton, checkpoint, list(tensors_of))
    state_dict = read_state_dict(skeleton, loader, quantized)
    with BUILD_LOCK:
        network, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,  # For a wrapper's text model alone, this is the text config.
            state_dict=state_dict,
            output_loading_info=True,
            attn_implementation=attention,
            experts_implementation="eager",
            dtype=loader.ops.dtype,
            use_kernels=False,  # transformers would fetch compiled code from the Hub
        )
    refuse_missing(report["missing_keys"])
    # Building the state dict marked tensors as read, used or not. The quantized matrices are read when they are packed.
    checkpoint.unread &= {name for module in quantized.stored_modules() for name in tensors_of[module]}
    checkpoint.unread |= unexpected_tensors(skeleton, checkpoint)
    if hf_config.max_positions:
        fix_rotary_tables(network, hf_config.max_positions)
    return HfModel(network.requires_grad_(False), quantized)


def read_state_dict(skeleton: Any, loader: Loader, quantized: QuantizedMatrices) -> dict[str, Tensor]:
    """Return views of the checkpoint's tensors, and empty placeholders for the matrices that stay quantized."""
    checkpoint, dtype = loader.checkpoint, loader.ops.dtype
    encoded = {name for names in quantized_modules(checkpoint).values() for name in names}
    state_dict = {name: checkpoint.view(name) for name in checkpoint if name not in encoded}

    linear_weights = [f"{module}.weight" for module in quantized.linears]
    for name in [*linear_weights, *quantized.experts]:
        state_dict[name] = torch.zeros((), dtype=dtype).expand(skeleton.get_parameter(name).shape)

    others = quantized.others
    if others:
        logger.warning("%d quantized matrices, such as %s, are widened to %s", len(others), others[0], dtype)
    for module in others:
        values = loader.format.floats(checkpoint, module, transposed=f"{module}_blocks" in checkpoint)
        state_dict[unquantized_name(checkpoint, module)] = values.to(dtype)
    return state_dict


def unquantized_name(checkpoint: Checkpoint, module: str) -> str:
    """Return the name that a quantized module's matrix would have in an unquantized checkpoint."""
    return module if checkpoint.is_stacked(module) else f"{module}.weight"


def destinations_of(checkpoint: Checkpoint, conversions: Conversions) -> dict[str, Destination]:
    """Return where each tensor goes. All the tensors of a quantized module go where its matrix would."""
    unquantized_names: dict[str, str] = {}
    for module, names in quantized_modules(checkpoint).items():
        unquantized_names |= dict.fromkeys(names, unquantized_name(checkpoint, module))
    return {name: conversions.destination(unquantized_names.get(name, name)) for name in load_order(checkpoint)}


def unexpected_tensors(skeleton: Any, checkpoint: Checkpoint) -> set[str]:
    """Return the stored names of the tensors that the model has no place for, and does not list as harmless."""
    conversions = Conversions(skeleton)
    expected = set()
    for name, destination in destinations_of(checkpoint, conversions).items():
        if destination.parameter in conversions.parameters or conversions.is_ignored(destination.parameter):
            expected.add(checkpoint.stored_name(name))
    return set(map(checkpoint.stored_name, checkpoint)) - expected


def check_fit(skeleton: Any, checkpoint: Checkpoint) -> None:
    """Refuse, from the headers alone, a checkpoint in which `from_pretrained` would miss a tensor or a shape."""
    conversions = Conversions(skeleton)
    encoded = {name for names in quantized_modules(checkpoint).values() for name in names}
    filled = set()
    for name, destination in destinations_of(checkpoint, conversions).items():
        parameter = conversions.parameters.get(destination.parameter)
        if parameter is None:
            continue
        filled.update([destination.parameter, *destination.other_parameters])
        is_copied = name not in encoded and not destination.operations
        if is_copied and checkpoint.shape(name) != parameter.shape:
            found, expected = list(checkpoint.shape(name)), list(parameter.shape)
            raise UnsupportedError(f"`{name}` has shape {found}, but the model's config implies {expected}")
    refuse_missing(conversions.missing(filled))


def refuse_missing(parameters: Iterable[str]) -> None:
    # An encoder is built with a classifier's pooler, whose result no decoder reads.
    missing = sorted(name for name in parameters if "encoder.pooler." not in name)
    if missing:
        raise UnsupportedError(f"its checkpoint lacks {len(missing)} tensors, such as `{missing[0]}`")


def place_quantized(skeleton: Any, checkpoint: Checkpoint, modules: list[str]) -> QuantizedMatrices:
    """Follow transformers' renaming of the checkpoint's quantized `modules`."""
    conversions = Conversions(skeleton)
    placed = QuantizedMatrices()
    # For each stack, and each matrix that is joined into it (the gate, then the up projection): one part per expert.
    stacks: dict[str, dict[int, list[Part]]] = defaultdict(lambda: defaultdict(list))
    for module in load_order(modules):
        destination = conversions.destination(unquantized_name(checkpoint, module))
        name, operations = destination.parameter, destination.operations
        if name not in conversions.parameters:
            continue  # It is harmless, such as an MTP head, or will be refused as unread.
        owner_name = name.rpartition(".")[0]
        owner = skeleton.get_submodule(owner_name)
        unsized = Part(module, shape=(0, 0), outputs=[], inputs=range(0))
        if not operations and isinstance(owner, nn.Linear):
            placed.linears[owner_name] = module
        elif not operations and checkpoint.is_stacked(module) and has_plain_experts(owner):
            count = len(conversions.parameters[name])
            stacks[name][0] += [replace(unsized, expert=expert) for expert in range(count)]
        elif operations in STACKING and has_plain_experts(owner):
            stacks[name][destination.operand].append(unsized)
        else:
            placed.others.append(module)
    for name, operands in stacks.items():
        in_order = [operands[place] for place in sorted(operands)]
        placed.experts[name] = parts_by_expert(name, conversions.parameters[name].shape, in_order)
    return placed


def parts_by_expert(name: str, stack_shape: torch.Size, operands: list[list[Part]]) -> list[list[Part]]:
    """Regroup a stack's parts by expert, and give each its size."""
    count, joined_outputs, inputs = stack_shape
    if any(len(parts) != count for parts in operands):
        raise UnsupportedError(f"only some of the experts in `{name}` are quantized, or are there at all")
    outputs = joined_outputs // len(operands)
    sized = partial(replace, shape=(outputs, inputs), outputs=[range(outputs)], inputs=range(inputs))
    return [list(map(sized, parts)) for parts in zip(*operands, strict=True)]


def fix_rotary_tables(network: Any, length: int) -> None:
    """Make each row's rotation independent of the rest of its batch.

    Dynamic RoPE and LongRoPE scale by the largest position in the call, so every call gets the context's last too.
    """

    def rotate(rotary: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        padded = nn.functional.pad(position_ids, (0, 1), value=length - 1)
        return tuple(table[..., :-1, :] for table in rotary(x, padded, *args, **kwargs))

    for module in network.modules():
        rope_type = getattr(module, "rope_type", None)  # one, or one for each type of layer
        rope_types = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
        if any(kind in LENGTH_DEPENDENT for kind in rope_types):
            module.forward = partial(rotate, module.forward)


def move_parameters(network: Any, loader: Loader) -> None:
    """Copy the parameters that torch still uses out of the files, to the device and in the activations' type."""
    ops = loader.ops
    for tensor in (*network.parameters(), *network.buffers()):
        if type(tensor) not in (Tensor, nn.Parameter):  # a stand-in for a packed matrix
            continue
        dtype = tensor.dtype
        if tensor.is_floating_point():
            dtype = torch.promote_types(dtype, ops.activation_dtype)
        tensor.data = tensor.data.to(ops.device, dtype, copy=True)


def probe_ids(vocab_size: int, max_positions: int | None) -> Tensor:
    """Return a fixed random prompt, with which each lane tests the model that it has loaded."""
    length = PROBE_LENGTH
    if max_positions is not None:
        length = min(length, max_positions)
    return torch.randint(vocab_size, (length,), generator=torch.Generator().manual_seed(0))

"""The start-up check of the paged lane, against what transformers itself computes.

The reference runs in float32 on the dequantized values of the served weights, so it adds no rounding of its own.
Matrices are dequantized one at a time, as they are used.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BatchFeature, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardline_shard.layers.linear import Part
from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.hf.internals import has_dense_experts, has_plain_experts
from shardline_shard.models.hf.loading import HfModel, is_router
from shardline_shard.models.hf.matrices import EXPERT_STACKS, OpaqueWeight, read_expert
from shardline_shard.models.hf.paged_matrices import is_linear
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Weight
from shardline_shard.ops.reference import dense

# The allowed error, relative to the logits' spread. Rounding alone gives GPT-2 and SmolLM2 up to 3e-5, 0.008 and 0.12.
FLOAT32_TOLERANCE = 0.001
HALF_WEIGHTS_TOLERANCE = 0.04
ROUNDED_ACTIVATIONS_TOLERANCE = 0.2
"""Activations have 16 bits on a GPU, and kernels for quantized weights may round them to 8."""
SCALE_TOLERANCE = 0.025
"""For a wrong factor on all logits. Rounding errors average out in this measure, so it can be tighter than the rest."""


@dataclass(frozen=True, slots=True)
class Float32Stack:
    """Stands in for a stack of experts, and reads each one when it is indexed."""

    read: Callable[[int], Weight]

    def __getitem__(self, expert: int) -> Tensor:
        return dense(self.read(int(expert)))


def reference_logits(model: HfModel, loader: Loader, prompts: list[dict[str, Any]], rows: int) -> list[Tensor]:
    """Return the logits of each prompt's last `rows` rows, and leave the network as it was."""
    network = model.network
    vocabularies = (network.get_input_embeddings(), network.get_output_embeddings())
    vocabulary_loader = replace(loader, format=loader.format.for_vocabulary())
    matrices: set[Tensor] = set()
    with ExitStack() as undo:
        for name, module in network.named_modules():
            if module in vocabularies or is_linear(module):
                matrices.add(module.weight)
                own_loader = vocabulary_loader if module in vocabularies else loader
                read = partial(_read_matrix, model, own_loader, name, module.weight.shape)
                _read_during_calls(module, {"weight": read}, undo)
            elif has_plain_experts(module):
                matrices.update(module.parameters())
                inner = range(module.down_proj.shape[2])
                for stack in EXPERT_STACKS:
                    _shadow(module, stack, Float32Stack(partial(read_expert, model, loader, name, stack, inner)), undo)
            elif has_dense_experts(module):
                matrices.update(module.parameters())
                readers = {stack: partial(_read_dense_stack, model, loader, name, stack) for stack in EXPERT_STACKS}
                _read_during_calls(module, readers, undo)
            elif isinstance(module, PreTrainedModel):
                # A model's `dtype`, to which wrappers convert pixels, is that of its first parameter.
                module.float32_marker = nn.Parameter(torch.zeros(()), requires_grad=False)
                undo.callback(delattr, module, "float32_marker")
        for tensor in (*network.parameters(), *network.buffers()):
            if tensor.is_floating_point() and tensor not in matrices:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.float()
        return [_run_reference(network, inputs)[-rows:].float().clone() for inputs in prompts]


def _run_reference(network: Any, inputs: dict[str, Any]) -> Tensor:
    try:
        logits: Tensor = network(**BatchFeature(inputs).to(torch.float32), use_cache=False).logits[0]
    except (TypeError, ValueError) as error:
        takes_pixels = "pixel_values" in inspect.signature(network.forward).parameters
        if takes_pixels and inputs.keys() == {"input_ids"}:
            raise NotPagedError("it cannot run a prompt without an image") from error
        raise
    return logits


def check_logits(found: Tensor, expected: Tensor, loader: Loader) -> None:
    """Raise `NotPagedError` if `[rows, vocab_size]` logits differ by more than rounding explains."""
    found = found - found.mean(dim=1, keepdim=True)
    expected = expected - expected.mean(dim=1, keepdim=True)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    # Rounding can send a single row to another expert, so without exact arithmetic a typical row decides.
    if loader.format.name or loader.ops.activation_dtype != torch.float32:
        error, tolerance = errors.quantile(0.6), ROUNDED_ACTIVATIONS_TOLERANCE
    elif loader.ops.dtype != torch.float32:
        error, tolerance = errors.quantile(0.6), HALF_WEIGHTS_TOLERANCE
    else:
        error, tolerance = errors.max(), FLOAT32_TOLERANCE
    if not error <= tolerance:  # NaN fails too
        raise NotPagedError(f"on paged attention its logits differ from transformers' own by {error:.1%}")
    scale = ((found * expected).sum(dim=1) / expected.square().sum(dim=1)).median()
    if abs(scale - 1) > SCALE_TOLERANCE:
        raise NotPagedError(f"on paged attention its logits are {scale:.2f} times transformers' own")


def _read_matrix(model: HfModel, loader: Loader, name: str, shape: torch.Size) -> Tensor:
    """Return a module's weight in float32, in the module's own layout."""
    transposed = isinstance(model.network.get_submodule(name), Conv1D)
    outputs, inputs = shape
    if transposed:
        outputs, inputs = inputs, outputs
    with model.stored_name(loader, name) as stored:
        part = Part(stored, (outputs, inputs), [range(outputs)], range(inputs), transposed, exact=is_router(name))
        matrix = dense(loader.read(part))
    return matrix.T if transposed else matrix


def _read_dense_stack(model: HfModel, loader: Loader, name: str, stack: str) -> Tensor:
    count, inner, _ = model.network.get_submodule(name).state_dict()["down_proj"].shape
    return torch.stack([dense(read_expert(model, loader, name, stack, range(inner), each)).T for each in range(count)])


def _read_during_calls(module: Any, readers: Mapping[str, Callable[[], Tensor]], undo: ExitStack) -> None:
    """`readers` has a function for each parameter that is to have its values only while the module runs."""
    between_calls = {}
    for name in readers:
        parameter = getattr(module, name)
        between_calls[name] = OpaqueWeight(parameter.shape, torch.float32, parameter.device)
        _shadow(module, name, between_calls[name], undo)
    forward = module.forward

    @wraps(forward)
    def forward_with_values(*args: Any, **kwargs: Any) -> Any:
        vars(module).update({name: read() for name, read in readers.items()})
        result = forward(*args, **kwargs)
        vars(module).update(between_calls)
        return result

    _shadow(module, "forward", forward_with_values, undo)


def _shadow(module: nn.Module, attribute: str, value: object, undo: ExitStack) -> None:
    """Hide a parameter or a method. `state_dict` still shows the parameter."""
    vars(module)[attribute] = value
    undo.callback(vars(module).pop, attribute)

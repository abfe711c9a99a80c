"""Reading a LoRA adapter in PEFT's layout. Everything that cannot be served exactly raises ValueError."""

import math
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import regex
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline_shard.weights.peft_config import peft_release, read_config

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
"""In spite of their name, these replace the tokens' rows."""
LORA_ROLES = r"lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector"
SAVED_ROLES = r"(?:token_adapter\.)?(?:base_layer\.)?\w+"
TENSOR_NAME = regex.compile(rf"(?:base_model\.model\.)?(.+?)\.({LORA_ROLES}|{SAVED_ROLES})")
"""Splits a name into a module, and the tensor's role in it."""
UNUSED = regex.compile(r"\.(lora_velora_embed|lora_monteclora_sampler|original_module|modules_to_save)\b")
"""The training state of VeLoRA and MonteCLoRA; a saved module's original; and a second copy of the saved module."""
PATTERN_SECONDS = 0.5
EXPERT_STACKS = ("gate_up_proj", "up_proj", "down_proj")
"""In the order in which PEFT wraps a module of experts, once for each stack that it changes."""
MOST_EXPERTS = 4096


@dataclass(frozen=True, slots=True)
class LoraUpdate:
    """Adds `scale * up @ down` to a matrix. The outputs are then multiplied by `gain`, and `shift` is added."""

    down: Tensor
    """`[rank, inputs]`"""
    up: Tensor
    """`[outputs, rank]`"""
    scale: float
    gain: Tensor | None = None
    shift: Tensor | None = None
    """Both are `[outputs]`."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def transposed(self) -> "LoraUpdate":
        return LoraUpdate(self.up.T, self.down.T, self.scale)


class TokenRows(NamedTuple):
    """The rows that replace those of some tokens, in an embedding or an output head."""

    ids: list[int]
    rows: Tensor


@dataclass(slots=True)
class Change:
    """All that an adapter does to one module. The fields apply in this order."""

    saved: dict[str, Tensor] = field(default_factory=dict)
    """Tensors that replace the module's own, such as its `weight`: from `modules_to_save`, or trained biases."""
    saved_in_place: bool = False
    """PEFT loads them into the base model's tensors and not into a copy, so a tied module gets them too."""
    tokens: TokenRows | None = None
    update: LoraUpdate | None = None
    is_embedding: bool = False
    """The update is for the transposed weight, so that its inputs are the tokens."""
    magnitude: Tensor | None = None
    """DoRA: `[outputs]`, the norms to which the rows of the updated matrix are scaled."""


@dataclass(frozen=True, slots=True)
class Adapter:
    changes: dict[str, Change]
    """By the name of the module."""
    stacked: dict[str, LoraUpdate]
    """The update of each expert of the stacks in `target_parameters`. Older releases of PEFT transpose these."""
    peft_release: tuple[int, int, int]


def read_adapter(directory: Path) -> Adapter:
    config = read_config(directory / "adapter_config.json")
    modules = _by_module(_read_tensors(directory))
    if not modules:
        raise ValueError("it has no tensors")
    adapter = Adapter({}, {}, peft_release(config))
    for module, tensors in modules.items():
        if module.replace(".base_layer", "").endswith(".experts"):
            adapter.stacked.update(_expert_updates(module, tensors, config))
        else:
            adapter.changes[module] = _change(module, tensors, config)
    return adapter


def count_saved_values(directory: Path) -> int:
    """Return the size of an adapter's `modules_to_save`, or 0 for a bad adapter, which its load will report."""
    try:
        if not read_config(directory / "adapter_config.json").get("modules_to_save"):
            return 0
        changes = read_adapter(directory).changes
    except ValueError:
        return 0
    return sum(tensor.numel() for change in changes.values() for tensor in change.saved.values())


def merge(adapters: Iterable[tuple[Mapping[str, Change], float]]) -> dict[str, Change]:
    """LoRAX's linear merge: A and B are each the weighted sum over the adapters, at the first adapter's scale."""
    merged: dict[str, Change] = {}
    first_scale = None
    for changes, weight in adapters:
        updates = {module: _plain_update(module, change) for module, change in changes.items()}
        for module, update in updates.items():
            down, up = weight * update.down.float(), weight * update.up.float()
            scale = update.scale if first_scale is None else first_scale
            if module in merged:
                earlier = _plain_update(module, merged[module])
                if (earlier.down.shape, earlier.up.shape) != (down.shape, up.shape):
                    shapes = " and ".join(str(list(half.shape)) for half in (earlier.down, down))
                    raise ValueError(
                        f"only adapters of one rank and model can be merged; {module} has lora_A of {shapes}"
                    )
                down, up, scale = earlier.down + down, earlier.up + up, earlier.scale
            merged[module] = replace(changes[module], update=LoraUpdate(down, up, scale))
        if first_scale is None:
            first_scale = next((update.scale for update in updates.values()), None)
    return merged


def _plain_update(module: str, change: Change) -> LoraUpdate:
    update = change.update
    has_more = change.saved or change.tokens is not None or change.magnitude is not None
    if update is None or update.shift is not None or has_more:
        raise ValueError(f"only plain LoRA can be merged, and {module} has more than lora_A and lora_B")
    return update


def _by_module(tensors: Mapping[str, Any]) -> dict[str, dict[str, Tensor]]:
    """Group the tensors by the module that they change. Each keeps the rest of its name, such as `lora_A.weight`."""
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if UNUSED.search(name):
            continue
        match = TENSOR_NAME.fullmatch(name)
        if match is None or not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            raise ValueError(f"{name} is not a floating-point tensor of a module")
        module, role = match.groups()
        if role in modules.setdefault(module, {}):
            raise ValueError(f"it changes {module} twice, under two names")
        modules[module][role] = tensor
    return modules


def _change(module: str, tensors: dict[str, Tensor], config: Mapping[str, Any]) -> Change:
    """Takes the tensors out of `tensors`."""
    change = Change(is_embedding="lora_embedding_A" in tensors)
    if any(role.startswith("lora_") for role in tensors):
        change.update = _update(module, *_take_halves(module, tensors), config)
        if "lora_B.bias" in tensors:
            change.update = replace(change.update, shift=change.update.scale * tensors.pop("lora_B.bias").float())
        if "lora_magnitude_vector" in tensors:
            change.magnitude = tensors.pop("lora_magnitude_vector").flatten()
        elif config.get("use_dora"):
            raise ValueError(f"it sets use_dora, but has no lora_magnitude_vector for {module}")
    if TOKEN_ROWS in tensors:
        change.tokens = TokenRows(_trained_tokens(module, config), tensors.pop(TOKEN_ROWS))
    for role, tensor in tensors.items():
        wrappers, _, name = role.rpartition(".")
        change.saved[name] = tensor
        change.saved_in_place |= bool(wrappers)
    return change


def _trained_tokens(module: str, config: Mapping[str, Any]) -> list[int]:
    """`trainable_token_indices` is a list, or has one for each module. A tied head may go by the embedding's."""
    ids = config.get("trainable_token_indices")
    if isinstance(ids, dict) and ids:
        named = [own for name, own in ids.items() if module.endswith(name)]
        ids = (named or list(ids.values()))[0]
    if not (isinstance(ids, list) and all(type(token_id) is int for token_id in ids)):
        raise ValueError(f"its trainable_token_indices has no list of ids for {module}")
    return ids


def _read_tensors(directory: Path) -> Mapping[str, Any]:
    safe, pickled = directory / "adapter_model.safetensors", directory / "adapter_model.bin"
    if not (safe.is_file() or pickled.is_file()):
        raise ValueError(f"it has neither {safe.name} nor {pickled.name}")
    try:
        if safe.is_file():
            # Not mapped: a file that is overwritten under a mapping would end the whole process.
            with safe_open(safe, "pt", backend="pread") as file:
                return {name: file.get_tensor(name) for name in file.offset_keys()}
        tensors = torch.load(pickled, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{pickled.name} is damaged, or holds more than tensors") from error
    except (OSError, EOFError, LookupError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"its weights cannot be read: {error}") from error
    if not (isinstance(tensors, Mapping) and all(isinstance(name, str) for name in tensors)):
        raise ValueError(f"{pickled.name} does not hold tensors by name")
    return tensors


def _expert_updates(wrapper: str, tensors: dict[str, Tensor], config: Mapping[str, Any]) -> dict[str, LoraUpdate]:
    """Cut the update of a stack, one of `target_parameters`, into those of its experts, named as modules."""
    module = wrapper.replace(".base_layer", "")
    if "lora_A.weight" not in tensors and "lora_B.weight" not in tensors:
        raise ValueError(f"it replaces the stacked experts in {module}, which is not supported")
    changed = _targeted_stacks(module, config.get("target_parameters"))
    outermost_first = [stack for stack in reversed(EXPERT_STACKS) if stack in changed]
    depth = wrapper.count(".base_layer")
    if len(changed) > len(outermost_first) or depth >= len(outermost_first):
        raise ValueError(f"its target_parameters do not name a stack of matrices for {wrapper}")
    stack = outermost_first[depth]
    down, up = _take_halves(wrapper, tensors)
    if tensors:
        raise ValueError(f"it has {wrapper}.{next(iter(tensors))}, but stacked experts take only lora_A and lora_B")
    rank = int(_setting(config, "r", "rank_pattern", f"{module}.{stack}"))
    if rank < 1 or len(down) % rank or not 0 < len(down) == up.shape[1] <= rank * MOST_EXPERTS:
        raise ValueError(
            f"its config gives {wrapper} rank {rank}, but lora_A is {list(down.shape)} and lora_B {list(up.shape)}"
        )
    experts = len(down) // rank
    first = _update(f"{module}.{stack}", down[:rank], up[:, ::experts], config)
    return {
        f"{module}.{expert}.{stack}": LoraUpdate(own, up[:, expert::experts], first.scale)
        for expert, own in enumerate(down.split(rank))
    }


def _targeted_stacks(module: str, targets: object) -> set[str]:
    """Return the parameters of a module of experts that `target_parameters` names."""
    if not isinstance(targets, list):
        return set()
    stacks = set()
    for target in targets:
        owner, _, leaf = f".{target}".rpartition(".")
        if f".{module}".endswith(owner) and leaf.startswith(EXPERT_STACKS):
            stacks.add(leaf)
    return stacks


def _take_halves(module: str, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Take lora_A and lora_B out of `tensors`. Those of a convolution are flattened to matrices."""
    roles = ["lora_A.weight", "lora_B.weight"]
    if "lora_embedding_A" in tensors:
        roles = ["lora_embedding_A", "lora_embedding_B"]
    if not all(role in tensors for role in roles):
        raise ValueError(f"it has only one of lora_A and lora_B for {module}")
    down, up = map(tensors.pop, roles)
    if down.ndim < 2 or up.ndim < 2:
        raise ValueError(f"its lora_A or lora_B for {module} is not a matrix")
    return down.flatten(1), up.flatten(1)


def _update(module: str, down: Tensor, up: Tensor, config: Mapping[str, Any]) -> LoraUpdate:
    rank = _setting(config, "r", "rank_pattern", module)
    if not 0 < rank == down.shape[0] == up.shape[1]:
        raise ValueError(
            f"its config gives {module} rank {rank:g}, but lora_A is {list(down.shape)} and lora_B {list(up.shape)}"
        )
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return LoraUpdate(down, up, alpha / divisor)


def _setting(config: Mapping[str, Any], general: str, by_module: str, module: str) -> float:
    """Return the value of the first pattern that matches whole components at the end of the module's name."""
    patterns = config.get(by_module) or {}
    if not isinstance(patterns, dict):
        raise ValueError(f"its {by_module} is not a JSON object")
    value = patterns.get(module, config.get(general, 8))
    for pattern in patterns:
        try:
            # Unlike `re`, this has a time limit and lets the engine's thread run meanwhile.
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=PATTERN_SECONDS, concurrent=True):
                value = patterns[pattern]
                break
        except (regex.error, TimeoutError, RecursionError) as error:
            raise ValueError(f"{pattern!r} in its {by_module} cannot be matched: {error}") from error
    if not isinstance(value, int | float) or not abs(value) <= torch.finfo(torch.float32).max:
        raise ValueError(f"its {general} for {module} is {value!r}, which is not a finite number")
    return float(value)

"""What all vision towers share: transformers' modules, loaded from the checkpoint, and their pixels."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_common.vision.images import Size
from shardline_common.vision.processor import Processor
from shardline_shard.models.hf.internals import BUILD_LOCK, no_init_weights, request_attention
from shardline_shard.models.hf.matrices import PackedWeight, set_weight
from shardline_shard.models.loader import Loader
from shardline_shard.models.vision.adapters import apply_change, shallow_copy
from shardline_shard.models.vision.arithmetic import Arithmetic, KernelArithmetic
from shardline_shard.ops.interface import Weight
from shardline_shard.ops.traits import traits_of
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats.plain import FLOAT_TYPES
from shardline_shard.weights.peft import Change


class Tower(ABC):
    """Maps one tile to the embeddings of its placeholders. It is replicated on every rank."""

    depth = 1
    """The vectors in each output row: the input embedding, then one for each of the first layers (DeepStack)."""

    def __init__(self, loader: Loader, processor: Processor) -> None:
        self.processor = processor
        self.device = loader.ops.device
        self._ops, traits = loader.ops, traits_of(loader.ops)
        self._on_kernels = traits.outruns_torch
        # The activations' type. Most CPUs have no fast 16-bit arithmetic for torch to use.
        self.dtype = loader.ops.dtype if traits.is_accelerator else torch.float32
        stored = copy.deepcopy(dict(loader.checkpoint.config))
        self.config = transformers.CONFIG_MAPPING[stored["model_type"]].from_dict(stored)
        if self.config.vision_config is None:
            raise LaunchError("The checkpoint has no vision tower.")
        request_attention(self.config.vision_config, "sdpa")
        with BUILD_LOCK, no_init_weights():
            self.load(loader)

    @abstractmethod
    def load(self, loader: Loader) -> None:
        """Build the modules, and pass each through `load_weights`."""

    @abstractmethod
    def embed(self, pixels: Tensor) -> Tensor:
        """Map `[1, 3, height, width]` to `[placeholders, depth * the text model's width]`."""

    def working_bytes(self, size: Size) -> int:
        """About the most memory that a tile takes while it is encoded."""
        config, pixels = self.config.vision_config, size[0] * size[1]
        per_patch = 12 * getattr(config, "hidden_size", 0) + 3 * getattr(config, "intermediate_size", 0)
        return int(pixels * (12 + per_patch / config.patch_size**2)) * self.dtype.itemsize

    def offsets(self, size: Size) -> Tensor | None:
        """Return `Embeddings.offsets`, on the host, for an image whose only tile has this size."""
        return None

    def arithmetic(self) -> Arithmetic:
        """Return the arithmetic for one call's `FlopSlicer`."""
        return KernelArithmetic(self._ops) if self._on_kernels else Arithmetic()

    def __call__(self, tile: Image) -> Tensor:
        processor = self.processor
        mean, deviation = (torch.tensor(each, device=self.device) for each in (processor.mean, processor.deviation))
        pixels = (torch.from_numpy(np.array(tile)).to(self.device) * processor.factor - mean) / deviation
        # Colours stay last in memory, so that a convolution leaves each patch's features side by side.
        pixels = pixels[None].permute(0, 3, 1, 2).to(self.dtype)
        return self.embed(pixels)

    def modules(self) -> dict[str, torch.nn.Module]:
        """See `AdaptableTower`."""
        modules = {}
        for root in self._roots().values():
            for prefix in root.stored_prefixes:
                modules.update(root.named_modules(prefix=prefix))
        return modules

    def adapted(self, changes: Mapping[str, Change]) -> "Tower":
        """See `AdaptableTower`."""
        tower = copy.copy(self)
        vars(tower).update({name: shallow_copy(root) for name, root in self._roots().items()})
        modules = tower.modules()
        for name, change in changes.items():
            apply_change(modules[name], change)
        return tower

    def _roots(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.nn.Module)}

    def encoder(self, loader: Loader, *prefixes: str) -> Any:
        """Return the model that transformers has for the `vision_config`."""
        return self.load_weights(transformers.AutoModel.from_config(self.config.vision_config), loader, *prefixes)

    def load_weights(self, module: Any, loader: Loader, *prefixes: str, rename: Callable[[str], str] = str) -> Any:
        """`prefixes` are the names under which releases of transformers store the module, after any `model.`."""
        module.stored_prefixes = prefixes
        tensors = {}
        for name, parameter in module.state_dict().items():
            tensors[name] = _find_tensor(loader.checkpoint, prefixes, rename(name), parameter.shape)
        linears = {}
        if self._on_kernels:
            linears = {name: layer for name, layer in module.named_modules() if type(layer) is torch.nn.Linear}
        matrices = {name: Weight(tensors.pop(f"{name}.weight"), tensors.get(f"{name}.bias")) for name in linears}

        copies = {name: tensor.to(self.device, self.dtype, copy=True) for name, tensor in tensors.items()}
        module.load_state_dict(copies, strict=False, assign=True)
        module.to(self.device).eval().requires_grad_(False)
        for name, layer in linears.items():
            set_weight(layer, PackedWeight(self._ops, self._ops.pack(matrices[name]), layer.weight.shape, layer.bias))
        return module


def _find_tensor(checkpoint: Checkpoint, prefixes: Sequence[str], name: str, shape: torch.Size) -> Tensor:
    candidates = []
    for prefix in prefixes:
        candidates += [f"model.{prefix}.{name}", f"{prefix}.{name}"]
    stored = next((candidate for candidate in candidates if candidate in checkpoint), candidates[0])
    if stored not in checkpoint or checkpoint.view(stored).dtype not in FLOAT_TYPES:
        raise LaunchError(f"The checkpoint has no unquantized `{stored}`; the vision tower needs one.")
    if checkpoint.shape(stored) != shape:
        raise LaunchError(f"`{stored}` does not have the shape {list(shape)} that the config implies.")
    return checkpoint.view(stored)

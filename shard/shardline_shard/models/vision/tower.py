"""What all vision towers share: transformers' modules, filled from the checkpoint, and their pixels."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from torch import Tensor
from transformers.initialization import no_init_weights

from shardline_common.process.errors import LaunchError
from shardline_common.vision.images import Size
from shardline_common.vision.processor import Processor
from shardline_shard.models.loader import Loader
from shardline_shard.models.vision.arithmetic import Arithmetic, KernelArithmetic
from shardline_shard.ops.interface import Packed, Weight
from shardline_shard.ops.traits import traits_of
from shardline_shard.weights.formats.plain import FLOAT_TYPES

_BUILDING = Lock()
"""`no_init_weights` patches torch for all threads, and two at once would leave it so."""


class Tower(ABC):
    """Maps one tile to the embeddings of its placeholders. Every rank has all of it."""

    depth = 1
    """Each row has so many vectors end to end: one for the input, and then one for each of the first blocks."""

    def __init__(self, loader: Loader, processor: Processor) -> None:
        self.processor = processor
        self.device = loader.ops.device
        self._ops, traits = loader.ops, traits_of(loader.ops)
        self._on_kernels = traits.outruns_torch
        self._matrices: dict[Tensor, Packed] = {}
        # Of activations. Most processors have no fast 16-bit arithmetic for torch to use.
        self.dtype = loader.ops.dtype if traits.is_accelerator else torch.float32
        stored = copy.deepcopy(dict(loader.checkpoint.config))
        self.config = transformers.CONFIG_MAPPING[stored["model_type"]].from_dict(stored)
        if self.config.vision_config is None:
            raise LaunchError("The checkpoint has no vision tower.")
        self.config.vision_config._attn_implementation = "sdpa"
        with _BUILDING, no_init_weights():
            self.load(loader)

    @abstractmethod
    def load(self, loader: Loader) -> None:
        """Build the modules, and pass each through `filled`."""

    @abstractmethod
    def embed(self, pixels: Tensor) -> Tensor:
        """Map `[1, 3, height, width]` to `[placeholders, depth * the text model's width]`."""

    def working_bytes(self, size: Size) -> int:
        """About the most memory that a tile takes while it is encoded."""
        config, pixels = self.config.vision_config, size[0] * size[1]
        per_patch = 12 * getattr(config, "hidden_size", 0) + 3 * getattr(config, "intermediate_size", 0)
        return int(pixels * (12 + per_patch / config.patch_size**2)) * self.dtype.itemsize

    def offsets(self, size: Size) -> Tensor | None:
        """Return `Embeddings.offsets` for an image whose only tile has this size."""
        return None

    def arithmetic(self) -> Arithmetic:
        """Return what a call must be run with, by `in_pieces`."""
        return KernelArithmetic(self._ops, self._matrices) if self._on_kernels else Arithmetic()

    def __call__(self, tile: Image) -> Tensor:
        processor = self.processor
        mean, deviation = torch.tensor(processor.mean), torch.tensor(processor.deviation)
        pixels = (torch.from_numpy(np.array(tile)) * processor.factor - mean) / deviation
        # Colours stay last in memory, so that a convolution leaves each patch's features side by side.
        return self.embed(pixels[None].permute(0, 3, 1, 2).to(self.device, self.dtype))

    def encoder(self, loader: Loader, *homes: str) -> Any:
        """Return the model that transformers has for the `vision_config`."""
        return self.filled(transformers.AutoModel.from_config(self.config.vision_config), loader, *homes)

    def filled(self, module: Any, loader: Loader, *homes: str, rename: Callable[[str], str] = str) -> Any:
        """`homes` are the names under which releases of transformers store the module, after any `model.`."""
        checkpoint, tensors = loader.checkpoint, {}
        for name, expected in module.state_dict().items():
            names = [f"{top}{home}.{rename(name)}" for home in homes for top in ("model.", "")]
            stored = next((each for each in names if each in checkpoint), names[0])
            if stored not in checkpoint or checkpoint.view(stored).dtype not in FLOAT_TYPES:
                raise LaunchError(f"The checkpoint has no unquantized `{stored}`; the vision tower needs one.")
            if checkpoint.shape(stored) != expected.shape:
                raise LaunchError(f"`{stored}` does not have the shape {list(expected.shape)} that the config implies.")
            tensors[name] = checkpoint.view(stored)
        layers = {name: layer for name, layer in module.named_modules() if type(layer) is torch.nn.Linear}
        for name, layer in layers.items() if self._on_kernels else ():
            packed = self._ops.pack(Weight(tensors.pop(f"{name}.weight"), tensors.get(f"{name}.bias")))
            # The layer keeps a weight that takes no memory, since some modules ask for its type.
            layer.weight = torch.nn.Parameter(torch.tensor(torch.nan).expand(layer.weight.shape))
            self._matrices[layer.weight] = packed
        copies = {name: tensor.to(self.device, self.dtype, copy=True) for name, tensor in tensors.items()}
        module.load_state_dict(copies, strict=False, assign=True)
        return module.to(self.device).eval().requires_grad_(False)

"""Each family's tower, and the form in which it takes its pixels."""

import torch
from torch import Tensor
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder
from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector
from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

from shardline_common.process.errors import LaunchError
from shardline_common.vision.images import Size
from shardline_shard.models.loader import Loader
from shardline_shard.models.vision.tower import Tower


class Idefics3Tower(Tower):
    def load(self, loader: Loader) -> None:
        self._encoder = self.encoder(loader, "vision_model")
        self._connector = self.load_weights(Idefics3Connector(self.config), loader, "connector")

    def embed(self, pixels: Tensor) -> Tensor:
        rows: Tensor = self._connector(self._encoder(pixels).last_hidden_state)[0]
        return rows


class QwenTower(Tower):
    """Qwen3-VL also feeds some of its tower's layers to the first layers of the text model."""

    def load(self, loader: Loader) -> None:
        self._encoder = self.encoder(loader, "visual")
        self.depth = 1 + len(getattr(self._encoder, "deepstack_merger_list", ()))
        self._axes = self._column_axes().repeat(2)

    def _column_axes(self) -> Tensor:
        """Return the M-RoPE axis (time, row or column) of each rotary pair: in sections, or since Qwen3 interleaved."""
        rope = self.config.text_config.rope_parameters
        if self.config.model_type == "qwen2_5_vl":
            return torch.arange(3).repeat_interleave(torch.tensor(rope.get("mrope_section", [16, 24, 24])))
        pairs = torch.arange(int(self.config.text_config.head_dim * rope.get("partial_rotary_factor", 1)) // 2)
        default_sections = [24, 20, 20] if self.config.model_type.startswith("qwen3_vl") else [11, 11, 10]
        sections = torch.tensor(rope.get("mrope_section", default_sections))
        return torch.where(pairs // 3 < sections[pairs % 3], pairs % 3, 0)

    def offsets(self, size: Size) -> Tensor:
        cell = self.config.vision_config.patch_size * self.config.vision_config.spatial_merge_size
        columns, rows = size[0] // cell, size[1] // cell
        index = torch.arange(rows * columns, dtype=torch.int32)
        places = torch.stack([torch.zeros_like(index), index // columns, index % columns], dim=1)
        return (places - index[:, None])[:, self._axes]

    def embed(self, pixels: Tensor) -> Tensor:
        config = self.config.vision_config
        edge, merge = config.patch_size, config.spatial_merge_size
        rows, columns = pixels.shape[2] // edge, pixels.shape[3] // edge
        # The patches of one token come together, and an image is passed as a video of equal frames.
        cells = pixels.view(3, 1, rows // merge, merge, edge, columns // merge, merge, edge)
        frames = cells.expand(-1, config.temporal_patch_size, *cells.shape[2:])
        patches = frames.permute(2, 5, 3, 6, 0, 1, 4, 7).reshape(rows * columns, -1)
        output = self._encoder(patches, grid_thw=torch.tensor([[1, rows, columns]], device=self.device))
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


class Gemma3Tower(Tower):
    def load(self, loader: Loader) -> None:
        self.config.vision_config.vision_use_head = False
        self._encoder = self.encoder(loader, "vision_tower.vision_model", "vision_tower")
        self._projector = self.load_weights(Gemma3MultiModalProjector(self.config), loader, "multi_modal_projector")

    def embed(self, pixels: Tensor) -> Tensor:
        rows: Tensor = self._projector(self._encoder(pixels).last_hidden_state)[0]
        return rows


class Gemma4Tower(Tower):
    def load(self, loader: Loader) -> None:
        self._encoder = self.encoder(loader, "vision_tower")
        projector = Gemma4MultimodalEmbedder(self.config.vision_config, self.config.text_config)
        self._projector = self.load_weights(projector, loader, "embed_vision")

    def embed(self, pixels: Tensor) -> Tensor:
        patches, places = patches_and_places(pixels, self.config.vision_config.patch_size)
        rows: Tensor = self._projector(self._encoder(patches, places).last_hidden_state)
        return rows


class Gemma4UnifiedTower(Tower):
    """It has no encoder: a square of pixels is projected straight to a token."""

    def load(self, loader: Loader) -> None:
        self._embedder = Gemma4UnifiedVisionEmbedder(self.config.vision_config, self.config.text_config)
        prefixes = ("vision_embedder", "embed_vision", "embed_vision.multimodal_embedder")
        self.load_weights(
            self._embedder, loader, *prefixes, rename=lambda name: name.removeprefix("multimodal_embedder.")
        )

    def embed(self, pixels: Tensor) -> Tensor:
        patches, places = patches_and_places(pixels, self.config.vision_config.model_patch_size)
        rows: Tensor = self._embedder(patches, places).pooler_output[0]
        return rows


class Mistral3Tower(Tower):
    def load(self, loader: Loader) -> None:
        if self.config.vision_feature_layer != -1:
            raise LaunchError(f"vision_feature_layer is {self.config.vision_feature_layer}; only -1 is supported.")
        self._encoder = self.encoder(loader, "vision_tower")
        self._projector = self.load_weights(Mistral3MultiModalProjector(self.config), loader, "multi_modal_projector")

    def embed(self, pixels: Tensor) -> Tensor:
        rows: Tensor = self._projector(self._encoder(pixels).last_hidden_state[0], [pixels.shape[2:]])
        return rows

    def working_bytes(self, size: Size) -> int:
        patches: int = size[0] * size[1] // self.config.vision_config.patch_size**2
        return super().working_bytes(size) + patches**2 * self.dtype.itemsize  # it builds a mask even for one image


def patches_and_places(pixels: Tensor, edge: int) -> tuple[Tensor, Tensor]:
    """Return a batch of one image: its squares row by row, with colours last, and the column and row of each."""
    rows, columns = pixels.shape[2] // edge, pixels.shape[3] // edge
    patches = pixels.view(3, rows, edge, columns, edge).permute(1, 3, 2, 4, 0).reshape(1, rows * columns, -1)
    index = torch.arange(rows * columns, device=pixels.device)
    return patches, torch.stack([index % columns, index // columns], dim=1)[None]

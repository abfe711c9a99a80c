"""The scales for an fp8 KV cache that a quantizer has calibrated, and stored with each attention layer."""

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.models.loader import Loader

KEY_NAMES = ("k_scale", "k_proj.k_scale", "kv_scale")
VALUE_NAMES = ("v_scale", "v_proj.v_scale", "kv_scale")
"""As llm-compressor, ModelOpt and AutoFP8 name them."""


def read_cache_scales(loader: Loader, module: str) -> Tensor | None:
    """Return `Rotation.cache_scales` for an attention module. They are calibrated for the range of e4m3 alone."""
    if loader.settings.kv_cache_dtype != "fp8_e4m3fn":
        return None
    scales = [_read_scale(loader, module, names) for names in (KEY_NAMES, VALUE_NAMES)]
    if scales == [None, None]:
        return None
    return loader.place(torch.tensor([scale or 1.0 for scale in scales]))


def _read_scale(loader: Loader, module: str, names: tuple[str, ...]) -> float | None:
    """Of scales for each head, the largest is taken, with which no head overflows."""
    for name in (f"{module}.{name}" for name in names):
        if name in loader.checkpoint:
            scale = float(loader.checkpoint.view(name).max())
            if not 0 < scale < torch.inf:
                raise LaunchError(f"`{name}` is {scale}, and cannot scale the KV cache. Leave out --kv-cache-dtype.")
            return scale
    return None

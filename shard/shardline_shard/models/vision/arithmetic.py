"""What computes a tower's products, attention, norms and activations: torch, or the kernels of the text model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, int32
from torch.nn import functional

from shardline_shard.ops.interface import Activation, Cache, Heads, Layout, Norm, Ops, Packed, Rotation, Scores

GELUS = {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}

Attend = Callable[[int, int], Tensor]
"""Maps a first query and a count to `[batch, heads, count, width]`."""


class Arithmetic:
    """torch's own."""

    def substitute(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call in place of one of torch's functions."""
        return function

    def attention(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any) -> Attend:
        """Take the arguments of `scaled_dot_product_attention`, which is not causal."""

        def attend(start: int, count: int) -> Tensor:
            mask = attn_mask
            if mask is not None and mask.shape[-2] > 1:
                mask = mask.narrow(-2, start, count)
            return functional.scaled_dot_product_attention(query.narrow(-2, start, count), key, value, mask, **options)

        return attend


class KernelArithmetic(Arithmetic):
    """For one tile, whose layers use the same cache in turn. What the kernels do not take is left to torch."""

    def __init__(self, ops: Ops, matrices: Mapping[Tensor, Packed]) -> None:
        """`matrices` has each linear layer, with its bias, by the tensor that stands in for its weight."""
        self._ops, self._matrices = ops, matrices
        self._caches: dict[Heads, tuple[int, Cache]] = {}

    def substitute(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # Kept on `self`, these would make a cycle, and every tile's cache would wait for the collector.
        substitutes: dict[Any, Callable[..., Tensor]] = {
            functional.linear: self._linear,
            functional.layer_norm: self._layer_norm,
            functional.gelu: lambda x, approximate="none": self._activate(x, GELUS[approximate]),
            functional.silu: lambda x, inplace=False: self._activate(x, Activation("silu")),
        }
        return substitutes.get(function, function)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any) -> Attend:
        batch, kv_heads, length, width = key.shape
        if batch > 1 or value.shape != key.shape or _hides_or_biases(attn_mask):
            return super().attention(query, key, value, attn_mask, **options)
        ops, heads = self._ops, Heads(query.shape[1], kv_heads, width)
        blocks = torch.arange(-(-length // ops.block_size), dtype=int32)
        cache, slots = self._cache(heads, len(blocks)), torch.arange(length, dtype=int32)
        keys_and_values = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1).flatten(1)
        ops.rotate_and_store(keys_and_values, slots, slots, Heads(0, kv_heads, width), Rotation(), cache)
        scores = Scores(options.get("scale") or width**-0.5, causal=False)

        def attend(start: int, count: int) -> Tensor:
            starts = torch.tensor([0, count], dtype=int32)
            layout = Layout(starts, torch.tensor([length], dtype=int32), starts[:1], blocks, count)
            queries = query[0].narrow(1, start, count).transpose(0, 1).flatten(1).contiguous()
            return ops.attend(queries, heads, scores, layout, cache).view(1, count, -1, width).transpose(1, 2)

        return attend

    def _cache(self, heads: Heads, blocks: int) -> Cache:
        if heads not in self._caches or self._caches[heads][0] < blocks:
            self._caches[heads] = blocks, self._ops.allocate_cache(blocks, heads, self._ops.dtype)
        return self._caches[heads][1]

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight not in self._matrices:
            return functional.linear(x, weight, bias)
        return self._ops.linear(_rows(x), self._matrices[weight]).view(*x.shape[:-1], -1)

    def _layer_norm(
        self, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        if weight is None or len(shape) > 1:
            return functional.layer_norm(x, shape, weight, bias, eps)
        return self._ops.norm(_rows(x), Norm(weight, eps, centered=True, bias=bias)).view(x.shape)

    def _activate(self, x: Tensor, activation: Activation) -> Tensor:
        return self._ops.activate(_rows(x), activation).view(x.shape)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _hides_or_biases(mask: Tensor | None) -> bool:
    """Some towers make a mask for a batch of images, even if that has one."""
    if mask is None:
        return False
    return not mask.all() if mask.dtype == torch.bool else bool(mask.any())

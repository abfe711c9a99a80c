"""A weight that looks like a tensor to stock code, and is multiplied by our kernels in its stored precision."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from shardline_shard.models.pretrained.pauses import pause
from shardline_shard.ops.interface import Ops, Packed


class Matrix(Tensor):
    """Answers `linear` and `embedding` itself. For any other use it is unpacked, and stays so."""

    ops: Ops
    packed: Packed
    bias: Tensor | None
    """That of its module, which is packed with it."""

    @staticmethod
    def __new__(cls, ops: Ops, packed: Packed, shape: tuple[int, int], bias: Tensor | None) -> Self:
        self: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=ops.activation_dtype, device=ops.device)
        self.ops, self.packed, self.bias = ops, packed, bias
        return self

    @cached_property
    def dense(self) -> Tensor:
        return self.ops.embed(torch.arange(len(self), dtype=torch.int32, device=self.device), self.packed).clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.linear, functional.embedding) and isinstance(matrix := args[1], Matrix):
            x, ops = args[0], matrix.ops
            if func is functional.embedding:
                return ops.embed(x.flatten().int(), matrix.packed).view(*x.shape, matrix.shape[1])
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            if bias is matrix.bias:
                pause()
                out = ops.linear(x.reshape(-1, x.shape[-1]).to(ops.activation_dtype).contiguous(), matrix.packed)
                return out.view(*x.shape[:-1], out.shape[1]).to(x.dtype)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Matrix, lambda matrix: matrix.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

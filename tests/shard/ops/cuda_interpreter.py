"""Triton's interpreter, made stricter and quicker, and taught bfloat16 and fp8 products."""

import dataclasses
import os
from contextlib import contextmanager

os.environ.setdefault("TRITON_INTERPRET", "1")

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from shardline_shard.ops.cuda import TritonOps
from shardline_shard.ops.cuda.tiles import Hardware


def interpreted_ops(dtype=torch.float32, capability=80, processors=2, **use):
    return TritonOps(torch.device("cpu"), dtype, Hardware(capability, processors, **use))


def flattened(argument):
    if not isinstance(argument, tuple):
        return [argument]
    return [item for each in argument for item in flattened(each)]


class LoopIndex(int):
    """In a compiled kernel it is a tensor, which flash-linear-attention converts to int64."""

    def to(self, dtype):
        return int(self)


@contextmanager
def strict_interpreter():
    """Fail on an access outside a kernel's tensors, and fill fresh memory with NaN. Yield the launches so far."""
    launches, extents, prepared = [], [], []
    builder, run = interpreter.interpreter_builder, interpreter.InterpretedFunction.run
    load, store = builder.create_masked_load, builder.create_masked_store
    new_empty = torch.Tensor.new_empty

    def recorded_run(kernel, *arguments, grid, warmup, **options):
        flat = flattened((*arguments, *options.values()))
        extents[:] = [extent(argument) for argument in flat if torch.is_tensor(argument) and argument.numel()]
        prepared.clear()
        if kernel.fn.__module__.startswith("fla."):
            patch.setitem(kernel.fn.__globals__, "range", lambda *bounds: map(LoopIndex, range(*bounds)))
        described = [(a.shape, a.stride()) if torch.is_tensor(a) else a for a in flat]
        named = {name: value for name, value in options.items() if not torch.is_tensor(value)}
        launches.append((kernel.__name__, grid(options) if callable(grid) else grid, described, named))
        with np.errstate(all="ignore"):  # as on a GPU
            return run(kernel, *arguments, grid=grid, warmup=warmup, **options)

    def inside(pointers, mask):
        used = pointers.data[mask.data]
        if used.size:
            low, high = used.min(), used.max()
            assert any(start <= low and high < stop for start, stop in extents), "access outside every argument"
        return pointers

    def widened(operand):
        if operand.dtype == tl.float8e4nv:
            return torch.from_numpy(operand.data.copy()).view(torch.float8_e4m3fn).double().numpy()
        data = (operand.data.astype(np.uint32) << 16).view(np.float32) if operand.dtype == tl.bfloat16 else operand.data
        return data.astype(np.float64)

    def dot(left, right, total, *_):
        """With one rounding, since numpy's order of summation depends on the shapes, and a card's does not."""
        return interpreter.TensorHandle((widened(left) @ widened(right) + total.data).astype(np.float32), tl.float32)

    def poisoned(tensor, *shape, **options):
        fresh = new_empty(tensor, *shape, **options)
        return fresh.fill_(torch.nan) if fresh.is_floating_point() else fresh

    def call_device_function(function, *arguments, **options):
        if function.fn.__module__.startswith("triton") and not prepared:
            prepared.append(interpreter._patch_lang(function.fn))
        return function.rewrite()(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "run", recorded_run)
        patch.setattr(builder, "create_masked_load", lambda p, mask, *rest: load(inside(p, mask), mask, *rest))
        patch.setattr(builder, "create_masked_store", lambda p, x, mask, *rest: store(inside(p, mask), x, mask, *rest))
        patch.setattr(builder, "create_dot", dot)
        patch.setattr(torch.Tensor, "new_empty", poisoned)
        # Most of the time would go to overflow checks that nothing reads, and to setting up again for each call.
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_device_function)
        yield launches


def extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize

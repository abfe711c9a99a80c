"""Triton launches on a simulated card. They are checked and counted, and on request compiled or interpreted."""

import threading
from functools import cache, partial

from tests.shard.ops.cuda_interpreter import interpreter

# isort: split
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction, create_function_from_signature

from tests.card.compiler import compile_variant
from tests.card.device import CardError, caller
from tests.card.hollow import mapped, tensors_in
from tests.card.tensors import CardTensor, allocations_in, contents_of

MAX_GRID = (2**31 - 1, 65_535, 65_535)
TENSOR_MEMORY_COLUMNS = 512

_interpreter_lock = threading.Lock()
"""The interpreter keeps the running program's state in globals."""


@cache
def _binder(kernel, capability):
    """Return Triton's own function from a launch's arguments to what it specializes the kernel on."""
    jitted = JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return create_function_from_signature(jitted.signature, jitted.params, backend)


def patch_triton(node, patch):
    interpret = interpreter.InterpretedFunction.run

    def interpreted(kernel, args, grid, options):
        if node.thread.is_warming_up:
            return
        if options.get("EARLY"):  # The interpreter has no dependent launches.
            options = options | {"EARLY": False}
        with _interpreter_lock:
            interpret(kernel, *args, grid=grid, warmup=False, **options)

    def run(kernel, *args, grid, warmup, **options):
        card, name = node.card(), kernel.__name__
        for tensor in tensors_in((args, options)):
            if not isinstance(tensor, CardTensor) or tensor.allocation.card is not card:
                raise CardError(f"{name} runs on {card.device}, and gets a tensor on {tensor.device} in {caller()}")
        allocations = allocations_in((args, options))
        args, options = mapped(contents_of, (args, options))
        bound, specialization, rest = _binder(kernel, card.product.capability)(*args, **options)
        sizes = grid(bound) if callable(grid) else grid
        if any(size > most for size, most in zip(sizes, MAX_GRID, strict=False)):
            raise CardError(f"{name} has the grid {sizes}, which is too large, in {caller()}")
        variant = kernel, repr(specialization), repr(rest)
        if variant not in card.variants:
            card.refuse_in_capture(f"loading {name}")
            if node.kernels == "compile":
                _require_fit(compile_variant(card.product.capability, variant, args, options), card.product)
            card.variants.add(variant)
            card.log.compiled.append(name)
        card.launch(name, None if node.is_hollow else partial(interpreted, kernel, args, grid, options), allocations)

    patch.setattr(interpreter.InterpretedFunction, "run", run)


def _require_fit(binary, product):
    if binary.shared_memory > product.shared_memory:
        raise OutOfResources(binary.shared_memory, product.shared_memory, f"shared memory of {binary.kernel}")
    if binary.tensor_memory > TENSOR_MEMORY_COLUMNS:
        raise OutOfResources(binary.tensor_memory, TENSOR_MEMORY_COLUMNS, f"tensor memory of {binary.kernel}")

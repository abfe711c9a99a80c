"""Loading the kernels, and calling them. A call is a row of 64-bit words, laid out as in `kernels/calls.h`."""

import ctypes
import struct
import weakref
from collections.abc import Sequence
from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from shardline_shard.ops.cpu.build import HERE, INSTRUCTION_SETS, library_name

Words = Sequence[int]


class KernelsMissing(Exception):
    """The kernels were not compiled at install."""


class Kernel(IntEnum):
    SURVEY, PACK, LINEAR, EMBED, ACTIVATE, ADD_LORA, NORMALIZE, ROTATE_AND_STORE, ATTEND, SAMPLE, SCORE = range(11)
    READ_MEMORY, MULTIPLY_ADD = range(11, 13)


class Type(IntEnum):
    F32, BF16, F16, E4M3, E5M2, INT8, INT4, BF12 = range(8)


TYPES = {
    torch.float32: Type.F32,
    torch.bfloat16: Type.BF16,
    torch.float16: Type.F16,
    torch.float8_e4m3fn: Type.E4M3,
    torch.float8_e5m2: Type.E5M2,
    torch.int8: Type.INT8,
    torch.uint8: Type.INT4,
}


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    """The word for a dense array."""
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"expected a dense {dtype} tensor, got {tensor.dtype} with strides {tensor.stride()}")
    return tensor.data_ptr()


def rows(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> Words:
    """The words for a matrix whose rows are dense."""
    if tensor is None:
        return 0, 0
    stride, step = tensor.stride()
    if tensor.dtype is not dtype or (step != 1 and tensor.shape[1] > 1 and len(tensor)):
        raise TypeError(f"expected dense {dtype} rows, got {tensor.dtype} with strides {tensor.stride()}")
    return tensor.data_ptr(), stride


def real(value: float) -> int:
    """The word for a double."""
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)


def encode(kernel: Kernel, *words: int) -> bytes:
    return struct.pack(f"{len(words) + 2}q", kernel, 8 * len(words), *words)


@cache
def _library(instruction_set: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(HERE / library_name(instruction_set)))
    except OSError as error:
        raise KernelsMissing(f"the CPU kernels cannot be loaded ({error})") from error
    library.instruction_sets.restype = ctypes.c_char_p
    library.start_pool.restype = ctypes.c_void_p
    library.stop_pool.argtypes = [ctypes.c_void_p]
    library.run_program.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64]
    return library


def instruction_sets() -> list[str]:
    """The instruction sets that were built and that this processor runs, best first."""
    supported = _library("portable").instruction_sets().decode().split()
    return [name for name in supported if (HERE / library_name(name)).exists()]


class Kernels:
    """One instruction set's library, and a pool of threads for it."""

    def __init__(self, instruction_set: str | None, threads: int) -> None:
        available = instruction_sets()
        self.instruction_set = instruction_set or available[0]
        if self.instruction_set not in available:
            problem = "is not available here" if self.instruction_set in INSTRUCTION_SETS else "is unknown"
            raise ValueError(f"the instruction set {instruction_set!r} {problem}; choose one of {available}")
        if threads < 1:
            raise ValueError(f"the kernels need at least 1 thread, not {threads}")
        self._library = _library(self.instruction_set)
        self.panel_width: int = self._library.panel_width()
        self._pool = self._library.start_pool(threads)
        weakref.finalize(self, self._library.stop_pool, self._pool).atexit = False

    def run(self, program: bytes) -> None:
        """Run encoded calls in order, without the GIL."""
        if status := self._library.run_program(self._pool, program, len(program)):
            if status == 1:
                raise MemoryError("the CPU kernels ran out of memory")
            raise RuntimeError("the CPU kernels were built from other sources; install shardline again")

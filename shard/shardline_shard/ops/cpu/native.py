"""Loading the kernels, and calling them with their arguments by name."""

import ctypes
import struct
import weakref
from collections.abc import Iterator
from enum import StrEnum, auto
from functools import cache

import torch

from shardline_shard.ops.cpu.build import HERE, INSTRUCTION_SETS, library_name, supported
from shardline_shard.ops.cpu.fields import Declaration, Record, Structs

CALL_HEADER = struct.Struct("Qq")
"""A kernel's entry, and the size of the arguments that follow."""
OUT_OF_MEMORY, RANK_LOST = 0, 2
"""The failures among `Outcome` in `kernels/library.cpp`."""


class KernelsMissing(Exception):
    """The kernels were not compiled at install."""


class Type(StrEnum):
    """The members of `Type` in `kernels/calls.h`, which are matched by name."""

    F32 = auto()
    BF16 = auto()
    F16 = auto()
    E4M3 = auto()
    E5M2 = auto()
    INT8 = auto()
    INT4 = auto()
    BF12 = auto()
    CODED = auto()
    Q4_0 = auto()
    Q5_0 = auto()
    Q4_K = auto()
    Q5_K = auto()
    Q6_K = auto()
    MXFP4 = auto()
    NVFP4 = auto()


TYPES = {
    torch.float32: Type.F32,
    torch.bfloat16: Type.BF16,
    torch.float16: Type.F16,
    torch.float8_e4m3fn: Type.E4M3,
    torch.float8_e5m2: Type.E5M2,
    torch.int8: Type.INT8,
    torch.uint8: Type.INT4,
}


class _Link(ctypes.Structure):
    """`Declaration` in `kernels/declarations.h`."""

    _fields_ = (
        ("kind", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("text", ctypes.c_char_p),
        ("bytes", ctypes.c_int64),
        ("entry", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def _declarations(library: ctypes.CDLL) -> Iterator[Declaration]:
    address = library.declarations()
    while address:
        link = _Link.from_address(address)
        yield Declaration(link.kind.decode(), link.name.decode(), link.text.decode(), link.bytes, link.entry)
        address = link.next


@cache
def _library(instruction_set: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(HERE / library_name(instruction_set)))
    except OSError as error:
        raise KernelsMissing(f"the CPU kernels cannot be loaded ({error})") from error
    if not hasattr(library, "declarations"):
        raise KernelsMissing("the CPU kernels were built from other sources; install shardline again")
    library.declarations.restype = ctypes.c_void_p
    library.start_pool.restype = ctypes.c_void_p
    library.stop_pool.argtypes = [ctypes.c_void_p]
    library.run_program.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64]
    library.run_program.restype = ctypes.c_int8
    return library


def instruction_sets() -> list[str]:
    """The instruction sets that were built and that this processor runs, best first."""
    try:
        built = [name for name in supported(HERE) if (HERE / library_name(name)).exists()]
    except OSError as error:
        raise KernelsMissing(f"the CPU kernels cannot be loaded ({error})") from error
    if not built:
        raise KernelsMissing("the CPU kernels were built for another processor")
    return built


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
        self._structs = Structs(_declarations(self._library))
        self.panel_width: int = self._library.panel_width()
        self._pool = self._library.start_pool(threads)
        weakref.finalize(self, self._library.stop_pool, self._pool).atexit = False

    def record(self, name: str, /, **fields: object) -> Record:
        """Fill in a `RECORD`, or a `KERNEL`'s arguments. The caller keeps its tensors alive."""
        return Record(name, self._structs.pack(name, fields))

    def encode(self, arguments: Record) -> bytes:
        """Make a call of a `KERNEL`'s arguments. Calls can be joined into one program."""
        entry = self._structs.declarations[arguments.name].entry
        return CALL_HEADER.pack(entry, len(arguments.words)) + arguments.words

    def run(self, program: bytes) -> None:
        """Run encoded calls in order, without the GIL."""
        outcome = self._library.run_program(self._pool, program, len(program))
        if outcome == OUT_OF_MEMORY:
            raise MemoryError("the CPU kernels ran out of memory")
        if outcome == RANK_LOST:
            raise ConnectionError("another shard is gone, or did not reach a gather in time")

    def call(self, kernel: str, /, **fields: object) -> None:
        self.run(self.encode(self.record(kernel, **fields)))

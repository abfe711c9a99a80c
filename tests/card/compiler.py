"""Triton's real compiler, down to the binary, for a card that is not there.

It has a process of its own, because one that has imported Triton for the interpreter cannot compile.
"""

import atexit
import io
import os
import pickle
import subprocess
import sys
import threading
import traceback
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction


class Binary(NamedTuple):
    kernel: str
    shared_memory: int
    tensor_memory: int
    has_tensor_cores: bool
    has_async_loads: bool


class CompilationError(RuntimeError):
    pass


BINARIES: dict[tuple, Binary] = {}
"""All that this process has had compiled, by compute capability and variant."""
_lock = threading.Lock()


@dataclass
class Pointer:
    """All that the compiler asks of a tensor."""

    dtype: torch.dtype
    address: int

    def data_ptr(self):
        return self.address


def find_kernel(module, name):
    kernel = getattr(import_module(module), name)
    while isinstance(kernel, Autotuner | Heuristics):  # Their choices are among the launch's options already.
        kernel = kernel.fn
    return kernel


class LaunchPickler(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor):
            return Pointer, (value.dtype, value.data_ptr())
        if isinstance(value, InterpretedFunction):
            return find_kernel, (value.fn.__module__, value.fn.__name__)
        return NotImplemented


@cache
def _worker():
    worker = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import serve; serve()"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(worker.communicate)
    return worker


def compile_variant(capability, variant, args, options):
    """`variant` is a kernel, followed by what tells its variants apart."""
    with _lock:
        if (capability, variant) not in BINARIES:
            launch, worker = io.BytesIO(), _worker()
            LaunchPickler(launch).dump((capability, variant[0], args, options))
            pickle.dump(launch.getvalue(), worker.stdin)
            worker.stdin.flush()
            reply = pickle.load(worker.stdout)
            if not isinstance(reply, Binary):
                raise CompilationError(f"{variant[0].__name__} does not compile for sm_{capability}:\n{reply}")
            BINARIES[capability, variant] = reply
        return BINARIES[capability, variant]


@dataclass
class AbsentDriver:
    capability: int

    def get_current_device(self):
        return self.capability  # Triton keeps a target and a table of kernels for each device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def pretend_card(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    # flash-linear-attention asks these as it is imported, and chooses the precision of its products by them.
    torch.cuda.get_device_capability = lambda device=None: divmod(capability, 10)
    torch.cuda.get_device_name = lambda device=None: "absent"


def _compile(capability, kernel, args, options):
    pretend_card(capability)
    compiled = kernel.run(*args, grid=None, warmup=True, **options)
    metadata, ptx = compiled.metadata, compiled.asm["ptx"]
    return Binary(compiled.name, metadata.shared, metadata.tmem_size or 0, "mma" in ptx, "cp.async" in ptx)


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The compiler prints its failures.
    while sys.stdin.buffer.peek():
        launch = pickle.load(sys.stdin.buffer)
        try:
            reply = _compile(*pickle.loads(launch))
        except Exception:
            reply = traceback.format_exc(limit=-1)
        pickle.dump(reply, replies)
        replies.flush()

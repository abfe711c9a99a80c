"""A pytest plugin that runs the CPU kernels' calls on an Arm library under QEMU. Python and torch are not emulated.

    pytest -p tests.shard.ops.arm.emulation --arm-build DIRECTORY --arm-cpu max tests/shard/ops/test_cpu.py

The tests then see the processor's best instruction set as the only one. The emulated process has a mirror of every live
tensor that a kernel was given: the tensors are copied there before each call, and back after it.
"""

import ctypes
import os
import subprocess
import threading
import weakref
from functools import cache
from pathlib import Path

from shardline_shard.ops.cpu import build, fields, native
from tests import programs

COMPILER = "aarch64-linux-gnu-g++"
SYSTEM_ROOT = "/usr/aarch64-linux-gnu"
MIRROR = 1 << 46
"""Flipping this bit of an address moves it to a range that neither QEMU nor the emulated program uses."""
CHUNK = 16 << 20
"""The mirror is mapped this much at a time."""


class Host:
    """One process of `host.cpp`."""

    def __init__(self, directory, cpu, library):
        self.memory = os.memfd_create("mirror")
        os.ftruncate(self.memory, 2 * MIRROR)  # sparse
        emulator = [programs.find("qemu-aarch64"), "-L", SYSTEM_ROOT, "-cpu", cpu]
        command = [*emulator, directory / "host", directory / build.library_name(library), str(self.memory)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, pass_fds=[self.memory], **pipes)

    def ask(self, name, a=0, b=0, c=0):
        print(name, a, b, c, file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, f"the emulated process ended with status {self._process.wait()} in {name}"
        return reply.removesuffix("\n")

    def call(self, name, *arguments):
        return int(self.ask(name, *arguments))

    def close(self):
        self._process.communicate()
        os.close(self.memory)


def supported(directory, cpu):
    """What `build.supported` returns on one of QEMU's processors."""
    host = Host(directory, cpu, build.PROCESSOR)
    names = host.ask("text", host.call("instruction_sets")).split()
    host.close()
    return names


class EmulatedLibrary:
    """Stands in for the `ctypes.CDLL` in `native.py`."""

    def __init__(self, host):
        self._host = host
        self._lock = threading.Lock()
        self._storages = weakref.WeakValueDictionary()
        self._chunks = set()
        self.declarations = list(self._read_declarations())
        self.start_pool = cache(lambda threads: host.call("start_pool", threads))

    def panel_width(self):
        return ctypes.c_int32(self._host.call("panel_width")).value

    def stop_pool(self, pool):
        """Pools are kept, since the garbage collector may call this in the middle of a request."""

    def address_of(self, tensor):
        storage = tensor.untyped_storage()
        self._storages[id(storage)] = storage
        return tensor.data_ptr() and tensor.data_ptr() ^ MIRROR

    def run_program(self, pool, program, size):
        calls = ctypes.create_string_buffer(program)
        with self._lock:
            storages = list(self._storages.values())
            arrays = [(ctypes.c_char * each.nbytes()).from_address(each.data_ptr()) for each in storages]
            for array in [*arrays, calls]:
                os.pwrite(self._host.memory, array, self._mirror(array))
            outcome = self._host.call("run_program", pool, self._mirror(calls), size)
            for array in arrays:
                os.preadv(self._host.memory, [array], self._mirror(array))
        return ctypes.c_int8(outcome).value

    def _mirror(self, array):
        """Return the array's address in the emulated process, which is also its offset in the shared file."""
        start = ctypes.addressof(array) ^ MIRROR
        for chunk in range(start - start % CHUNK, start + len(array), CHUNK):
            if chunk not in self._chunks:
                assert self._host.call("map", chunk, CHUNK) == chunk, "the mirror's addresses are taken"
                self._chunks.add(chunk)
        return start

    def _read_declarations(self):
        link = self._host.call("declarations")
        while link:
            *texts, size, entry, link = [self._host.call("word", link + 8 * field) for field in range(6)]
            yield fields.Declaration(*(self._host.ask("text", text) for text in texts), size, entry)


def pytest_addoption(parser):
    parser.addoption("--arm-build", type=Path, help="the directory of the Arm libraries and the host program")
    parser.addoption("--arm-cpu", help="one of `qemu-aarch64 -cpu help`")


def pytest_configure(config):
    directory, cpu = config.option.arm_build, config.option.arm_cpu
    best = supported(directory, cpu)[0]
    host = Host(directory, cpu, best)
    config.add_cleanup(host.close)
    library = EmulatedLibrary(host)
    native.HERE = directory
    native.supported = lambda _: [best]
    native._library = lambda _: library
    native._declarations = lambda _: library.declarations
    fields.address_of = library.address_of

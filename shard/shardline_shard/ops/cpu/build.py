"""Compiles the kernels, into one library for each instruction set. `setup.py` runs this, so it imports no dependency.

Usage: `python shard/shardline_shard/ops/cpu/build.py best | supported | all | INSTRUCTION_SET ...`

`CXX` names the compiler, and `SHARDLINE_CXXFLAGS` adds options. `CXXFLAGS` is not read, since conda and
distributions put `-O2` and an `-march` of their own there.
"""

import ctypes
import fcntl
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
PROCESSOR = "processor"
"""The library that says which instruction sets this processor runs."""
COMMON_HEADER = "pool.h"
"""Every kernel includes it. With the intrinsics, it takes longer to parse than most kernels take to compile."""
DEFAULT_FLAGS = "-std=c++17 -O3"
# Without -ffp-contract=off, one expression could round differently in two tile shapes.
REQUIRED_FLAGS = "-ffp-contract=off -fno-math-errno -fno-strict-aliasing -fPIC -fvisibility=hidden -pthread"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DUSE_AVX512"
# GCC's first scheduler hoists a tile's loads until its sums spill. Clang has no such option.
NEON = "-DUSE_NEON -fno-schedule-insns -Wno-ignored-optimization-argument"
INSTRUCTION_SETS = {
    "avx512_bf16": f"{AVX512} -mavx512vnni -DUSE_VNNI -mavx512bf16 -DUSE_BF16_PRODUCTS",
    "avx512_vnni": f"{AVX512} -mavx512vnni -DUSE_VNNI",
    "avx512": AVX512,
    "avx2": f"{AVX2} -DUSE_AVX2",
    "neon_bf16": f"{NEON} -march=armv8.2-a+dotprod+i8mm+bf16 -DUSE_DOT -DUSE_I8MM -DUSE_BF16_PRODUCTS",
    "neon_dot": f"{NEON} -march=armv8.2-a+dotprod -DUSE_DOT",
    "neon": NEON,
    "portable": "",
}


def library_name(instruction_set: str) -> str:
    return f"libkernels_{instruction_set}.so"


def targets() -> list[str]:
    """The instruction sets of this machine's architecture, whether or not this processor has them."""
    arm = ["neon_bf16", "neon_dot", "neon"]
    tuned = {"x86_64": ["avx512_bf16", "avx512_vnni", "avx512", "avx2"], "aarch64": arm, "arm64": arm}
    return [*tuned.get(platform.machine(), []), "portable"]


def supported(directory: Path) -> list[str]:
    """The instruction sets that this processor runs, best first. Raises OSError if the library has not been built."""
    library = ctypes.CDLL(str(directory / library_name(PROCESSOR)))
    library.instruction_sets.restype = ctypes.c_char_p
    names: list[str] = library.instruction_sets().decode().split()
    return names


def build(wanted: Sequence[str], directory: Path) -> list[str]:
    """Build the wanted libraries that are missing or out of date. Return a complaint for each that cannot be built."""
    directory.mkdir(parents=True, exist_ok=True)
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # `make` and pip may both be building.
        _remove_outdated(directory)
        if complaints := compile_libraries([PROCESSOR], directory):
            return complaints
        groups = {"best": supported(directory)[:1], "supported": supported(directory), "all": targets()}
        return compile_libraries([name for word in wanted for name in groups.get(word, [word])], directory)


def _remove_outdated(directory: Path) -> None:
    last_change = max(source.stat().st_mtime for source in [Path(__file__), *HERE.glob("kernels/*")])
    for library in directory.glob(library_name("*")):
        if library.stat().st_mtime < last_change:
            library.unlink()


def compile_libraries(names: Sequence[str], directory: Path) -> list[str]:
    """Compile those that are missing, on all cores at once. Return a complaint for each that fails."""
    missing = [name for name in dict.fromkeys(names) if not (directory / library_name(name)).exists()]
    complaints = []
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(os.cpu_count()) as pool:
        libraries = [_Library(name, Path(temporary, name), pool) for name in missing]
        for library in libraries:
            library.start_compiling()
        for library in libraries:
            try:
                library.link(directory)
            except (OSError, subprocess.CalledProcessError) as error:
                complaints.append(f"{library_name(library.name)} of the CPU kernels was not built: {error}")
    return complaints


class _Library:
    """One library's jobs in a pool. Its precompiled header starts at once, so that it is ready for the sources."""

    def __init__(self, name: str, scratch: Path, pool: Executor) -> None:
        self.name, self._scratch, self._pool = name, scratch, pool
        scratch.mkdir()
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        extra_flags = shlex.split(os.environ.get("SHARDLINE_CXXFLAGS", ""))
        self._command = [*compiler, *DEFAULT_FLAGS.split(), *extra_flags, *REQUIRED_FLAGS.split()]
        self._sources = [HERE / "kernels/processor.cpp"]
        self._header: Future[Path] | None = None
        self._objects: list[Future[Path]] = []
        if name != PROCESSOR:
            print(f"Compiling the CPU kernels for {name}", flush=True)
            self._command += INSTRUCTION_SETS[name].split()
            self._sources = sorted(set(HERE.glob("kernels/*.cpp")) - set(self._sources))
            if not compiler[0].endswith("ccache"):  # A compiler cache saves more, and cannot work with one.
                self._header = pool.submit(self._precompile)

    def start_compiling(self) -> None:
        self._objects = [self._pool.submit(self._compile, source) for source in self._sources]

    def link(self, directory: Path) -> None:
        """Wait for the objects. A process that has an older library loaded is not disturbed."""
        unfinished = directory / f"unfinished-{os.getpid()}.so"
        self._run("-shared", *(job.result() for job in self._objects), "-o", unfinished)
        unfinished.replace(directory / library_name(self.name))

    def _precompile(self) -> Path:
        header = self._scratch / "common.h"
        header.write_text(f'#include "{HERE.absolute() / "kernels" / COMMON_HEADER}"\n')
        self._run("-x", "c++-header", header, "-o", f"{header}.gch")
        return header

    def _compile(self, source: Path) -> Path:
        output = self._scratch / f"{source.stem}.o"
        include = ["-include", str(self._header.result())] if self._header else []
        self._run(*include, "-c", source, "-o", output)
        return output

    def _run(self, *arguments: str | Path) -> None:
        subprocess.run([*self._command, *arguments], check=True)


if __name__ == "__main__":
    sys.exit("\n".join(build(sys.argv[1:] or ["supported"], HERE)) or None)

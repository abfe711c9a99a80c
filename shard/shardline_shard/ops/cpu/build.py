"""Compile the kernels, once for each instruction set. `setup.py` runs this, so it needs the standard library only.

After a change to the C++: `python shard/shardline_shard/ops/cpu/build.py [INSTRUCTION_SET ...]`.
"""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
# Without -ffp-contract=off, one expression could round differently in two tile shapes.
FLAGS = "-std=c++17 -O3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fPIC -fvisibility=hidden -pthread"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DUSE_AVX512"
INSTRUCTION_SETS = {
    "avx512_bf16": f"{AVX512} -mavx512vnni -DUSE_VNNI -mavx512bf16 -DUSE_BF16_PRODUCTS",
    "avx512_vnni": f"{AVX512} -mavx512vnni -DUSE_VNNI",
    "avx512": AVX512,
    "avx2": f"{AVX2} -DUSE_AVX2",
    "neon": "-DUSE_NEON",
    "portable": "",
}


def library_name(instruction_set: str) -> str:
    return f"libkernels_{instruction_set}.so"


def targets() -> list[str]:
    """The instruction sets of this machine's architecture, whether or not this processor has them."""
    tuned = {"x86_64": ["avx512_bf16", "avx512_vnni", "avx512", "avx2"], "aarch64": ["neon"], "arm64": ["neon"]}
    return [*tuned.get(platform.machine(), []), "portable"]


def build(instruction_set: str, directory: Path) -> None:
    """Compile one library into `directory`. A process that has the old one loaded is not disturbed."""
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS.split(), *INSTRUCTION_SETS[instruction_set].split()]
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_source(source: Path) -> Path:
            output = Path(temporary, source.stem + ".o")
            subprocess.run([*compiler, "-c", source, "-o", output], check=True)
            return output

        objects = list(pool.map(compile_source, sorted(HERE.glob("kernels/*.cpp"))))
        library = directory / f"unfinished-{os.getpid()}.so"
        subprocess.run([*compiler, "-shared", *objects, "-o", library], check=True)
        library.replace(directory / library_name(instruction_set))


def build_all(instruction_sets: Sequence[str], directory: Path) -> list[str]:
    """Build what the compiler can, and return a complaint for each library that it cannot."""
    complaints = []
    for instruction_set in instruction_sets:
        try:
            build(instruction_set, directory)
        except (OSError, subprocess.CalledProcessError) as error:
            (directory / library_name(instruction_set)).unlink(missing_ok=True)  # it is from other sources
            complaints.append(f"the {instruction_set} CPU kernels were not built: {error}")
    return complaints


if __name__ == "__main__":
    sys.exit("\n".join(build_all(sys.argv[1:] or targets(), HERE)) or None)

"""The kernels for Arm, cross-compiled, in the same tests as the local ones. QEMU runs them; see emulation.py."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from shardline_shard.ops.cpu import build
from tests import programs
from tests.shard.ops.arm import emulation

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(900),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, the other tests run these kernels"),
]

ROOT = Path(__file__).parents[4]
PROCESSORS = {"neon": "cortex-a72", "neon_dot": "neoverse-n1", "neon_bf16": "max"}
"""For each instruction set, a processor of QEMU's that has no better one. Any newer instruction is illegal there."""

KERNEL_TESTS = [
    "tests/shard/ops/test_cpu.py",
    "tests/shard/ops/test_cpu_cache.py",
    "tests/shard/ops/test_cpu_invariance.py",
    "tests/shard/ops/test_cpu_experts.py",
    "tests/shard/ops/test_cpu_sparse.py",
    "tests/shard/models/test_recurrent.py::test_the_cpu_kernels_equal_the_reference",
]
# QEMU computes floats in software, so the cases with the most arithmetic are left out.
AFFORDABLE = "not (many-queries or loop_of_linears or broken_row or test_attention_under and not window)"
PRODUCTS = "test_cpu.py and (linear or sums or outlier or twelve or attention and window)"
CHOSEN = {"neon": PRODUCTS, "neon_dot": PRODUCTS, "neon_bf16": AFFORDABLE}


@pytest.fixture
def cross_compile(tmp_path, monkeypatch):
    """Builds libraries into `tmp_path`, beside the one that asks the processor and the program that loads them."""
    compiler = programs.find(emulation.COMPILER)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("SHARDLINE_CXXFLAGS", "-Og")  # the quickest to compile, with the same arithmetic
    subprocess.run([compiler, Path(__file__).with_name("host.cpp"), "-o", tmp_path / "host"], check=True)

    def run(*names):
        assert build.compile_libraries([build.PROCESSOR, *names], tmp_path) == []

    return run


def test_each_processor_gets_its_best_instruction_set(cross_compile, tmp_path):
    cross_compile()
    expected = ["portable"]
    for instruction_set, processor in PROCESSORS.items():
        expected.insert(0, instruction_set)
        assert emulation.supported(tmp_path, processor) == expected


@pytest.mark.parametrize("instruction_set", PROCESSORS)
def test_the_kernels_pass_their_tests(cross_compile, tmp_path, instruction_set):
    cross_compile(instruction_set)
    plugin = ["-p", emulation.__name__, f"--arm-build={tmp_path}", f"--arm-cpu={PROCESSORS[instruction_set]}"]
    command = [sys.executable, "-m", "pytest", *plugin, "--tb=short", "-k", CHOSEN[instruction_set], *KERNEL_TESTS]

    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr

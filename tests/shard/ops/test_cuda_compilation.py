"""The kernels compile for real GPUs, and fit them.

Compiling is slow, so each target gets a few cases. With SHARDLINE_COMPILE_ALL=1, each gets them all.
"""

import json
import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.shard.ops.cuda_interpreter import interpreter

# isort: split
from shardline_shard.ops import cuda
from tests.shard.ops.cuda_cases import CASES

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

# sm_86 is compiled as sm_80 is, and has less shared memory.
SHARED_KIB = {75: 64, 80: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512
# Between them, every kernel. A target gets what is special to it, and the tiles that come closest to its limits.
SAMPLE = {
    75: ["attention, e4m3 and ALiBi", "fp8 weights", "penalties", "gates", "layer norm"],
    80: ["reproducible attention", "adapters", "delta rule", "softmax routing", "sampling under a mask"],
    89: ["torch's fp8", "fp8 rows", "chunked mamba", "attention, e4m3 with scales", "latent attention, e4m3"],
    90: ["attention, groups of 7", "int4 in groups", "rotation", "pooled keys, overlapping"],
    100: ["reproducible matrix", "residual streams"],
    120: ["experts of two types", "sparse latents"],
}
TILED = ("attention, groups of 7", "attention, e4m3 and ALiBi", "reproducible attention", "int8", "int4 in groups")


def compiled(capability, names):
    result = subprocess.run(
        [sys.executable, "-m", "tests.shard.ops.cuda_compiler", str(capability), *names],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_every_kernel_compiles_once_and_fits_its_card():
    everything = os.environ.get("SHARDLINE_COMPILE_ALL") == "1"
    variants = {
        capability: compiled(capability, CASES if everything else names) for capability, names in SAMPLE.items()
    }

    modules = [import_module(module.name) for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}.")]
    assert {variant["kernel"] for own in variants.values() for variant in own} >= {
        name
        for module in modules
        for name, value in vars(module).items()
        if name.endswith("_kernel") and isinstance(value, interpreter.InterpretedFunction)
    }
    for capability, own in variants.items():
        for variant in own:
            where = f"sm_{capability}: {variant}"
            assert variant["shared"] <= SHARED_KIB[capability] * 1024, where
            assert variant["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, where
            assert variant["case"] != "another batch", f"would compile while serving, on {where}"
            if capability >= 80 and variant["kernel"] in ("attention_kernel", "product_kernel"):
                assert variant["case"] not in TILED or (variant["tensor_cores"] and variant["async_loads"]), where

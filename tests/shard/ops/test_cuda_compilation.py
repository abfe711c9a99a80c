"""Every variant of every kernel compiles for real GPUs, and fits them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.shard.ops.cuda_interpreter import interpreter

# isort: split
from shardline_shard.ops.cuda import (
    attention,
    cache,
    experts,
    lora,
    matrix,
    pointwise,
    products,
    recurrent,
    routing,
    sampling,
)

# sm_86 and sm_89 get the same tiles as sm_80, and have less shared memory than it.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_variant_compiles_once_and_fits_shared_memory(capability):
    result = subprocess.run(
        [sys.executable, "-m", "tests.shard.ops.cuda_compiler", str(capability)],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    variants = [json.loads(line) for line in result.stdout.splitlines()]

    assert {variant["kernel"] for variant in variants} == {
        name
        for module in (attention, cache, experts, lora, matrix, pointwise, products, recurrent, routing, sampling)
        for name, value in vars(module).items()
        if name.endswith("_kernel") and isinstance(value, interpreter.InterpretedFunction)
    }
    assert [variant for variant in variants if variant["shared"] > SHARED_BYTES[capability]] == []
    assert [variant for variant in variants if variant["case"] == "another batch"] == [], "would compile while serving"
    tiled = [
        variant
        for variant in variants
        if variant["kernel"] in ("attention_kernel", "product_kernel")
        and variant["case"] in ("attention, groups of 7", "attention, e4m3 and ALiBi", "int8", "int4 in groups")
    ]
    assert len(tiled) == 9
    assert all(variant["tensor_cores"] and variant["async_loads"] for variant in tiled)

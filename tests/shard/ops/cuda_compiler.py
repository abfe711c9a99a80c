"""Compile for an absent GPU: `python -m tests.shard.ops.cuda_compiler 80` prints a JSON line for each variant.

The real ops run on CPU tensors, and each launch compiles in place of running. This needs a process of its own,
because a process that has imported Triton for the interpreter cannot compile.
"""

import json
import sys
from dataclasses import dataclass
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardline_shard.ops.cuda import TritonOps, checks
from shardline_shard.ops.cuda.tiles import Hardware
from tests.shard.ops.cuda_cases import BF16, CASES


@dataclass
class AbsentDriver:
    capability: int

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class ShiftedInputs(checks.Inputs):
    """Index tensors that start off a 16-byte boundary, as slices of a larger buffer may."""

    def indices(self, values):
        return super().indices([0, *values])[1:]


def other_batches(name):
    """The same model at other steps, with counts of 1 and multiples of 16, on which Triton likes to specialise."""
    check = CASES[name][1]
    changes = {
        "shapes": [[(1, 1)], [(16, 16)] * 16, [(32, 64)]],
        "rows": [[1, 16, 17, 32, 256]],
        "slots": [[1], [1] * 32],
        "vocabulary": [32, 33],
    }
    return [partial(check, **{key: value}) for key in changes.keys() & check.keywords for value in changes[key]]


def main(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    launch, seen, case = triton.JITFunction.run, set(), ""

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            ptx = kernel.asm["ptx"]
            facts = {"shared": kernel.metadata.shared, "tensor_cores": "mma" in ptx, "async_loads": "cp.async" in ptx}
            print(json.dumps({"case": case, "kernel": kernel.name, **facts}), flush=True)

    triton.JITFunction.run = compile_only
    hardware = Hardware(capability, processors=108, launches_early=capability >= 90)
    make_ops = partial(TritonOps, torch.device("cpu"), hardware=hardware)
    for case in CASES:
        dtype, check = CASES[case]
        check(checks.Inputs(make_ops(dtype), seed=0))
    case = "another batch"
    for name in ("attention, groups of 7", "int8", "adapters", "experts"):
        for check in other_batches(name):
            check(ShiftedInputs(make_ops(BF16), seed=0))
    for check in other_batches("sampling"):
        check(ShiftedInputs(make_ops(BF16), seed=0))


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Compile for an absent GPU: `python -m tests.shard.ops.cuda_compiler 80 [CASE...]` prints a line for each variant.

The real ops run on CPU tensors, and each launch compiles in place of running. This needs a process of its own,
because a process that has imported Triton for the interpreter cannot compile.
"""

import json
import sys
from functools import partial

import torch
import triton

from shardline_shard.ops.cuda import Hardware
from tests.card.compiler import pretend_card
from tests.shard.ops import checks
from tests.shard.ops.cuda_cases import CASES, ops_for

# These meet every variant that their model needs.
WITH_OTHER_BATCHES = ("attention, groups of 7", "reproducible attention", "int8", "adapters", "experts", "sampling")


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


def main(capability, names):
    pretend_card(capability)
    launch, seen, case = triton.JITFunction.run, set(), ""

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            ptx = kernel.asm["ptx"]
            facts = {
                "shared": kernel.metadata.shared,
                "tensor_memory": kernel.metadata.tmem_size or 0,
                "tensor_cores": "mma" in ptx,
                "async_loads": "cp.async" in ptx,
            }
            print(json.dumps({"case": case, "kernel": kernel.name, **facts}), flush=True)

    triton.JITFunction.run = compile_only
    hardware = Hardware(capability, processors=108, launches_early=capability >= 90)
    for name in names:
        if (ops := ops_for(name, torch.device("cpu"), hardware)) is None:
            continue
        case = name
        CASES[name][1](checks.Inputs(ops, seed=0))
        if name in WITH_OTHER_BATCHES:
            case = "another batch"
            for check in other_batches(name):
                check(ShiftedInputs(ops, seed=0))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or CASES)

"""Fixtures for the tests of the CPU kernels.

Not in a conftest.py, which pytest would read before arm/emulation.py has replaced the instruction sets.
"""

import pytest
import torch

from shardline_shard.ops.cpu import instruction_sets

__all__ = ["instruction_set", "seeded"]


@pytest.fixture(params=instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

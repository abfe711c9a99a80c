"""The models of `make gpu-check` take the branches that they will on a card, where a mistake would waste the run."""

import pytest

from tests.card.node import simulated_node

# isort: split
from benchmarks.gpu_check import models
from benchmarks.gpu_check.timing import TINY, Run

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("parts", "last_line"),
    [
        ([models.hybrid, models.head], "x a step of hybrid"),
        ([models.gpt_oss], "prefill of 20"),
        ([models.awq], "prefill of 20"),
    ],
    ids=["head", "gpt-oss", "awq"],
)
def test_a_part_runs_on_a_simulated_card(parts, last_line):
    with simulated_node() as node:
        run = Run("cuda", TINY)
        lines = [line for part in parts for line in part(run)]
    assert last_line in lines[-1]
    assert "graph" in node.cards[0].log.launches

"""A release's routes, fields, commands, flags, variables, metrics, chart values and protocol are never taken away."""

from pathlib import Path

from tests.release.surface import surface

HERE = Path(__file__).parent
KINDS = {"route", "field", "command", "flag", "variable", "metric", "label", "chart", "proto"}


async def test_all_that_was_released_is_still_there(tmp_path):
    released = {line for path in HERE.glob("*.txt") for line in path.read_text().splitlines()}

    missing = released - await surface(HERE.parents[1], tmp_path)

    assert {line.split()[0] for line in released} == KINDS
    assert not missing, "\n".join(sorted(missing))

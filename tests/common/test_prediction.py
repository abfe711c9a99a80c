"""A cursor finds its place in a prediction again after each kind of edit, and counts what appeared."""

import random

import pytest

from shardline_common.prediction import PredictionCursor

TEXT = list(range(100, 160))


def follow(prediction, answer):
    """Return the cursor, and the positions in the answer that it did not foresee."""
    cursor, misses = PredictionCursor(prediction), []
    for position, token in enumerate(answer):
        if cursor.upcoming(1) != [token]:
            misses.append(position)
        cursor.advance(token)
    return cursor, misses


@pytest.mark.parametrize(
    ("answer", "misses", "accepted"),
    [
        pytest.param(TEXT, [], 60, id="exact"),
        pytest.param(TEXT[:2], [], 2, id="cut short"),
        pytest.param([*TEXT[:20], 1, *TEXT[21:]], [20, 21], 59, id="replaced"),
        pytest.param([*TEXT[:20], 1, 2, 3, *TEXT[20:]], [20, 21, 22, 23], 60, id="inserted"),
        pytest.param(TEXT[:20] + TEXT[40:], [20], 40, id="deleted"),
        pytest.param(TEXT[30:] + TEXT[:30], [0, 30], 60, id="swapped"),
        pytest.param([1, 2, *TEXT, 3], [0, 1, 2, 62], 60, id="wrapped"),
        pytest.param(TEXT + TEXT, [60], 60, id="twice"),
        pytest.param([1, 130, 2, 140, 141, 3], [0, 1, 2, 3, 5], 0, id="unrelated"),
    ],
)
def test_an_edit_costs_its_own_tokens_and_one_more(answer, misses, accepted):
    cursor, missed = follow(TEXT, answer)
    assert (missed, cursor.accepted, cursor.rejected) == (misses, accepted, len(TEXT) - accepted)


def test_among_repeated_lines_it_goes_on_from_the_last_confirmed_place():
    def lines(*names):
        return [token for number, name in enumerate(names) for token in (7, 8, name, 9, 100 + number)]

    cursor, misses = follow(lines(1, 1, 1, 1, 1), lines(1, 1, 2, 1, 1))
    assert (misses, cursor.rejected) == ([12, 13], 1)


def test_no_more_is_accepted_than_was_generated():
    rng = random.Random(0)
    for _ in range(500):
        prediction, answer = (rng.choices([0, 0xD800, 70_000], k=rng.randint(1, 40)) for _ in range(2))
        cursor, _ = follow(prediction, answer)
        assert cursor.accepted <= len(answer) and cursor.accepted + cursor.rejected == len(prediction)

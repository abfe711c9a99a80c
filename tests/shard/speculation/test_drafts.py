"""Finding matches, and deciding how much to draft."""

import random

import numpy as np
import pytest

from shardline_shard.execution.futures import Futures
from shardline_shard.execution.sequence import Sequence
from shardline_shard.speculation.costs import LIFETIME, Costs
from shardline_shard.speculation.drafter import choose_counts, speedup
from shardline_shard.speculation.ngram import LONGEST_MATCH, NgramSpeculator, longest_match
from tests.checkpoints import tiny_checkpoint
from tests.harness import Shards, request


def test_the_longest_and_then_the_latest_match_wins():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("abc"[: rng.randint(1, 3)], k=rng.randint(1, 50)))
        matches = [
            (length, stop)
            for stop in range(1, len(text))
            for length in range(1, min(stop, LONGEST_MATCH) + 1)
            if text[stop - length : stop] == text[-length:]
        ]
        assert longest_match(text) == max(matches, default=(0, 0))


def test_a_loop_is_drafted_past_the_end_of_the_sequence():
    speculator, sequence = NgramSpeculator(), Sequence(request([9] + [70_000, 0xD800] * 8, 100))
    assert len(speculator.acceptance_probabilities(sequence, 5)) == 5
    assert speculator.draft([sequence.chunk(16, sequence.tokens[16:], 1)], [5], Futures()) == [
        [70_000, 0xD800, 70_000, 0xD800, 70_000]
    ]


def test_acceptance_probabilities_follow_the_output_even_when_no_draft_is_tried():
    def first_probability_after(next_token):
        speculator, sequence = NgramSpeculator(), Sequence(request([1, 2, 1], 100))
        for index in range(20):
            speculator.acceptance_probabilities(sequence, 4)
            tokens = [next_token(sequence.tokens)]
            sequence.tokens.extend(tokens)
            speculator.observe(sequence, [], tokens)
            sequence.tokens.extend([100 + index, 1])  # so that every match is of one token
        return next(iter(speculator.acceptance_probabilities(sequence, 4)), 0)

    assert first_probability_after(lambda tokens: 2) > 0.8
    assert first_probability_after(lambda tokens: 1000 + len(tokens)) < 0.05


def measured(seconds_of):
    costs = Costs(free_rows=24)
    for _ in range(12):
        for rows in (1, 2, 4, 8, 16, 32, 64, 128):
            costs.record_step(rows, seconds_of(rows))
    return costs


def test_drafts_are_long_when_rows_are_cheap_and_absent_when_they_are_not():
    costs = measured(lambda rows: 0.02 * max(1, rows / 8))
    likely, doubtful = [0.9**depth for depth in range(1, 16)], [0.3, 0.09]

    assert 6 <= choose_counts([likely], 1, costs).counts[0] <= 10
    assert choose_counts([doubtful], 1, costs).counts[0] >= 1
    assert not choose_counts([likely] * 32, 32, costs).counts
    shared = choose_counts([doubtful, likely], 2, costs).counts
    assert shared[1] > shared[0]


def test_a_slow_speculator_is_dropped_and_later_tried_again():
    costs, probabilities = measured(lambda rows: 0.02), [[0.6, 0.36]]
    costs.record_drafting(2, 2, seconds=0.04)
    assert not choose_counts(probabilities, 1, costs).counts
    for _ in range(LIFETIME):
        costs.record_step(1, 0.02)
    assert choose_counts(probabilities, 1, costs).counts


def decode(costs, users, steps):
    """Return the speedup over plain decoding, on a model of a CPU whose speculator is cheap only for few users."""
    tokens = seconds = 0
    offers = [[0.8**depth for depth in range(1, 14)]] * users
    for _ in range(steps):
        counts = list(choose_counts(offers, users, costs).counts.values())
        if counts:
            drafting = sum(max(0.45, sum(count > level for count in counts) / 8) for level in range(max(counts)))
            costs.record_drafting(max(counts), sum(counts), drafting)
            seconds += drafting
        rows = users + sum(counts)
        costs.record_step(rows, 1 + rows / 12)
        seconds += 1 + rows / 12
        tokens += users + sum(sum(offers[0][:count]) for count in counts)
    return tokens / seconds / (users / (1 + users / 12))


@pytest.mark.parametrize("idle_steps", [0, 5000])
def test_a_speculator_gains_for_one_user_and_costs_a_crowd_next_to_nothing(idle_steps):
    costs = Costs(free_rows=24)
    for users, least_speedup in [(1, 1.1), (16, 0.97), (2, 1.1), (8, 0.97)]:
        for _ in range(idle_steps):  # as while prompt lookup drafts
            costs.record_step(8, 1 + 8 / 12)
        assert decode(costs, users, steps=128) > least_speedup


def test_free_drafts_beat_likelier_ones_that_take_time():
    quoted, modelled = ([rate**depth for depth in range(1, 16)] for rate in (0.85, 0.95))
    assert speedup(modelled) > speedup(quoted) > speedup(modelled, draft_cost=0.5) > speedup([0.15]) > 1


def test_a_draft_model_reads_a_prompt_for_one_user_and_not_for_a_crowd(tmp_path):
    path, asked = tiny_checkpoint("llama", tmp_path), request(list(range(3, 33)), max_new_tokens=8)
    with Shards(path, speculate=3, draft_model_path=str(path)) as shards:
        assert shards.generate([asked])[0].drafts_accepted
        assert not any(answer.drafts_accepted for answer in shards.generate([asked] * 12))


def test_one_disturbed_step_does_not_upset_the_costs():
    costs = measured(lambda rows: 0.02)
    costs.record_step(8, seconds=5.0)
    assert costs.seconds(np.array([8]))[0] == pytest.approx(0.02, rel=0.3)

"""How many steps one request to the shards covers."""

import pytest

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.scheduling.repeats import Repeats


def counts(repeats, step_ms, host_ms, had_more_work=True):
    """Those that occur once it has settled. The host takes `host_ms` for each request, however many steps it covers."""
    seen = []
    for _ in range(400):
        device_ms = step_ms * (1 + repeats.count)
        reply = pb.StepResponse(starved=host_ms > device_ms, total_ns=int(max(host_ms, device_ms) * 1e6))
        repeats.observe(reply, had_more_work)
        seen.append(repeats.count)
    return set(seen[200:])


@pytest.mark.parametrize(
    ("step_ms", "host_ms", "expected"),
    [(15, 8, {0}), (5, 8, {0, 1}), (2, 9, {3, 4}), (0.1, 9, {7}), (30, 40, {0})],
    ids=["busy device", "slower host", "much slower host", "the most", "replies would take too long"],
)
def test_steps_are_repeated_only_as_far_as_the_host_needs(step_ms, host_ms, expected):
    assert counts(Repeats(), step_ms, host_ms) == expected


def test_repeats_end_with_the_load_and_do_not_begin_for_an_idle_server():
    repeats = Repeats()
    assert counts(repeats, 1, 20) == {7}
    assert counts(repeats, 1, 0.5) == {0}
    assert counts(repeats, 1, 20, had_more_work=False) == {0}

"""The CPU kernels' all-gather, with ranks as threads."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from shardline_shard.ops.cpu import CpuOps, transport
from tests.harness import join_threads

WIDTHS = [37, 1, 90]


def on_ranks(work):
    store, ranks = distributed.HashStore(), len(WIDTHS)
    with ThreadPoolExecutor(ranks) as threads:
        groups = list(threads.map(lambda rank: join_threads(store, rank, ranks), range(ranks)))
        return list(threads.map(lambda group: work(CpuOps(torch.float32, threads=2), group), groups))


@pytest.mark.parametrize("slot_floats", [64, 1 << 16])
@pytest.mark.parametrize("shared", [True, False])
def test_uneven_columns_in_any_number_of_rounds_eager_and_replayed(tmp_path, monkeypatch, shared, slot_floats):
    monkeypatch.setattr(transport, "SLOT_FLOATS", slot_floats)
    monkeypatch.setattr(transport, "SHARED_MEMORY", tmp_path if shared else tmp_path / "missing")
    wholes = torch.randn(3, 400 if slot_floats > 64 else 5, sum(WIDTHS), generator=torch.Generator().manual_seed(0))

    def work(ops, group):
        inputs = wholes[0].clone()
        own = inputs.split(WIDTHS, dim=1)[group.rank]
        assert ops.gather(own[:0], WIDTHS, group).shape == (0, sum(WIDTHS))
        assert ops._transports[group].is_shared == shared
        assert torch.equal(ops.gather(own, WIDTHS, group), wholes[0])
        replay = ops.capture(lambda: ops.gather(own, WIDTHS, group))
        for whole in wholes[1:]:
            inputs.copy_(whole)
            assert torch.equal(replay(), whole)

    on_ranks(work)
    assert list(tmp_path.iterdir()) == []


def test_a_rank_that_never_arrives_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "SHARED_MEMORY", tmp_path)

    def work(ops, group):
        x = torch.zeros(1, WIDTHS[group.rank])
        ops.gather(x, WIDTHS, group)
        group.timeout = timedelta(milliseconds=10)
        if group.rank > 0:
            with pytest.raises(ConnectionError, match="another shard"):
                ops.gather(x, WIDTHS, group)

    on_ranks(work)

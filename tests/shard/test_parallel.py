import itertools
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard import parallel
from shardline_shard.parallel import join_group, shared_memory_advice, split_heads, split_range


@pytest.mark.parametrize(
    ("query", "kv", "ranks", "expected"),
    [
        (9, 3, 2, [(6, 2), (3, 1)]),
        (9, 3, 4, [(2, 1), (1, 1), (3, 1), (3, 1)]),
        (12, 12, 5, [(3, 3), (3, 3), (2, 2), (2, 2), (2, 2)]),
    ],
)
def test_known_splits(query, kv, ranks, expected):
    assert [(len(share.query), len(share.kv)) for share in split_heads(query, kv, ranks)] == expected


def test_every_query_head_is_dealt_once_and_beside_its_keys():
    for kv, group in itertools.product(range(1, 9), range(1, 8)):
        for ranks in range(1, kv * group + 1):
            shares = split_heads(kv * group, kv, ranks)
            assert len(shares) == ranks
            assert [head for share in shares for head in share.query] == list(range(kv * group))
            for share in shares:
                local_group = len(share.query) // len(share.kv)
                assert [share.kv[index // local_group] for index in range(len(share.query))] == [
                    head // group for head in share.query
                ]


def test_more_ranks_than_heads_are_refused():
    with pytest.raises(LaunchError, match="9 attention heads among 10"):
        split_heads(9, 3, 10)


def test_ranges_are_cut_at_multiples():
    assert split_range(50257, 2) == [range(25129), range(25129, 50257)]
    assert split_range(300, 2, multiple=128) == [range(256), range(256, 300)]


def test_a_containers_default_shared_memory_gets_advice(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 * 2**20))
    assert "64 MiB" in shared_memory_advice(str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**30))
    assert shared_memory_advice(str(tmp_path)) == ""


@pytest.mark.parametrize(
    ("nccl", "reproducible", "collective"),
    [(False, False, "allgather"), (True, False, "allreduce"), (True, True, "allgather")],
)
def test_only_nccl_without_the_flag_may_choose_the_order_of_a_sum(monkeypatch, nccl, reproducible, collective):
    processes = Mock(**{"rank.return_value": 0, "size.return_value": 2})
    monkeypatch.setattr(parallel, "distributed", Mock(**{"group.WORLD": processes}))
    settings = ShardSettings(model_path="", tokenizer_path="", world_size=2, reproducible=reproducible)
    join_group(settings, torch.device("cpu"), nccl)
    assert [name for name, *_ in processes.method_calls] == ["rank", "size", collective]


def test_collectives_stay_on_the_callers_stream():
    """NCCL returns no work for those, and gloo's must be waited for."""
    waited = Mock()
    processes = Mock(**{"rank.return_value": 0, "size.return_value": 2, "allreduce.return_value": None})
    processes.allgather.return_value = processes.broadcast.return_value = waited
    group, x = parallel.Group(processes, in_rank_order=False), torch.ones(1, 2)
    group.all_reduce(x)
    group.gather_columns(x)
    group.broadcast(x)
    for collective in (processes.allreduce, processes.allgather, processes.broadcast):
        assert collective.call_args.args[-1].asyncOp is False
    assert waited.wait.call_count == 2

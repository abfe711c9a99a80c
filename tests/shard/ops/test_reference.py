"""The reference's attention in slices: against torch's own, and in the memory that it takes."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from shardline_shard.ops import reference_attention
from shardline_shard.ops.interface import Heads, Layout, Scores
from shardline_shard.ops.sparse import Entries
from tests.harness import reference_ops

HEADS = Heads(4, 2, 8)


class LargestTensor(TorchDispatchMode):
    """Of those that operators allocate, in bytes."""

    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not operator.is_view:
            self.size = max(self.size, result.nbytes)
        return result


def one_sequence(rows, length):
    ops, blocks = reference_ops(), length // 16 + 1
    cache = ops.allocate_cache(blocks, HEADS, torch.float32)
    generator = torch.Generator().manual_seed(0)
    cache.keys.normal_(generator=generator)
    cache.values.normal_(generator=generator)
    fields = [torch.tensor(each, dtype=torch.int32) for each in ([0, rows], [length], [0], range(blocks))]
    return ops, torch.randn(rows, HEADS.query * HEADS.width, generator=generator), Layout(*fields, rows), cache


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 3), (True, 20), (False, None)])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_slices_give_what_torch_gives_at_once(monkeypatch, causal, window, with_sinks):
    monkeypatch.setattr(reference_attention, "QUERY_SLICE", 9)
    monkeypatch.setattr(reference_attention, "KEY_SLICE", 4)
    rows, length = 23, 50
    ops, queries, layout, cache = one_sequence(rows, length)
    sinks = torch.arange(4.0) if with_sinks else None

    distance = torch.arange(length) - torch.arange(length - rows, length)[:, None]
    hidden = (distance > 0) & causal | (distance <= -(window or length))
    bias = torch.zeros(4, rows, length + 1)  # The last key is the sink: zeros, with a bias.
    bias[:, :, :length].masked_fill_(hidden, -torch.inf)
    bias[:, :, length] = sinks[:, None] if with_sinks else -torch.inf
    keys, values = (functional.pad(each[:length].transpose(0, 1), (0, 0, 0, 1)) for each in (cache.keys, cache.values))
    by_head = queries.view(rows, 4, 8).transpose(0, 1)
    expected = functional.scaled_dot_product_attention(by_head, keys, values, bias, scale=0.3, enable_gqa=True)

    result = ops.attend(queries, HEADS, Scores(0.3, causal, window, sinks=sinks), layout, cache)
    torch.testing.assert_close(result, expected.transpose(0, 1).flatten(1))


def test_scratch_does_not_grow_with_the_context():
    def largest(length):
        ops, queries, layout, cache = one_sequence(16, length)
        with LargestTensor() as attention:
            ops.attend(queries, HEADS, Scores(1.0), layout, cache)
        keys = Entries(cache.keys.view(-1, 16, 16), one_sequence(1, length)[2])
        with LargestTensor() as indexer:
            ops.select_entries(queries.view(1, -1), None, keys, 4, length)
        return attention.size, indexer.size

    assert largest(16_384) == largest(2048)

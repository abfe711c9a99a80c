import torch

from shardline_shard.sampling.mask_buffer import MaskBuffer
from tests.checkpoints import shared_checkpoint
from tests.harness import Shards, reference_ops, request


def test_steps_share_one_buffer_and_see_nothing_of_earlier_masks():
    buffer = MaskBuffer(vocabulary=40, device=torch.device("cpu"))
    buffer.allow_all(3)[:] = 0
    first = buffer.upload(3)

    buffer.allow_all(2)[1, 0] = 5
    second = buffer.upload(2)

    assert second.tolist() == [[-1, -1], [5, -1]]
    assert second.data_ptr() == first.data_ptr()


def test_the_sampler_writes_the_masks_of_every_step_to_the_same_memory(monkeypatch):
    short, long = request([5, 6], 2), request([5, 6], 4)
    short.constraint.allowed_token_ids.append(7)
    long.constraint.allowed_token_ids.append(9)
    with Shards(shared_checkpoint("llama"), make_ops=reference_ops) as shards:
        ops, masks = shards.engines[0].runner.ops, []
        sample = ops.sample
        monkeypatch.setattr(ops, "sample", lambda logits, rows: masks.append(rows.allowed) or sample(logits, rows))
        answers = shards.generate([short, long])

    assert [answer.ids for answer in answers] == [[7] * 2, [9] * 4]
    assert [len(mask) for mask in masks] == [2, 2, 1, 1]
    assert len({mask.data_ptr() for mask in masks}) == 1

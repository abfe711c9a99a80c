import torch

from shardline_shard.sampling.mask_buffer import MaskBuffer


def test_steps_share_one_buffer_and_see_nothing_of_earlier_masks():
    buffer = MaskBuffer(vocabulary=40, device=torch.device("cpu"))
    buffer.allow_all(3)[:] = 0
    first = buffer.upload(3)

    buffer.allow_all(2)[1, 0] = 5
    second = buffer.upload(2)

    assert second.tolist() == [[-1, -1], [5, -1]]
    assert second.data_ptr() == first.data_ptr()

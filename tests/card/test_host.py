"""What a rank on a card takes of the host: threads, and pinned memory."""

import torch

from tests.card.node import simulated_node

# isort: split
from tests.card.shards import CardShards
from tests.checkpoints import shared_checkpoint
from tests.harness import request


def test_a_rank_serves_with_one_thread_and_pins_no_mask_in_a_step(monkeypatch):
    path, threads = shared_checkpoint("llama"), []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr("shardline_shard.ops.select.usable_cores", lambda: 48)

    def pinned_bytes(**fields):
        log = node.cards[0].new_log()
        shards.generate([request([5, 6, 9], 4, **fields)])
        return log.pinned_bytes

    with simulated_node() as node:
        shards = CardShards(node, path, speculate=0, threads=None)
        assert pinned_bytes(min_new_tokens=4, eos=[1]) == pinned_bytes()
    assert threads == [48, 1]

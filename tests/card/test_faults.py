"""Faults that every CPU test would pass are planted in shardline, and the simulated card catches each."""

import pytest
import torch

from tests.card.node import simulated_node

# isort: split
from shardline_shard.execution import runner, transfer
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.loader import Loader
from shardline_shard.ops.cuda import TritonOps
from shardline_shard.parallel import Group
from shardline_shard.server import memory
from tests.card.device import L4, CardError
from tests.card.shards import CardShards
from tests.checkpoints import shared_checkpoint
from tests.harness import request


def run(cards=1, **flags):
    with simulated_node(L4, cards) as node:
        return CardShards(node, shared_checkpoint("llama"), **flags).generate([request([5, 6, 7], 3)])


def after_each_pass(monkeypatch, fault):
    forward = Decoder.forward

    def faulty_forward(model, batch, cache):
        hidden = forward(model, batch, cache)
        fault(hidden)
        return hidden

    monkeypatch.setattr(Decoder, "forward", faulty_forward)


def test_a_weight_that_stays_on_the_host(monkeypatch):
    monkeypatch.setattr(Loader, "place", lambda loader, tensor: tensor.float())
    with pytest.raises(CardError, match="kernel runs on cuda:0, and gets a tensor on cpu"):
        run()


def test_a_weight_on_another_ranks_card(monkeypatch):
    monkeypatch.setattr(Loader, "place", lambda loader, tensor: tensor.to("cuda:0", torch.float32))
    with pytest.raises(CardError, match="runs on cuda:1, and gets a tensor on cuda:0"):
        run(cards=2)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda hidden: hidden + torch.zeros(hidden.shape), "same device"),
        (lambda hidden: hidden[0, 0].item(), "stream is capturing"),
        (lambda hidden: hidden[hidden > 0], "stream is capturing"),
        (lambda hidden: torch.tensor([1.0], device=hidden.device), "stream is capturing"),
        (lambda hidden: torch.ones(1).pin_memory().to(hidden.device, non_blocking=True), "stream is capturing"),
    ],
    ids=["a host operand", "item", "a mask", "a literal", "an upload"],
)
def test_work_on_the_host_in_a_forward_pass(monkeypatch, fault, error):
    after_each_pass(monkeypatch, fault)
    with pytest.raises(CardError, match=error):
        run()


def test_a_graph_that_reads_a_buffer_which_was_replaced(monkeypatch):
    buffers = {}

    def use_a_buffer_that_grows(hidden):
        if buffers.get("rows") != len(hidden):
            buffers.update(rows=len(hidden), tensor=torch.zeros_like(hidden))
        hidden += buffers["tensor"]

    after_each_pass(monkeypatch, use_a_buffer_that_grows)
    with pytest.raises(CardError, match="memory that was freed after the capture"):
        run()


def test_a_capture_without_a_run_before_it(monkeypatch):
    def capture(ops, work):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            work()

    monkeypatch.setattr(TritonOps, "capture", capture)
    with pytest.raises(CardError, match="capturing: loading embed_kernel"):
        run()


def test_a_collective_that_one_rank_skips(monkeypatch):
    all_reduce = Group.all_reduce

    def skip_steps_of_four(group, x):
        return x if group.rank == 1 and x.dim() == 2 and len(x) == 4 else all_reduce(group, x)

    monkeypatch.setattr(Group, "all_reduce", skip_steps_of_four)
    with pytest.raises(CardError, match="collectives out of order"):
        run(cards=2)


def test_graphs_that_the_ranks_capture_in_different_orders(monkeypatch):
    capture_graphs = runner.Runner.capture_graphs

    def smallest_first_on_rank_1(self, adapters):
        if self.ops.device.index == 1:
            self._buckets = self._buckets[::-1]
        capture_graphs(self, adapters)

    monkeypatch.setattr(runner.Runner, "capture_graphs", smallest_first_on_rank_1)
    with pytest.raises(CardError, match="collectives out of order"):
        run(cards=2)


def test_a_plan_that_forgets_the_cards_other_contents(monkeypatch):
    monkeypatch.setattr(memory, "free_and_total_memory", lambda device: (2 * L4.memory, L4.memory))
    with pytest.raises(torch.OutOfMemoryError):
        run(max_batch_total_tokens=None)


def test_a_download_that_is_read_before_it_has_arrived(monkeypatch):
    with simulated_node() as node:
        tokens = torch.arange(1, 4, device=node.cards[0].device)
        assert transfer.Download(tokens).result() == [[1, 2, 3]]
        monkeypatch.setattr(transfer, "mark", lambda device: None)
        assert transfer.Download(tokens).result() == [[0, 0, 0]]

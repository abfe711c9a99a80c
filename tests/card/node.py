"""A machine with simulated CUDA cards, in this process and on a CPU build of torch. shardline runs on it unchanged.

with simulated_node(H100, cards=2) as node:
    shards = CardShards(node, checkpoint)
    log = node.cards[0].new_log()
    shards.generate([request([1, 2, 3])])
    print(log.launches, log.syncs)
"""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from transformers.utils import is_torch_cuda_available

from tests.shard.ops.cuda_interpreter import strict_interpreter

# isort: split
from shardline_shard.server import rank as rank_life
from shardline_shard.server import warmup
from tests.card.collectives import Links, patch_distributed
from tests.card.device import H100, Card, CardError
from tests.card.kernels import patch_triton
from tests.card.runtime import cuda_dispatch, patch_cuda

KERNEL_MODES = ("count", "compile", "interpret")


class ThreadState(threading.local):
    device_index = 0
    """As in CUDA, a thread starts on the first card."""
    is_warming_up = False


class Node:
    def __init__(self, product, cards, kernels):
        assert kernels in KERNEL_MODES
        self.product, self.kernels = product, kernels
        self.is_hollow = kernels != "interpret"
        """Whether kernels write nothing and large tensors have no contents, so that answers mean nothing."""
        self.cards = [Card(product, index) for index in range(cards)]
        self.links = Links()
        self.thread = ThreadState()

    def end_processes(self):
        """Give the next launch empty cards, whatever the last one still refers to."""
        self.cards = [Card(self.product, index) for index in range(len(self.cards))]
        self.links = Links()

    def card(self, device=None):
        """By default the calling thread's current card."""
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is None:
            index = self.thread.device_index
        if index >= len(self.cards):
            raise CardError(f"invalid device ordinal {index}")
        return self.cards[index]

    def set_device(self, device):
        self.thread.device_index = self.card(device).device.index

    def on_every_card(self, function):
        """Call `function(rank)` on a thread for each card. Return the results, or raise the earliest error."""
        errors, ended, lock = [], [], threading.Lock()

        def run(rank):
            self.set_device(rank)
            try:
                return function(rank)
            except Exception as error:
                errors.append(error)
            finally:
                with lock:
                    ended.append(rank)
                    self.links.set_gone(ended)

        if len(self.cards) == 1:
            return [function(0)]
        with ThreadPoolExecutor(len(self.cards)) as threads:
            results = list(threads.map(run, range(len(self.cards))))
        self.links.set_gone([])
        if errors:
            raise errors[0]
        return results


@contextmanager
def simulated_node(product=H100, cards=1, kernels="count", start_up_check=False):
    """`kernels` says what becomes of a Triton launch, beyond a check of its arguments:

    count       Nothing.
    compile     Each variant is compiled for the card, and must fit it.
    interpret   It runs in Triton's interpreter, so all answers are right. For tiny models.

    The start-up check compares values, so it needs `interpret`.
    """
    node = Node(product, cards, kernels)
    is_torch_cuda_available()  # It caches its first answer, which must not outlast the node.
    with mock.patch.dict(os.environ), strict_interpreter(), cuda_dispatch(node), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", torch._C.TensorBase.new_empty)  # The card fills it, without a launch.
        patch_cuda(node, patch)
        patch_triton(node, patch)
        patch_distributed(node, patch)
        _skip_kernels_of_warm_up(node, patch)
        if not start_up_check:
            patch.setattr(rank_life, "load_and_check", lambda resident: resident.load_weights())
        if node.is_hollow:
            patch.setattr("shardline_shard.models.hf.paged.check_logits", lambda *_: None)
        gc.freeze()  # A start collects garbage, which would otherwise walk all that the tests have imported.
        try:
            yield node
        finally:
            gc.unfreeze()


def _skip_kernels_of_warm_up(node, patch):
    """The interpreter is slow, and nothing reads the values of the warm-up."""
    run_largest = warmup.run_largest

    def warm_up(*args, **kwargs):
        node.thread.is_warming_up = True
        try:
            run_largest(*args, **kwargs)
        finally:
            node.thread.is_warming_up = False

    patch.setattr(warmup, "run_largest", warm_up)

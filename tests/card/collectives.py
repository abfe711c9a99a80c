"""Process groups whose ranks are threads. Where NCCL would hang or mix up two collectives, these raise."""

import threading
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import torch
from torch import distributed

from tests.card.device import CardError, caller
from tests.card.hollow import is_large, mapped, tensors_in
from tests.card.tensors import allocations_in, contents_of

PATIENCE = 120
"""Seconds."""
DONE = SimpleNamespace(wait=lambda timeout=None: True)


class Links:
    """A queue of messages from each rank to each other, for each process group."""

    def __init__(self):
        self._queues, self._gone = defaultdict(deque), set()
        self._changed = threading.Condition()

    def send(self, group, source, target, label, tensor):
        with self._changed:
            self._queues[group, source, target].append((label, tensor))
            self._changed.notify_all()

    def receive(self, group, source, target, label):
        with self._changed:
            queue = self._queues[group, source, target]
            self._changed.wait_for(lambda: queue or source in self._gone, PATIENCE)
            if not queue:
                raise CardError(f"rank {target} waits for ever in {label}, which rank {source} never joins")
            their_label, tensor = queue.popleft()
        if their_label != label:
            raise CardError(f"collectives out of order: {label} on rank {target} meets {their_label} on rank {source}")
        return tensor

    def set_gone(self, ranks):
        """Say which ranks will send nothing more, so that none waits for them."""
        with self._changed:
            self._gone = set(ranks)
            self._changed.notify_all()


class ProcessGroup:
    """One rank's end. A member that has no card in the node is taken to send what this rank sends."""

    def __init__(self, node, name, members, rank):
        self._node, self._name, self._members, self._rank = node, name, members, rank

    def rank(self):
        return self._members.index(self._rank)

    def size(self):
        return len(self._members)

    def allreduce(self, tensors, options):
        return self._collective("all-reduce", tensors[0], tensors, lambda parts: [torch.stack(parts).sum(0)])

    def allgather(self, outputs, inputs, options):
        return self._collective("all-gather", inputs[0], outputs[0], lambda parts: parts)

    def broadcast(self, tensors, options):
        return self._collective("broadcast", tensors[0], tensors, lambda parts: [parts[options.rootRank]])

    def send(self, tensors, target, tag):
        label, contents = _label("transfer", tensors[0]), contents_of(tensors[0])
        link = (self._name, "transfer"), self._rank, self._members[target]
        return self._queue(label, tensors, lambda: self._node.links.send(*link, label, contents.clone()))

    def recv(self, tensors, source, tag):
        label, contents = _label("transfer", tensors[0]), contents_of(tensors[0])
        link = (self._name, "transfer"), self._members[source], self._rank
        return self._queue(label, tensors, lambda: contents.copy_(self._node.links.receive(*link, label)))

    def _collective(self, name, tensor, outputs, combine):
        label = _label(name, tensor)
        work = partial(self._exchange, label, *mapped(contents_of, (tensor, outputs)), combine)
        if self._node.is_hollow and is_large(tensor) and tensor.is_cuda:
            work = partial(self._exchange, label, None, [], None)
        return self._queue(label, (tensor, outputs), work)

    def _exchange(self, label, tensor, outputs, combine):
        links, own = self._node.links, None if tensor is None else tensor.clone()
        peers = [rank for rank in self._members if rank != self._rank and rank < len(self._node.cards)]
        for peer in peers:
            links.send(self._name, self._rank, peer, label, own)
        received = {peer: links.receive(self._name, peer, self._rank, label) for peer in peers}
        if outputs:
            parts = [received.get(rank, own) for rank in self._members]
            for output, values in zip(outputs, combine(parts), strict=True):
                output.copy_(values)

    def _queue(self, label, operands, work):
        card, tensors = self._node.cards[self._rank], tensors_in(operands)
        if all(tensor.is_cpu for tensor in tensors):
            card.refuse_in_capture(label)
            work()
            return DONE
        if not all(tensor.device == card.device and tensor.is_contiguous() for tensor in tensors):
            raise CardError(f"{label} needs contiguous tensors on {card.device}, in {caller()}")

        def logged_work():
            card.log.collectives.append(label)
            work()

        card.launch(label.split()[0], logged_work, allocations_in(tensors))
        return DONE


def _label(name, tensor):
    return f"{name} of {tuple(tensor.shape)} {tensor.dtype} on {tensor.device.type}"


def patch_distributed(node, patch):
    class Joined(threading.local):
        WORLD = None
        groups = 0

    joined = Joined()

    def init_process_group(backend, *, rank, world_size, **_):
        joined.WORLD, joined.groups = ProcessGroup(node, "world", list(range(world_size)), rank), 0

    def new_group(ranks, **_):
        joined.groups += 1
        return ProcessGroup(node, joined.groups, ranks, joined.WORLD.rank())

    patch.setattr(distributed, "group", joined)
    patch.setattr(distributed, "init_process_group", init_process_group)
    patch.setattr(distributed, "new_group", new_group)

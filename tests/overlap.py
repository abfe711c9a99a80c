"""A GPU's step loop on any device. Its requests need no thread, so what overlaps does not depend on a clock."""

from collections import Counter, deque
from unittest.mock import patch

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine import overlap
from tests.harness import Answer


class Inbox(overlap.Inbox):
    def __init__(self, requests):
        self.requests, self.end = requests, None

    def take(self, seconds):
        return self.requests.popleft() if self.requests else None

    def take_during(self, step):
        return self.take(0)


class Overlapped:
    """Whatever has been sent is launched as early as rank 0 allows. `seen` counts the kinds of step."""

    def __init__(self, shards):
        self.shards, self.seen = shards, Counter()
        self._inboxes = [deque() for _ in shards.engines]
        self._loops = list(map(overlap.run_overlapped, shards.engines, self._inboxes))

    def send(self, message):
        for inbox in self._inboxes:
            inbox.append(message)

    def receive(self):
        leader = self.shards.engines[0]
        finish = leader.finish

        def counted_finish(step):
            finish(step)
            drafted = any(chunk.drafts for chunk in step.chunks)
            self.seen["steps ahead"] += step.overlapped
            self.seen["repeats"] += bool(step.rest)
            self.seen["drafts after unread drafts"] += step.follows_drafts and drafted

        with patch.object(overlap, "Inbox", Inbox), patch.object(leader, "finish", counted_finish):
            return self.shards.on_every_rank(next, self._loops)[0]

    def generate(self, requests, repeats=0):
        """Run short requests to their ends, with two steps in flight. Their blocks all come with the first grant."""
        info = self.shards.info
        pools = [iter(range(size)) for size in info.pool_blocks]
        first = pb.StepRequest(admit=requests)
        for index, admit in enumerate(first.admit):
            admit.request_id = index
            grant = first.grants.add(request_id=index, max_rows=admit.prompt_length)
            blocks = -(-(admit.prompt_length + admit.limits.max_new_tokens) // info.block_size)
            for number, group in enumerate(info.cache_groups):
                count = 1 if group.kind == pb.CACHE_KIND_STATE else blocks
                grant.new_blocks.add(group=number, ids=[next(pools[group.pool]) for _ in range(count)])
        grants = [
            pb.Grant(request_id=index, max_rows=1 + max(info.max_drafts, repeats)) for index in range(len(requests))
        ]
        answers = [Answer() for _ in requests]
        self.send(first)
        while not all(answer.finish for answer in answers):
            self.send(pb.StepRequest(grants=grants, repeats=repeats))
            for generation in self.receive().generations:
                answers[generation.request_id].generations.append(generation)
        self.send(pb.StepRequest(release=range(len(requests))))
        self.receive(), self.receive()
        return answers

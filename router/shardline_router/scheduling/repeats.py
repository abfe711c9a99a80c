"""Multi-step scheduling: while a GPU waits for the host, each request to the shards covers several steps.

Most of the host's work is for each sequence in each request and reply, so this divides it. The cost is that arrivals
and tokens wait for all those steps, which is why a GPU that is kept busy gets none.
"""

from shardline_proto.v1 import generate_pb2 as pb

MOST_REPEATS = 7
LONGEST_REPLY_NS = 50_000_000
WINDOW = 8
"""The replies between two changes."""


class Repeats:
    def __init__(self) -> None:
        self.count = 0
        self._replies = self._starved = self._total_ns = 0

    def observe(self, reply: pb.StepResponse, had_more_work: bool) -> None:
        """Without a further step in flight, the device idled for want of requests."""
        self._replies += 1
        self._starved += reply.starved and had_more_work
        self._total_ns += reply.total_ns
        if self._replies < WINDOW:
            return
        step_ns = self._total_ns / WINDOW / (1 + self.count)
        if 2 * self._starved > WINDOW:
            self.count += 1
        elif not self._starved:
            self.count -= 1
        self.count = max(min(self.count, MOST_REPEATS, int(LONGEST_REPLY_NS / max(step_ns, 1)) - 1), 0)
        self._replies = self._starved = self._total_ns = 0

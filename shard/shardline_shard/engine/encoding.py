"""Encoder work, spread over steps so that images and long sources delay other streams no more than a prompt does."""

import math
from collections import deque
from dataclasses import replace

from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Sequence
from shardline_shard.models.interface import Encoding

SOURCE_COPIES = 3
"""An encoder keeps a source's embeddings, its residual and the next layer's input."""


class Encoders:
    """Runs the sequences' time slices round-robin. The order depends only on the requests, so all ranks agree on it.

    A sequence starts once there is room for its encoder's outputs. It holds that room until its prompt is computed.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.output_room = math.inf
        self.tower_room = math.inf
        """Both are in bytes, for all sequences together, and must be the same on every rank."""
        self._waiting: dict[Sequence, float] = {}
        """The bytes of `output_room` that each needs, in the order of admission."""
        self._holding: dict[Sequence, float] = {}
        self._work: dict[Sequence, Encoding] = {}

    def start(self, sequence: Sequence) -> None:
        needed = self._output_bytes(sequence)
        if needed <= self.output_room:
            self._waiting[sequence] = needed
            return
        sequence.encoding = False
        sequence.fail(
            f"the embeddings of this request's images need {needed / 2**20:.0f} MiB of memory, and the server has "
            f"{self.output_room / 2**20:.0f} MiB for them; send fewer or smaller images"
        )

    def release(self, sequence: Sequence) -> None:
        """Stop a sequence's encoder, and give up its outputs and their room."""
        self._waiting.pop(sequence, None)
        self._holding.pop(sequence, None)
        sequence.embeddings = None
        work = self._work.pop(sequence, None)
        if work is not None:
            work.close()

    def advance(self, granted: list[tuple[Sequence, int]], rows: int) -> None:
        """Advance the granted sequences' encoders, for about as long as a forward pass over `rows` rows takes."""
        if not (self._waiting or self._work):
            return
        spent = 0.0
        present = {sequence for sequence, _ in granted}
        self._begin(present)
        turns = deque(sequence for sequence in self._work if sequence in present)
        while turns and spent < rows:
            sequence = turns.popleft()
            work = self._work.pop(sequence)
            try:
                spent += next(work)
            except StopIteration as end:
                sequence.encoding = False
                sequence.embeddings = end.value
                if end.value is None:  # The outputs are in the cache.
                    self.release(sequence)
            except ValueError as error:  # the input's fault, so every rank raises it
                sequence.encoding = False
                sequence.fail(str(error))
                self.release(sequence)
            else:
                self._work[sequence] = work
                turns.append(sequence)

    def _begin(self, present: set[Sequence]) -> None:
        """Start the waiting sequences that fit, in their order, so that small ones cannot starve a large one."""
        for sequence, needed in list(self._waiting.items()):
            if sequence not in present:
                continue
            if sum(self._holding.values()) + needed > self.output_room:
                break
            self._holding[sequence] = self._waiting.pop(sequence)
            self._work[sequence] = self._runner.encode(replace(sequence.source, tower_room=self.tower_room))

    def _output_bytes(self, sequence: Sequence) -> float:
        spec, source = self._runner.model.spec, sequence.source
        vector_bytes = spec.width * self._runner.ops.activation_dtype.itemsize
        if source.length:  # Any source is served: the longest runs alone.
            return min(SOURCE_COPIES * source.length * vector_bytes, self.output_room)
        span_lengths = {file.start: len(file.token_ids) for file in source.media}  # Files may share one span.
        return sum(span_lengths.values()) * spec.image_depth * vector_bytes

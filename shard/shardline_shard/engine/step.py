"""What a step carries through the engine, and the reply that it adds to."""

from dataclasses import dataclass, field

from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.broadcast import Grants
from shardline_shard.engine.routes import PendingRoutes
from shardline_shard.execution.generation import SequenceOutput, add_generation
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import Download
from shardline_shard.sampling.sampler import Draw
from shardline_shard.speculation.drafter import Drafting


@dataclass(slots=True)
class Reply:
    """To one request, whose step may be repeated."""

    number: int
    started_ns: int
    outputs: dict[Sequence, SequenceOutput] = field(default_factory=dict)
    launched_ns: int = 0
    finished_ns: int = 0
    starved: bool = False
    """Whether the device ran out of work that it could have had."""

    def to_response(self) -> pb.StepResponse:
        """Call once its last step is finished, and before any later one is."""
        response = pb.StepResponse(
            step=self.number,
            forward_ns=self.finished_ns - self.launched_ns,
            total_ns=self.finished_ns - self.started_ns,
            starved=self.starved,
        )
        for sequence, output in self.outputs.items():
            if sequence.reported:
                continue
            if output.finish:
                output.error = sequence.error
                sequence.reported = True
            add_generation(response, output)
        return response


@dataclass(slots=True)
class Step:
    """From `Engine.launch` through `sample` to `finish`."""

    reply: Reply
    repeats: int
    """How many more steps its request allows."""
    rest: Grants = field(default_factory=list)
    """What the grants leave for the next of those. If nothing, this step is the request's last."""
    sent: list[Chunk] = field(default_factory=list)
    """All its chunks, while they are in later pipeline stages."""
    chunks: list[Chunk] = field(default_factory=list)
    """The chunks that sample a token."""
    futures: Download | None = None
    """The values of their placeholders, until the chunks are resolved."""
    drafting: Drafting | None = None
    hidden: Tensor | None = None
    logits: Tensor | None = None
    """One row of `hidden` and of `logits` for each sample."""
    draw: Draw | None = None
    """The sampled tokens, which may still be on the device."""
    routes: PendingRoutes | None = None
    decode_rows: int = 0
    """The step's rows if all of them are sampled, as in a pure decode step; else 0."""
    overlapped: bool = False
    """Whether the next step was launched before this one's tokens were read."""
    follows_drafts: bool = False
    """Whether it was launched before the host knew how far the last step's drafts had taken its sequences."""
    launched_ns: int = 0

    @property
    def is_on_device(self) -> bool:
        """Whether reading its tokens would have to wait."""
        return self.draw is not None and not self.draw.scores.download.ready()

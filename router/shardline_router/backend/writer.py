"""What the step loop needs of whatever owns a sequence."""

from typing import Protocol

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.backend.answer import CallContext
from shardline_router.scheduling.sequence import Sequence


class Writer(Protocol):
    """An `AnswerWriter`, or the owner of a sequence that only serves answers, such as a beam or a shared prefix."""

    sequence: Sequence
    context: CallContext

    @property
    def generated_tokens(self) -> int:
        """The tokens that it has given to answers."""

    def start(self, now: float) -> None:
        """Its sequence has been admitted."""

    def advance(self, generation: pb.Generation, now: float) -> bool:
        """Take what a step generated, and return whether the sequence is over."""

    def abort(self) -> None:
        """A trainer has ended its call, and the dispatcher has removed it."""

"""What the router knows of one answer: its tokens, and its place in the cache."""

from array import array
from collections.abc import Mapping

from shardline_proto.v1 import generate_pb2 as pb


class Sequence:
    """The tokens of one answer, and its place in the cache."""

    def __init__(self, admit: pb.Admit, salts: Mapping[int, bytes], token_ids: "array[int] | None" = None) -> None:
        """`admit` describes a fresh sequence, and may be shared by several that differ only in `seed`.

        `salts` has, by position, what changes the cache besides token ids. `token_ids` spares reading those of `admit`.
        """
        self.admit = admit
        self.salts = salts
        self.seed = admit.sampling.seed
        self.token_ids = array("I", admit.token_ids if token_ids is None else token_ids)
        self.prompt_length = len(self.token_ids)
        self.source_length = len(admit.source_ids)
        # The last token of an answer is never computed.
        self.row_limit = self.prompt_length + max(admit.limits.max_new_tokens - 1, 0)
        self.unscored = admit.scoring.prefill_from if admit.scoring.HasField("prefill_from") else self.prompt_length
        """The first prompt token whose logprob is still owed."""
        self.hashes: list[bytes] = []
        self.cached_tokens: int | None = None
        """How much of the prompt its first admission found in the cache."""

        # The rest describes the present admission. Each has an id of its own, so replies to an earlier one miss.
        self.id = 0
        self.blocks: list[int] = []
        self.source_blocks: list[int] = []
        self.announced = 0  # blocks that the shards have been told of
        self.published = 0  # blocks that the prefix cache has been offered
        self.computed = 0
        self.horizon = 0

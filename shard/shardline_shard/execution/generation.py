"""The only builder of `Generation`, for every model, with or without speculation."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from shardline_proto.v1 import generate_pb2 as pb


@dataclass(slots=True)
class Sample:
    """A token with its alternatives. Keeping them together is what keeps `top_tokens` aligned with `tokens`."""

    id: int
    logprob: float
    top_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()
    rank: int = 0
    """0 unless it was asked for."""


@dataclass(slots=True)
class SequenceOutput:
    """What one request's steps did for one sequence, until `add_generation` writes it to the reply."""

    request_id: int
    computed: int = 0
    encoding: bool = False
    samples: list[Sample] = field(default_factory=list)
    prefill: Sequence[Sample] = ()
    drafts_proposed: int = 0
    drafts_accepted: int = 0
    grammar_wait_ns: int = 0
    finish: pb.FinishReason = pb.FINISH_REASON_UNFINISHED
    error: str = ""
    vector: bytes = b""
    routes: pb.Routes | None = None


def add_generation(response: pb.StepResponse, output: SequenceOutput) -> None:
    # Built in place: nested constructors would copy every message once for each level.
    generation = response.generations.add(request_id=output.request_id, computed=output.computed)
    if output.samples:
        _write(output.samples, generation.tokens, generation.top_tokens)
    if output.prefill:
        _write(output.prefill, generation.prefill_tokens, generation.prefill_top_tokens)
    if output.drafts_proposed:
        generation.drafts_proposed, generation.drafts_accepted = output.drafts_proposed, output.drafts_accepted
    if output.grammar_wait_ns:
        generation.grammar_wait_ns = output.grammar_wait_ns
    if output.routes is not None:
        generation.routes.CopyFrom(output.routes)
    if output.encoding:
        generation.encoding = True
    if output.finish:
        generation.finish, generation.error = output.finish, output.error
        generation.vector = output.vector


def _write(
    samples: Sequence[Sample], tokens: pb.Tokens, top_tokens: "RepeatedCompositeFieldContainer[pb.Tokens]"
) -> None:
    """`top_tokens[i]` belongs to `tokens.ids[i]`, even when it is empty."""
    tokens.ids.extend([sample.id for sample in samples])
    tokens.logprobs.extend([sample.logprob for sample in samples])
    if samples[0].rank:
        tokens.ranks.extend([sample.rank for sample in samples])
    for sample in samples:
        alternatives = top_tokens.add()
        if sample.top_ids:
            alternatives.ids.extend(sample.top_ids)
            alternatives.logprobs.extend(sample.top_logprobs)

"""The only builder of `Generation`, for every model, with or without speculation."""

from dataclasses import dataclass, field

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from shardline_proto.v1 import generate_pb2 as pb


@dataclass(slots=True)
class Sample:
    """A token with its alternatives. Keeping them together is what keeps `top_tokens` aligned with `tokens`."""

    id: int
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class Outcome:
    """What one step did for one sequence."""

    request_id: int
    computed: int = 0
    encoding: bool = False
    samples: list[Sample] = field(default_factory=list)
    prefill: list[Sample] = field(default_factory=list)
    drafts_proposed: int = 0
    drafts_accepted: int = 0
    grammar_wait_ns: int = 0
    finish: pb.FinishReason = pb.FINISH_REASON_UNFINISHED
    error: str = ""
    vector: bytes = b""


def add_generation(response: pb.StepResponse, outcome: Outcome) -> None:
    # Built in place: nested constructors would copy every message once for each level.
    generation = response.generations.add(request_id=outcome.request_id, computed=outcome.computed)
    if outcome.samples:
        _write(outcome.samples, generation.tokens, generation.top_tokens)
    if outcome.prefill:
        _write(outcome.prefill, generation.prefill_tokens, generation.prefill_top_tokens)
    if outcome.drafts_proposed:
        generation.drafts_proposed, generation.drafts_accepted = outcome.drafts_proposed, outcome.drafts_accepted
    if outcome.grammar_wait_ns:
        generation.grammar_wait_ns = outcome.grammar_wait_ns
    if outcome.encoding:
        generation.encoding = True
    if outcome.finish:
        generation.finish, generation.error = outcome.finish, outcome.error
        generation.vector = outcome.vector


def _write(samples: list[Sample], tokens: pb.Tokens, top_tokens: "RepeatedCompositeFieldContainer[pb.Tokens]") -> None:
    """`top_tokens[i]` belongs to `tokens.ids[i]`, even when it is empty."""
    for sample in samples:
        tokens.ids.append(sample.id)
        tokens.logprobs.append(sample.logprob)
        alternatives = top_tokens.add()
        if sample.top_ids:
            alternatives.ids.extend(sample.top_ids)
            alternatives.logprobs.extend(sample.top_logprobs)

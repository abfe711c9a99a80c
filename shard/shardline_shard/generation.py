"""The only builder of `Generation`, for every model, with or without speculation."""

from dataclasses import dataclass, field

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
    samples: list[Sample] = field(default_factory=list)
    prefill: list[Sample] = field(default_factory=list)
    drafts_proposed: int = 0
    drafts_accepted: int = 0
    finish: pb.FinishReason = pb.FINISH_REASON_UNFINISHED
    error: str = ""


def to_generation(outcome: Outcome) -> pb.Generation:
    return pb.Generation(
        request_id=outcome.request_id,
        tokens=_chosen(outcome.samples),
        top_tokens=_alternatives(outcome.samples),
        prefill_tokens=_chosen(outcome.prefill),
        prefill_top_tokens=_alternatives(outcome.prefill),
        computed=outcome.computed,
        drafts_proposed=outcome.drafts_proposed,
        drafts_accepted=outcome.drafts_accepted,
        finish=outcome.finish,
        error=outcome.error,
    )


def _chosen(samples: list[Sample]) -> pb.Tokens | None:
    if not samples:
        return None
    return pb.Tokens(ids=[sample.id for sample in samples], logprobs=[sample.logprob for sample in samples])


def _alternatives(samples: list[Sample]) -> list[pb.Tokens]:
    return [pb.Tokens(ids=sample.top_ids, logprobs=sample.top_logprobs) for sample in samples]

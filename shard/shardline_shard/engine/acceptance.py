"""Verifies drafts, and checks EOS and the length limit. Apart from failures, only this module ends a sequence."""

import math

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.generation import Sample
from shardline_shard.execution.sequence import Chunk
from shardline_shard.sampling.sampler import Drawn

NOT_FINITE = "the model's logits are not finite; its weights or its adapter may be broken, or need another --dtype"


def accept_prompt(chunk: Chunk) -> None:
    """Call after a chunk that samples nothing. A sequence with no new tokens ends with its prompt's last row."""
    sequence = chunk.sequence
    if chunk.stop == sequence.max_length and not sequence.finish:
        sequence.finish = pb.FINISH_REASON_LENGTH


def accept(chunk: Chunk, drawn: Drawn) -> list[Sample]:
    """Append the accepted samples to the sequence, and return them.

    Row i was computed as if `drafts[:i]` had been emitted, so it is valid only if they were. With no drafts this
    is ordinary decoding, which is why limits and EOS cannot behave differently under speculation.
    """
    sequence = chunk.sequence
    accepted: list[Sample] = []
    if sequence.finish:  # in the previous step, which this one overlapped, or on its prompt's logprobs
        return accepted
    if drawn.error:
        sequence.fail(drawn.error)
    for index, sample in enumerate(drawn.samples):
        closes = drawn.closed and index == len(drawn.samples) - 1
        if closes and not sequence.admit.limits.eos_token_ids:
            sequence.finish = pb.FINISH_REASON_EOS_TOKEN
            break
        if not math.isfinite(sample.logprob):
            sequence.fail(NOT_FINITE)
            break
        accepted.append(sample)
        sequence.tokens.append(sample.id)
        if sequence.room == 0:
            sequence.finish = pb.FINISH_REASON_LENGTH
        elif closes or sample.id in sequence.eos:
            sequence.finish = pb.FINISH_REASON_EOS_TOKEN
        if sequence.finish or index == len(chunk.drafts) or sample.id != chunk.drafts[index]:
            break
    return accepted

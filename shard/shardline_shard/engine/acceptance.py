"""Verifies drafts, and checks EOS and the length limit. Apart from failures, only this module ends a sequence."""

import math

import numpy as np
import torch

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.generation import Sample
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.sampling.sampler import Draw, Drawn

NOT_FINITE = "the model's logits are not finite; its weights or its adapter may be broken, or need another --dtype"
NO_DRAFT = np.iinfo(np.int32).min

Unread = tuple[int, int, int]
"""Of a step that is still on the device: a sequence's last token, and its `Chunk.accepted` and `Chunk.slack`."""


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


def accept_on_device(draw: Draw, futures: Futures) -> dict[Sequence, Unread]:
    """Find, without waiting, where `accept` will leave each sequence that goes on."""
    ids = draw.scores.ids
    if not draw.has_drafts:
        tokens = futures.add(ids)
        return {chunk.sequence: (token, 0, 0) for (_, chunk, _), token in zip(draw.work, tokens, strict=True)}

    drafts = [chunk.drafts[: max(draw.rows_of(chunk) - 1, 0)] for _, chunk, _ in draw.work]
    depth = max(map(len, drafts))
    rows = np.add.outer([first_row for first_row, _, _ in draw.work], np.arange(depth + 1))
    sampled = ids[upload(np.minimum(rows, len(ids) - 1), ids.device)]  # [chunks, depth + 1]
    expected = np.array([own + [NO_DRAFT] * (depth + 1 - len(own)) for own in drafts], np.int32)
    accepted = (sampled == upload(expected, ids.device)).cumprod(dim=1).sum(dim=1)
    tokens = futures.add(sampled.gather(1, accepted[:, None])[:, 0])
    counts = futures.add(accepted.to(torch.int32))
    return {
        chunk.sequence: (token, count if own else 0, len(own))
        for (_, chunk, _), token, count, own in zip(draw.work, tokens, counts, drafts, strict=True)
    }

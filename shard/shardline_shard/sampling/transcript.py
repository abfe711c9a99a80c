"""Whisper's rules of decoding: the choice of a language, and where timestamp tokens may stand."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import LARGEST_LOGIT

REMOVED = -LARGEST_LOGIT
"""Finite, so that a token which the constraint forces is still chosen."""


class Choices(NamedTuple):
    """What may come next."""

    others: range
    """Of the ids below the first timestamp: text, then EOS, then the other control tokens."""
    timestamps: range


def next_choices(transcript: list[int], rules: pb.Timestamps, vocabulary: int) -> Choices:
    """A segment is a timestamp, text, and a later timestamp. The next one begins no earlier than that."""
    first = rules.first_id
    anything = range(first - 1)  # The id before the first timestamp is the one that turns timestamps off.
    if not transcript:
        stop = vocabulary
        if rules.HasField("max_initial"):
            stop = min(first + rules.max_initial + 1, vocabulary)
        return Choices(range(0), range(first, stop))
    latest = next((token for token in reversed(transcript) if token >= first), first - 1)
    if transcript[-1] < first:
        return Choices(anything, range(latest + 1, vocabulary))
    opens_segment = len(transcript) == 1 or transcript[-2] >= first
    if opens_segment:
        return Choices(anything, range(vocabulary, vocabulary))
    return Choices(anything[rules.first_control_id :], range(latest, vocabulary))


def choose_language(logits: Tensor, language_ids: list[int]) -> None:
    """Leave one row with only its most likely language, so that the temperature has no say."""
    ids = upload(np.array(language_ids), logits.device)
    best = ids.gather(0, logits[ids].argmax(dim=0, keepdim=True))
    logits.fill_(REMOVED).index_fill_(0, best, 0.0)


def place_timestamps(logits: Tensor, choices: Choices, first_timestamp: int, allowed: Tensor | None) -> None:
    """Remove from one row what `choices` leaves out, and all else if the timestamps together outweigh each token."""
    logits[: choices.others.start] = REMOVED
    logits[choices.others.stop : choices.timestamps.start] = REMOVED
    logits[choices.timestamps.stop :] = REMOVED
    if not choices.others or not choices.timestamps:
        return
    if allowed is not None:
        bits = allowed[:, None] >> torch.arange(32, dtype=torch.int32, device=logits.device)
        logits.masked_fill_((bits.flatten()[: len(logits)] & 1) == 0, REMOVED)
    others, timestamps = logits[:first_timestamp], logits[first_timestamp:]
    others.masked_fill_(timestamps.logsumexp(dim=0) > others.max(), REMOVED)

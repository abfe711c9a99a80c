"""Logprobs and alternatives, for generated tokens and prompt tokens alike."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from shardline_shard.generation import Sample
from shardline_shard.models.interface import Model
from shardline_shard.ops.interface import Ops
from shardline_shard.sequence import Chunk
from shardline_shard.transfer import download, upload

# Logits for a whole prompt would dwarf every other tensor of a step.
PROMPT_SLICE_ROWS = 128


def score(ops: Ops[Any, Any], logits: Tensor, ids: Tensor, top_n: list[int]) -> list[Sample]:
    """Describe each row's token, with as many possible alternatives as that row asks for."""
    widest = min(max(top_n), logits.shape[1])
    rows = zip(*download(ids, *ops.score(logits, ids, widest)), top_n, strict=True)
    samples = []
    for token, logprob, top_ids, top_logprobs, wanted in rows:
        if widest:
            possible = sum(map(math.isfinite, top_logprobs[:wanted]))
            del top_ids[possible:], top_logprobs[possible:]
        samples.append(Sample(token, logprob, top_ids, top_logprobs))
    return samples


def score_prompt(model: Model, ops: Ops[Any, Any], chunk: Chunk, hidden: Tensor, leader: bool) -> list[Sample]:
    """Score the prompt tokens after `chunk.scored`, given the chunk's outputs. Other ranks only lend their logits."""
    samples: list[Sample] = []
    sequence, scored = chunk.sequence, chunk.scored
    for offset in range(0, len(scored), PROMPT_SLICE_ROWS):
        positions = scored[offset : offset + PROMPT_SLICE_ROWS]
        logits = model.logits(hidden[offset : offset + len(positions)])
        if leader:
            ids = upload(np.array(sequence.tokens[positions.start + 1 : positions.stop + 1], np.int32), ops.device)
            samples += score(ops, logits, ids, [sequence.admit.scoring.prefill_top_n_tokens] * len(positions))
    return samples

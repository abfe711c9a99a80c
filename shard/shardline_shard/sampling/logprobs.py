"""Logprobs and alternatives, for generated tokens and prompt tokens alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_shard.execution.generation import Sample
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk
from shardline_shard.execution.transfer import Download, upload
from shardline_shard.ops.interface import LARGEST_LOGIT, Ops

# Logits for a whole prompt would dwarf every other tensor of a step.
PROMPT_SLICE_ROWS = 128


class ReportedLogits(NamedTuple):
    """The rows that report logits in place of logprobs, and those logits."""

    rows: Tensor
    values: Tensor
    """`[len(rows), vocabulary]`"""

    @classmethod
    def of(cls, logits: Tensor, temperatures: dict[int, float]) -> "ReportedLogits":
        """Copy some rows of `logits`, each divided by its temperature."""
        rows = upload(np.array(list(temperatures)), logits.device)
        divisors = upload(np.array(list(temperatures.values()), np.float32), logits.device)
        return cls(rows, (logits[rows] / divisors[:, None]).clamp_(-LARGEST_LOGIT, LARGEST_LOGIT))

    def write_over(self, logprobs: Tensor, ids: Tensor) -> None:
        """Both are `[all rows, n]`. A logprob that is not finite stays, since it marks a removed token or a failure."""
        own = logprobs[self.rows]
        own_ids = ids[self.rows].long().clamp(0, self.values.shape[1] - 1)  # Those of removed tokens mean nothing.
        logprobs[self.rows] = torch.where(own.isfinite(), self.values.gather(1, own_ids), own)


class PendingLogprobs:
    """Each row's token, logprob and top alternatives, on their way from the device. `samples` waits for them."""

    def __init__(
        self,
        ops: Ops,
        logits: Tensor,
        ids: Tensor,
        top_n: list[int],
        reported: Sequence[ReportedLogits] = (),
        with_ranks: bool = False,
    ) -> None:
        self.ids, self._top_n = ids, top_n
        most_alternatives = min(max(top_n), logits.shape[1])
        logprobs, top_ids, top_logprobs = ops.score(logits, ids, most_alternatives)
        for each in reported:
            each.write_over(logprobs[:, None], ids[:, None])
            each.write_over(top_logprobs, top_ids)
        fields = [ids, logprobs]
        if most_alternatives or with_ranks:
            fields += [top_ids, top_logprobs]
        if with_ranks:
            own_logits = logits.gather(1, ids.long()[:, None])
            fields.append((logits >= own_logits).sum(dim=1, dtype=torch.int32))
        self.download = Download(*fields)

    def samples(self) -> list[Sample]:
        samples = list(map(Sample, *self.download.result()))
        if any(self._top_n):
            for sample, wanted in zip(samples, self._top_n, strict=True):
                # Tokens that a filter or a mask removed are no alternatives.
                possible = sum(map(math.isfinite, sample.top_logprobs[:wanted]))
                sample.top_ids, sample.top_logprobs = sample.top_ids[:possible], sample.top_logprobs[:possible]
        return samples


def score_prompt(runner: Runner, chunk: Chunk, hidden: Tensor, leader: bool) -> list[Sample]:
    """Score the prompt tokens after `chunk.scored`, from its hidden states. Other ranks only help compute logits."""
    ops = runner.ops
    samples: list[Sample] = []
    sequence, scored, scoring = chunk.sequence, chunk.scored, chunk.sequence.admit.scoring
    for offset in range(0, len(scored), PROMPT_SLICE_ROWS):
        positions = scored[offset : offset + PROMPT_SLICE_ROWS]
        states = hidden[offset : offset + len(positions)]
        logits = runner.adapter_rows.logits(states, [(sequence.adapter_slot, len(states))])
        if leader:
            ids = upload(np.array(sequence.tokens[positions.start + 1 : positions.stop + 1], np.int32), ops.device)
            top_n = [scoring.prefill_top_n_tokens] * len(positions)
            reported = []
            if scoring.logits and not sequence.admit.sampling.log_softmax:
                reported.append(ReportedLogits(torch.arange(len(logits), device=ops.device), logits))
            samples += PendingLogprobs(ops, logits, ids, top_n, reported, scoring.prefill_ranks).samples()
    return samples

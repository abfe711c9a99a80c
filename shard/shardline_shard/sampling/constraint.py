"""Which tokens a sequence may choose: its grammar, its lists, n-gram bans and `min_new_tokens`, as one mask."""

from collections.abc import Sequence as Ids
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline_shard.execution.sequence import Sequence
from shardline_shard.sampling.grammar import Grammar
from shardline_shard.sampling.repeats import NGrams
from shardline_shard.sampling.workers import Workers

Mask = NDArray[np.int32]
"""One bit for each token, as in `SamplingRows.allowed`."""


def mask_words(vocabulary: int) -> int:
    return (vocabulary + 31) // 32


def to_mask(ids: Ids[int] | None, vocabulary: int) -> Mask:
    """Allow `ids`, or the whole vocabulary for None."""
    bits = np.zeros(mask_words(vocabulary) * 32, np.bool_)
    bits[slice(vocabulary) if ids is None else np.asarray(ids, np.int32)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class Masked(NamedTuple):
    rows: int
    """How many leading rows got a mask. The others follow a draft that cannot be accepted."""
    closed: bool = False
    """The last of those allowed nothing but the end."""
    error: str = ""


class Constraint:
    def __init__(self, sequence: Sequence, workers: Workers, vocabulary: int) -> None:
        constraint, limits = sequence.admit.constraint, sequence.admit.limits
        self._sequence, self._vocabulary = sequence, vocabulary
        self._min_new_tokens, self._ignore_eos = limits.min_new_tokens, limits.ignore_eos
        self._eos = to_mask(limits.eos_token_ids, vocabulary)
        self._only_eos = to_mask(limits.eos_token_ids[:1] or [0], vocabulary)
        self._listed = to_mask(constraint.allowed_token_ids or None, vocabulary)
        self._forced = {} if constraint.grammar else dict(constraint.forced_tokens)
        size = constraint.no_repeat_ngram_size
        self._ngrams = NGrams(size, sequence.tokens) if size else None
        self.grammar = Grammar(sequence, workers) if constraint.grammar else None

    @staticmethod
    def applies_to(sequence: Sequence) -> bool:
        return bool(sequence.admit.constraint.ByteSize() or sequence.admit.limits.min_new_tokens)

    def fill(self, masks: Mask, drafts: list[int]) -> Masked:
        """Write the mask for the next token, and for the one after each draft. The grammar's must have arrived.

        A row that allows nothing else allows the first EOS, so an empty mask never reaches a softmax.
        """
        may_end = [False] * len(masks)
        masks[:] = self._listed
        if self.grammar is not None and (found := self.grammar.masks) is not None:
            if found.error:
                return Masked(0, error=f"the grammar is too complex to go on, or cannot be used: {found.error}")
            may_end = found.may_end[: len(masks)]
            for mask, allowed in zip(masks, found.rows, strict=False):
                mask &= np.frombuffer(allowed, np.int32)
        if self._ngrams is not None:
            self._ban_repeats(self._ngrams, masks, drafts)
        for row, (mask, accepting) in enumerate(zip(masks, may_end, strict=False)):
            index = self._sequence.generated + row
            if index in self._forced:
                mask[:] = to_mask([self._forced[index]], self._vocabulary)
                continue
            if index < self._min_new_tokens:
                mask &= ~self._eos
                accepting = False
            if not mask.any():
                masks[row:] = self._only_eos
                return Masked(row + 1, closed=True)
            if accepting and not self._ignore_eos:
                mask |= self._eos & self._listed
        return Masked(len(may_end))

    def _ban_repeats(self, ngrams: NGrams, masks: Mask, drafts: list[int]) -> None:
        for token in self._sequence.tokens[len(ngrams) :]:
            ngrams.push(token)
        for row, mask in enumerate(masks):
            if row:
                ngrams.push(drafts[row - 1])
            if banned := ngrams.banned():
                mask &= ~to_mask(banned, self._vocabulary)
        for _ in masks[1:]:
            ngrams.pop()

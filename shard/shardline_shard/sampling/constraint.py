"""Which tokens a sequence may choose: its grammar, `allowed_token_ids` and `min_new_tokens`, as one mask."""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import cached_property
from itertools import takewhile

import numpy as np

from shardline_shard.execution.sequence import Sequence
from shardline_shard.sampling.grammar import Grammar, GrammarCompiler, Mask


def mask_words(vocabulary: int) -> int:
    return (vocabulary + 31) // 32


def to_mask(ids: Iterable[int] | None, vocabulary: int) -> Mask:
    """Allow `ids`, or the whole vocabulary for None."""
    bits = np.zeros(mask_words(vocabulary) * 32, np.bool_)
    bits[slice(vocabulary) if ids is None else list(ids)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class Constraint:
    def __init__(self, sequence: Sequence, compiler: GrammarCompiler, vocabulary: int) -> None:
        constraint, limits = sequence.admit.constraint, sequence.admit.limits
        self._compiler, self._vocabulary = compiler, vocabulary
        self._min_new_tokens, self._ignore_eos = limits.min_new_tokens, limits.ignore_eos
        self._eos = to_mask(limits.eos_token_ids, vocabulary)
        self._only_eos = to_mask(limits.eos_token_ids[:1] or [0], vocabulary)
        self._listed = to_mask(constraint.allowed_token_ids or None, vocabulary)
        self.compiling: Future[Grammar] | None = None
        if constraint.grammar:
            self.compiling = compiler.start(constraint.grammar, sequence.tokens[sequence.prompt_length :])

    @staticmethod
    def applies_to(sequence: Sequence) -> bool:
        admit = sequence.admit
        return bool(admit.constraint.grammar or admit.constraint.allowed_token_ids or admit.limits.min_new_tokens)

    @cached_property
    def _grammar(self) -> Grammar | None:
        return None if self.compiling is None else self.compiling.result()

    @cached_property
    def _text(self) -> Mask:
        """The listed tokens without llguidance's own idea of EOS, which need not be the request's."""
        return self._listed & ~to_mask(self._compiler.tokenizer.eos_tokens, self._vocabulary)

    def trim(self, drafts: list[int]) -> list[int]:
        """Drop the drafts from the first that the grammar refuses."""
        if self._grammar is None:
            return drafts
        # llguidance takes its own EOS once a grammar is complete, but does not count it when rolling back.
        eos = self._compiler.tokenizer.eos_tokens
        drafts = list(takewhile(lambda token: token not in eos, drafts))
        return drafts[: self._grammar.count_valid(drafts)]

    def advance(self, tokens: list[int]) -> None:
        if self._grammar is not None:
            self._grammar.advance(tokens)

    def fill(self, masks: Mask, generated: int, drafts: list[int]) -> list[bool]:
        """Write a mask for each row. Return, for the leading rows that got one, whether it forces the end.

        A row that allows nothing else allows the first EOS, so an empty mask never reaches a softmax.
        """
        if self._grammar is None:
            masks[:] = self._listed
            may_end = [False] * len(masks)
        else:
            may_end = self._grammar.fill(masks, drafts)
            masks &= self._text
        forced = []
        for index, (mask, accepting) in enumerate(zip(masks, may_end, strict=False)):
            if generated + index < self._min_new_tokens:
                mask &= ~self._eos
                accepting = False
            forced.append(not mask.any())
            if forced[-1]:
                mask[:] = self._only_eos
            elif accepting and not self._ignore_eos:
                mask |= self._eos & self._listed
        masks[len(forced) :] = self._only_eos
        return forced

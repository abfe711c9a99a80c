"""llguidance matchers: compiled beside the steps, and asked for a mask at every row."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from shardline_common.vocabulary import grammar_tokenizer

Mask = NDArray[np.int32]
"""One bit for each token, as in `SamplingRows.allowed`."""


class GrammarError(Exception):
    """The grammar is invalid, or a mask took more work than llguidance allows."""


class Grammar:
    """One sequence's place in its grammar."""

    def __init__(self, start: LLMatcher, tokens: Iterable[int]) -> None:
        self._start = start
        self._tokens = list(tokens)
        self._restart()
        self._check()

    def _restart(self) -> None:
        self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(self._tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error().split("\n")[0])

    def count_valid(self, drafts: list[int]) -> int:
        return self._matcher.validate_tokens(drafts)

    def advance(self, tokens: list[int]) -> None:
        self._tokens += tokens
        self._matcher.consume_tokens(tokens)

    def fill(self, masks: Mask, drafts: list[int]) -> list[bool]:
        """Write the mask for the next token, then the mask after each draft. Return whether each state may end.

        The result is shorter than `masks` if a state that only drafts lead to is beyond the work limit.
        """
        matcher, may_end = self._matcher, []
        for index, mask in enumerate(masks):
            if index:
                matcher.consume_token(drafts[index - 1])
            accepting = matcher.is_accepting()
            matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if matcher.is_error():
                break
            may_end.append(accepting)
        else:
            if drafts:
                matcher.rollback(len(drafts))
            return may_end

        # A dead end, where the vocabulary has no token that fits, is an error to llguidance and an empty mask to us.
        if "NoExtension" in matcher.get_error():
            masks[len(may_end)] = 0
            may_end.append(accepting)
        elif not may_end:
            self._check()
        self._restart()  # a matcher never leaves an error
        return may_end


class GrammarCompiler:
    """Compiles on other threads, where llguidance runs without the GIL, so that no step waits for it."""

    def __init__(self, tokenizer_path: str, vocab_size: int) -> None:
        self._tokenizer_path, self._vocab_size = tokenizer_path, vocab_size
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="grammar")
        self._compiled = lru_cache(maxsize=32)(self._compile)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._tokenizer_path, self._vocab_size)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        # The first mask builds much of the lexer, which every copy then inherits.
        warm = matcher.deep_copy()
        warm.compute_bitmask()
        return matcher if warm.is_stopped() else warm

    def start(self, grammar: str, generated: Iterable[int]) -> Future[Grammar]:
        return self._threads.submit(lambda: Grammar(self._compiled(grammar), generated))

"""The processes in which llguidance's matchers run, and their messages. Nothing here imports torch.

The first process reads the tokenizer, and then forks a worker for each socket that it is handed. A worker follows one
sequence at a time, within a budget. Past it the worker dies, which ends that sequence and no other.
"""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shardline_common.masks import compute_mask
from shardline_common.process.budget import GRAMMAR_STACK_BYTES, data_bytes, limit_memory, limit_time, run_limited
from shardline_common.vocabulary import grammar_tokenizer
from shardline_shard.sampling.messages import Budget, Hello, Masks, Question, Start


class Follower:
    """One sequence's place in its grammar."""

    def __init__(self, tokenizer: LLTokenizer, matcher: LLMatcher, prefix: str) -> None:
        self._tokenizer, self._matcher = tokenizer, matcher
        # llguidance's own idea of EOS need not be the request's.
        self._own_eos = tokenizer.eos_tokens
        tokens = tokenizer.greedy_tokenize(prefix)
        if tokens and matcher.validate_tokens(tokens) == len(tokens):
            matcher.consume_tokens(tokens)

    def answer(self, question: Question) -> Masks:
        for token in question.tokens:
            # As a mask would have. `max_tokens` counts forced bytes by when they were found.
            if self._tokenizer.is_canonical:
                self._matcher.compute_ff_bytes()
            self._matcher.consume_token(token)
        masks = Masks([], [])
        self._add_mask(self._matcher, masks)
        # A copy, since llguidance cannot roll back every grammar, and keeps its last mask when it does.
        ahead = self._matcher.deep_copy() if question.drafts else self._matcher
        for draft in question.drafts:
            if masks.error or not masks.rows[-1][draft // 8] >> draft % 8 & 1:
                break
            ahead.consume_token(draft)
            self._add_mask(ahead, masks)
        return masks

    def _add_mask(self, matcher: LLMatcher, masks: Masks) -> None:
        may_end = matcher.is_accepting()
        mask = bytearray(compute_mask(matcher, self._tokenizer))
        for token in self._own_eos:
            mask[token // 8] &= ~(1 << token % 8)
        masks.rows.append(mask)
        masks.may_end.append(may_end)
        # A dead end, where the vocabulary has no token that fits, is an error to llguidance and an empty mask to us.
        if matcher.is_error() and "NoExtension" not in matcher.get_error():
            masks.error = matcher.get_error().split("\n")[0]


class Worker:
    def __init__(self, connection: Connection, tokenizer: LLTokenizer, budget: Budget) -> None:
        self._connection, self._tokenizer, self._budget = connection, tokenizer, budget
        self._compiled: dict[str, LLMatcher] = {}
        """The last grammar. Copies of a matcher share its lexer, which is built as it is used."""
        self._allowance = 0.0

    def serve(self) -> None:
        self._connection.send(Hello(os.getpid(), data_bytes()))
        limit_memory(self._budget.bytes)
        while True:
            message = self._connection.recv()
            if isinstance(message, Start):
                self._allowance = self._budget.seconds
                with limit_time(self._allowance):
                    follower = Follower(self._tokenizer, self._compile(message.grammar), message.prefix)
            else:
                self._connection.send(self._answer(follower, message))

    def _compile(self, grammar: str) -> LLMatcher:
        if grammar not in self._compiled:
            self._compiled.clear()
            limits = LLParserLimits(step_max_items=self._budget.items, verbose_errors=False)
            self._compiled[grammar] = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        return self._compiled[grammar].deep_copy()

    def _answer(self, follower: Follower, question: Question) -> Masks:
        # The thread's clock, since the process's moves only in ticks while a timer is set.
        budget, started = self._budget, time.thread_time()
        self._allowance = min(self._allowance + budget.token_seconds * len(question.tokens), budget.seconds)
        with limit_time(self._allowance):
            masks = follower.answer(question)
        masks.seconds = time.thread_time() - started
        self._allowance -= masks.seconds
        return masks


def fork_workers(control: socket.socket, tokenizer: LLTokenizer, budget: Budget) -> None:
    """Until the shard is gone."""
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as connection, suppress(OSError):  # Without a worker, its sequence fails.
            if os.fork() == 0:
                try:
                    control.close()
                    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust's last words are no log line
                    Worker(connection, tokenizer, budget).serve()
                finally:
                    os._exit(0)


def main(tokenizer_path: str, vocab_size: str, budget: str) -> None:
    tokenizer = grammar_tokenizer(tokenizer_path, int(vocab_size))
    control = socket.socket(fileno=sys.stdin.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that workers leave no zombies
    # Workers inherit the stack. It is larger than the router's checker has, so what compiled there compiles here.
    run_limited(lambda: fork_workers(control, tokenizer, Budget.parse(budget)), 2 * GRAMMAR_STACK_BYTES)


if __name__ == "__main__":
    main(*sys.argv[1:])

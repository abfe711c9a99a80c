"""The updates of one call, from the step loop to whoever serves the client."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from statistics import fmean
from types import TracebackType
from typing import Self

from shardline_common.identity import combined_digest
from shardline_router.core.errors import GenerationFailed
from shardline_router.core.request import Answer, Finish, Prompt, PromptToken, Request, Result, Token, Update
from shardline_router.service.lockstep import in_lockstep
from shardline_router.service.pacer import Pacer

MOST_UPDATES_AT_ONCE = 256
"""A reader that has fallen behind catches up in turns with everyone else."""


class Stream:
    """Use it in a `with` block: leaving the block cancels what is unfinished and gives back what the call holds.

    Iterating yields the updates that are ready, and raises GenerationFailed after the last if an answer failed.
    A wait can be cancelled and repeated without loss. The buffer is bounded by `max_new_tokens`.
    """

    def __init__(
        self, requests: Sequence[Request], prompts: Sequence[Prompt], pacer: Pacer, on_close: Callable[["Stream"], None]
    ) -> None:
        self.requests = requests
        self.prompts = prompts
        self.fingerprint = ""
        """The service's, combined with the contents of the call's adapter."""
        self.adapter_contents = ""
        self.finishes: list[Finish] = []
        """In the order in which the answers ended."""
        self.error: GenerationFailed | None = None
        self.lockstep = False
        """Set before iterating, to get updates that depend on the requests alone, one token at a time."""
        self._pacer = pacer
        self._on_close: Callable[[Stream], None] | None = on_close
        self._unfinished = sum(request.candidates for request in requests)
        self._ready: list[Update] = []
        # Only a request's first answer scores its prompt. Until it has, the updates of the others wait here.
        self._early: dict[int, list[Update]] = {
            index: [] for index, request in enumerate(requests) if request.reports_on_prompt
        }
        self._waiter: asyncio.Future[None] | None = None
        self._begun = False

    @property
    def complete(self) -> bool:
        return not self._unfinished

    def use_fingerprint(self, fingerprint: str) -> None:
        """Called again when the weights change. Answers that come from two sets of weights match no server's."""
        if self.adapter_contents:
            fingerprint = combined_digest([fingerprint, self.adapter_contents])
        if self._begun:
            fingerprint = combined_digest([self.fingerprint, fingerprint])
        self.fingerprint = fingerprint

    def deliver(self, update: Update) -> None:
        """Called by the step loop: queue an update, and wake the handler now or in the pacer's next round."""
        had_updates = bool(self._ready)
        if update.request not in self._early:
            self._ready.append(update)
        elif update.choice:
            self._early[update.request].append(update)
        else:
            self._ready += [update, *self._early.pop(update.request)]
        if update.finish:
            self.finishes.append(update.finish)
            self._unfinished -= 1
        if update.finish or not self._begun:  # A first and a last token never wait.
            self._begun = True
            self._wake()
        elif not had_updates:
            self._pacer.add(self._wake)

    def fail(self, error: GenerationFailed) -> None:
        self.error = self.error or error
        self._wake()

    def close(self) -> None:
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __aiter__(self) -> AsyncIterator[list[Update]]:
        if self.lockstep:
            return in_lockstep(self.__anext__, self.requests)
        return self

    async def __anext__(self) -> list[Update]:
        while not self._ready:
            if self.error:
                raise self.error
            if not self._unfinished:
                raise StopAsyncIteration
            await self._wait()
        if len(self._ready) > MOST_UPDATES_AT_ONCE:
            await asyncio.sleep(0)
        ready, self._ready = self._ready[:MOST_UPDATES_AT_ONCE], self._ready[MOST_UPDATES_AT_ONCE:]
        return ready

    async def results(self) -> list[Result]:
        """Wait for all the answers, in place of iterating. There is one result for each request."""
        tokens: dict[tuple[int, int], list[Token]] = defaultdict(list)
        prefills: dict[int, Sequence[PromptToken]] = {}
        finished: dict[tuple[int, int], Answer] = {}
        async for ready in self:
            for update in ready:
                key = update.request, update.choice
                tokens[key] += update.tokens
                prefill = prefills.setdefault(update.request, update.prefill)
                if update.finish:
                    finished[key] = Answer(tokens[key], prefill, update.finish)
        results = []
        for index, (request, prompt) in enumerate(zip(self.requests, self.prompts, strict=True)):
            if index and index % MOST_UPDATES_AT_ONCE == 0:
                await asyncio.sleep(0)
            answers = [finished[index, choice] for choice in range(request.candidates)]
            if len(answers) > request.n:
                answers.sort(key=lambda answer: -fmean([token.logprob for token in answer.tokens] or [0.0]))
            results.append(Result(prompt, answers[: request.n], answers[request.n :]))
        return results

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

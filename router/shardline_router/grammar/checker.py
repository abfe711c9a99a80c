"""Checking grammars and loosening schemas, before they reach a shard."""

import asyncio
import hashlib
import json
import signal
import sys
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardline_common.settings import RouterSettings
from shardline_router.core.errors import GenerationFailed
from shardline_router.grammar.lark import invalid, parse_schema

COMPILE_SECONDS = 3.0
CACHED_BYTES = 4 << 20
"""Of the questions whose verdicts are kept. An agent sends the same hundred tools with every turn."""
ENTRY_BYTES = 1024
"""What keeping a verdict costs besides."""

Verdict = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Loosened:
    schema: dict[str, Any]
    """In the normal form of `nodes`. It is shared between requests, and must not be changed."""
    unenforced: list[str]
    """The keywords that an answer may miss."""


class GrammarChecker:
    """Compiles grammars in child processes, which are started when first needed.

    A thread would not do: it cannot be stopped at a time limit, and a stack overflow in it would end the router.
    """

    def __init__(self, settings: RouterSettings, vocab_size: int) -> None:
        self._arguments = [settings.tokenizer_path, str(vocab_size), str(COMPILE_SECONDS)]
        self._max_bytes = settings.max_grammar_bytes
        self._turns = asyncio.Semaphore(settings.validation_workers)
        self._idle: list[asyncio.subprocess.Process] = []
        self._verdicts: OrderedDict[tuple[bytes, int], asyncio.Task[Verdict]] = OrderedDict()
        """By the digest and the cost of their questions."""
        self._running: set[asyncio.Task[Verdict]] = set()

    async def check(self, grammar: str) -> list[str]:
        """Raise InvalidRequest unless the grammar compiles. Return the schema keywords that it does not enforce."""
        verdict = await self._verdict(grammar=grammar)
        if verdict["error"]:
            raise invalid(verdict["error"])
        return list(verdict["unenforced"])

    async def loosen(self, schema: Mapping[str, Any] | bool | str, *, forgiving: bool) -> Loosened:
        """Return the strictest schema that compiles. A wrong one raises InvalidRequest, unless `forgiving`.

        Tools are forgiven, since their users seldom wrote them. At worst, one takes any object.
        """
        try:
            text = json.dumps(parse_schema(schema), allow_nan=forgiving, ensure_ascii=False, separators=(",", ":"))
        except (ValueError, RecursionError) as error:
            raise invalid(f"the schema is not JSON: {error}") from None
        for coarse in (False, True):
            verdict = await self._verdict(schema=text, max_bytes=self._max_bytes, forgiving=forgiving, coarse=coarse)
            if not verdict["error"]:
                return Loosened(verdict["schema"], verdict["unenforced"])
            if not forgiving:
                raise invalid(verdict["error"])
        return Loosened({"type": "object"}, ["properties"])

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        while self._idle:
            await _end(self._idle.pop())

    async def _verdict(self, **question: object) -> Verdict:
        line = json.dumps(question).encode() + b"\n"
        key = hashlib.blake2b(line).digest(), len(line) + ENTRY_BYTES
        if key not in self._verdicts:
            await self._start(key, line)
        self._verdicts.move_to_end(key)
        return await asyncio.shield(self._verdicts[key])  # Other requests may be waiting for the same.

    async def _start(self, key: tuple[bytes, int], line: bytes) -> None:
        # The caller waits for the turn itself, so that a client that leaves takes its work out of the queue.
        await self._turns.acquire()
        if key in self._verdicts:
            self._turns.release()
            return
        kept = sum(cost for _, cost in self._verdicts)
        while kept > CACHED_BYTES:
            (_, cost), _ = self._verdicts.popitem(last=False)
            kept -= cost
        task = self._verdicts[key] = asyncio.create_task(self._compile(key, line))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: self._turns.release())

    async def _compile(self, key: tuple[bytes, int], line: bytes) -> Verdict:
        try:
            return await self._ask(await self._worker(), line)
        except BaseException:
            self._verdicts.pop(key, None)  # That was no verdict on the grammar.
            raise

    async def _worker(self) -> asyncio.subprocess.Process:
        while self._idle:
            if (worker := self._idle.pop()).returncode is None:
                return worker
        command = [sys.executable, "-P", "-m", "shardline_router.grammar.worker", *self._arguments]
        pipe = asyncio.subprocess.PIPE
        # In a session of its own, so that a Ctrl-C, which the router answers by draining, does not reach it.
        return await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, limit=sys.maxsize, start_new_session=True
        )

    async def _ask(self, worker: asyncio.subprocess.Process, question: bytes) -> Verdict:
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(question)
            line = await worker.stdout.readline()
        except BaseException:
            await _end(worker)
            raise
        if line:
            self._idle.append(worker)
            return dict(json.loads(line))
        status = await worker.wait()
        if status == -signal.SIGPROF:
            return {"error": f"compiling it takes more than {COMPILE_SECONDS:g} s"}
        if status in (-signal.SIGABRT, -signal.SIGSEGV):
            return {"error": "it is too large or too deeply nested to compile"}
        raise GenerationFailed(f"the grammar compiler ended with status {status}")


async def _end(worker: asyncio.subprocess.Process) -> None:
    if worker.returncode is None:
        worker.kill()
    await worker.communicate()

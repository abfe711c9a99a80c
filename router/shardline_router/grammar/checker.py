"""Constraints as llguidance grammars, checked before they reach a shard."""

import asyncio
import json
import re
import signal
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import llguidance

from shardline_common.settings import RouterSettings
from shardline_router.core.errors import GenerationFailed, InvalidRequest
from shardline_router.core.request import Choices, Grammar, JsonSchema, Lark, Regex

COMPILE_SECONDS = 3.0
"""Of processor time, so that a busy machine refuses no more than an idle one."""
CACHED_GRAMMARS = 128
JSON_OPTIONS = {
    # Enough for a line break and deep indentation, too little for a small model to spend its budget on blanks.
    "whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,16}",
    # Ordinary pydantic fields use keywords that llguidance lacks. They are reported, not refused.
    "lenient": True,
}


def lark_expression(grammar: Grammar) -> str:
    """The right-hand side of a Lark rule for `grammar`."""
    match grammar:
        case Regex(pattern):
            return f"/{llguidance.regex_to_lark(pattern, '')}/" if pattern else '""'
        case JsonSchema(schema):
            return f"%json {_schema_text(schema)}"
        case Choices(options):
            if not options:
                raise _invalid("the list of choices is empty")
            return f"({' | '.join(json.dumps(option, ensure_ascii=False) for option in options)})"
        case Lark(text):
            return f"%lark {{\n{text}\n}}"


def to_llguidance(grammar: Grammar, max_bytes: int) -> str:
    """The text for `Constraint.grammar`."""
    source = grammar.text if isinstance(grammar, Lark) else f"start: {lark_expression(grammar)}"
    size = len(source.encode(errors="replace"))
    if size > max_bytes:
        raise _invalid(f"it has {size} bytes, and the limit is {max_bytes}")
    # Wrapped, because llguidance would take Lark text that begins with a brace for its own JSON format.
    return json.dumps({"grammars": [{"lark_grammar": source}]})


def _schema_text(schema: Mapping[str, Any] | bool | str) -> str:
    try:
        value = json.loads(schema) if isinstance(schema, str) else schema
        if value is False:
            raise _invalid("the schema `false` allows nothing")
        if not isinstance(value, Mapping | bool):
            raise _invalid("a JSON schema must be an object")
        keywords = {} if isinstance(value, bool) else dict(value)
        own = keywords.get("x-guidance")
        keywords["x-guidance"] = JSON_OPTIONS | (own if isinstance(own, dict) else {})
        return json.dumps(keywords, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (ValueError, RecursionError) as error:
        raise _invalid(f"the schema is not JSON: {error}") from None


def _invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"grammar is not valid: {problem}", "grammar")


def _unenforced_keywords(warnings: Iterable[str]) -> list[str]:
    keywords = []
    for warning in warnings:
        if warning.startswith("Unimplemented keys"):
            keywords += re.findall(r'"([$\w]+)"', warning)
        elif warning.startswith("Unknown format"):
            keywords.append("format")
        elif warning.startswith("min/maxProperties"):
            keywords += ["minProperties", "maxProperties"]
        elif match := re.match(r"[a-z]+[A-Z]\w+", warning, re.ASCII):
            keywords.append(match[0])
    return sorted(set(keywords))


class GrammarChecker:
    """Compiles grammars in child processes, which are started when first needed.

    A thread would not do: it cannot be stopped at a time limit, and a stack overflow in it would end the router.
    """

    def __init__(self, settings: RouterSettings, vocab_size: int) -> None:
        self._arguments = [settings.tokenizer_path, str(vocab_size), str(COMPILE_SECONDS)]
        self._turns = asyncio.Semaphore(settings.validation_workers)
        self._idle: list[asyncio.subprocess.Process] = []
        self._verdicts: OrderedDict[str, asyncio.Task[dict[str, Any]]] = OrderedDict()
        self._running: set[asyncio.Task[dict[str, Any]]] = set()

    async def check(self, grammar: str) -> list[str]:
        """Raise InvalidRequest unless the grammar compiles. Return the schema keywords that it does not enforce."""
        if grammar not in self._verdicts:
            await self._start(grammar)
        self._verdicts.move_to_end(grammar)
        verdict = await asyncio.shield(self._verdicts[grammar])  # Other requests may be waiting for the same.
        if verdict["error"]:
            raise _invalid(verdict["error"])
        return _unenforced_keywords(verdict["warnings"])

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        while self._idle:
            await _end(self._idle.pop())

    async def _start(self, grammar: str) -> None:
        # The caller waits for the turn itself, so that a client that leaves takes its work out of the queue.
        await self._turns.acquire()
        if grammar in self._verdicts:
            self._turns.release()
            return
        task = self._verdicts[grammar] = asyncio.create_task(self._compile(grammar))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: self._turns.release())
        if len(self._verdicts) > CACHED_GRAMMARS:
            self._verdicts.popitem(last=False)

    async def _compile(self, grammar: str) -> dict[str, Any]:
        try:
            return await self._ask(await self._worker(), grammar)
        except BaseException:
            self._verdicts.pop(grammar, None)  # That was no verdict on the grammar.
            raise

    async def _worker(self) -> asyncio.subprocess.Process:
        while self._idle:
            if (worker := self._idle.pop()).returncode is None:
                return worker
        command = [sys.executable, "-P", "-m", "shardline_router.grammar.worker", *self._arguments]
        pipe = asyncio.subprocess.PIPE
        # In a session of its own, so that a Ctrl-C, which the router answers by draining, does not reach it.
        return await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, start_new_session=True)

    async def _ask(self, worker: asyncio.subprocess.Process, grammar: str) -> dict[str, Any]:
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(grammar.encode() + b"\n")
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

"""What surrounds the choices of a reply or a stream: its id, the model's name and the usage."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from importlib.metadata import version
from typing import Any

from aiohttp import web

from shardline_router.core.request import Finish, FinishReason, Prompt, Request, Result, Update
from shardline_router.dialects.openai.bodies import StreamOptions
from shardline_router.http.call import Call
from shardline_router.http.sse import event
from shardline_router.service.stream import Stream

Choice = dict[str, Any]

DONE = b"data: [DONE]\n\n"
FINGERPRINT = f"shardline-{version('shardline')}"


def finish_reason(finish: Finish) -> str:
    return "length" if finish.reason is FinishReason.LENGTH else "stop"


class Envelope:
    def __init__(self, call: Call, requests: Sequence[Request], *, id_prefix: str, kind: str) -> None:
        self._call = call
        self._requests = requests
        self._fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": requests[0].adapter_id or call.settings.model_id,
            "system_fingerprint": FINGERPRINT,
        }

    def reply(self, results: Sequence[Result], choices: Sequence[Choice]) -> web.Response:
        usage = _Usage([result.prompt for result in results])
        for position, result in enumerate(results):
            for answer in (*result.answers, *result.discarded):
                usage.add(position, answer.finish.generated_tokens, answer.finish)
        return self._call.json({**self._fields, "choices": choices, "usage": usage.report()})

    async def stream(self, options: StreamOptions, choices: Callable[[Update], list[Choice]]) -> web.StreamResponse:
        """Run the requests, and send a chunk for each choice that `choices` makes of an update."""
        with await self._call.submit(self._requests) as stream:
            return await self._call.stream(self._chunks(stream, options, choices), epilogue=DONE)

    async def _chunks(
        self, stream: Stream, options: StreamOptions, choices: Callable[[Update], list[Choice]]
    ) -> AsyncIterator[bytes]:
        usage = _Usage(stream.prompts)
        async for updates in stream:
            chunks = []
            for update in updates:
                usage.add(update.request, len(update.tokens), update.finish)
                so_far = usage.report() if options.continuous_usage_stats else None
                chunks += [event({**self._fields, "choices": [choice], "usage": so_far}) for choice in choices(update)]
            yield b"".join(chunks)
        if options.include_usage:
            yield event({**self._fields, "choices": [], "usage": usage.report()})


class _Usage:
    """A prompt counts once, however many choices it has."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self._completion_tokens = 0
        self._cached: dict[int, int] = {}

    def add(self, request: int, tokens: int, finish: Finish | None) -> None:
        self._completion_tokens += tokens
        if finish is not None:
            # Later choices find in the cache what the first one computed, which does not count as a hit.
            self._cached[request] = min(finish.cached_tokens, self._cached.get(request, finish.cached_tokens))

    def report(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }

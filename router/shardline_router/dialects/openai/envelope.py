"""What surrounds the choices of a reply or a stream: its id, the model's name and the usage."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from aiohttp import web

from shardline_router.core.request import Answer, Finish, FinishReason, Prompt, Request, Result, Update
from shardline_router.dialects.openai.bodies import GenerationBody
from shardline_router.dialects.openai.logprobs import prompt_logprobs
from shardline_router.http.call import Call
from shardline_router.http.sse import event
from shardline_router.service.stream import Stream

Choice = dict[str, Any]

DONE = b"data: [DONE]\n\n"
FINGERPRINT = f"shardline-{version('shardline')}"


def finish_reason(finish: Finish) -> str:
    return "length" if finish.reason is FinishReason.LENGTH else "stop"


class Envelope:
    """vLLM's fields about the prompt go in a completion's choices, and beside a chat's."""

    def __init__(
        self, call: Call, body: GenerationBody, requests: Sequence[Request], *, id_prefix: str, kind: str
    ) -> None:
        self._call = call
        self._body = body
        self._requests = requests
        self._is_chat = kind.startswith("chat")
        self._fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": requests[0].adapter_id or call.settings.model_names[0],
            "system_fingerprint": FINGERPRINT,
        }

    async def reply(self, write: Callable[[int, int, Answer], Choice]) -> web.Response:
        """Run the requests. `write` makes a choice of an answer, given the positions of its request and of itself."""
        results = await self._call.generate(self._requests)
        return self._call.json(await self._call.write(lambda: self._whole(results, write)))

    async def stream(self, write: Callable[[Update], list[Choice]]) -> web.StreamResponse:
        """Run the requests, and send a chunk for each choice that `write` makes of an update."""
        with await self._call.submit(self._requests) as stream:
            return await self._call.stream(self._chunks(stream, write), epilogue=DONE)

    def _whole(self, results: Sequence[Result], write: Callable[[int, int, Answer], Choice]) -> dict[str, Any]:
        usage = _Usage([result.prompt for result in results])
        choices: list[Choice] = []
        reply: dict[str, Any] = {**self._fields, "choices": choices}
        for position, result in enumerate(results):
            about_prompt: dict[str, Any] = {}
            if self._body.return_token_ids:
                about_prompt["prompt_token_ids"] = list(result.prompt.token_ids)
            if self._body.prompt_logprobs is not None:
                about_prompt["prompt_logprobs"] = prompt_logprobs(result.answers[0].prefill, self._body.prompt_logprobs)
            for index, answer in enumerate(result.answers):
                choices.append(choice := write(position, index, answer))
                if self._body.return_token_ids:
                    choice["token_ids"] = [token.id for token in answer.tokens]
                (reply if self._is_chat else choice).update(about_prompt)
            for answer in (*result.answers, *result.discarded):
                usage.add(position, answer.finish.generated_tokens, answer.finish)
        return reply | {"usage": usage.report()}

    async def _chunks(self, stream: Stream, write: Callable[[Update], list[Choice]]) -> AsyncIterator[bytes]:
        options, usage = self._body.stream_options, _Usage(stream.prompts)
        unsent_ids: dict[tuple[int, int], list[int]] = {}
        begun: set[tuple[int, int]] = set()

        def add_ids(update: Update, chunks: Sequence[dict[str, Any]]) -> None:
            # Tokens whose text is held back get no chunk, so their ids go with the next.
            key = update.request, update.choice
            unsent_ids.setdefault(key, []).extend(token.id for token in update.tokens)
            if not chunks:
                return
            chunks[-1]["choices"][0]["token_ids"] = unsent_ids.pop(key)
            if key not in begun:
                begun.add(key)
                holder = chunks[0] if self._is_chat else chunks[0]["choices"][0]
                holder["prompt_token_ids"] = list(stream.prompts[update.request].token_ids)

        def events(updates: Sequence[Update]) -> bytes:
            written: list[bytes] = []
            for update in updates:
                usage.add(update.request, len(update.tokens), update.finish)
                so_far = usage.report() if options.continuous_usage_stats else None
                chunks = [{**self._fields, "choices": [choice], "usage": so_far} for choice in write(update)]
                if self._body.return_token_ids:
                    add_ids(update, chunks)
                written += map(event, chunks)
            return b"".join(written)

        async for updates in stream:
            yield await self._call.write(partial(events, updates), updates)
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

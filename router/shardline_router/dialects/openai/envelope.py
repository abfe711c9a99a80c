"""What surrounds the choices of a reply or a stream: its id, the model's name and the usage."""

import base64
import io
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Generic, Literal, TypeVar

import numpy as np
from aiohttp import web

from shardline_router.core.request import Answer, Finish, FinishReason, PredictionUsage, Prompt, Request, Result, Update
from shardline_router.dialects.openai.bodies import GenerationBody
from shardline_router.dialects.openai.logprobs import prompt_logprobs
from shardline_router.dialects.openai.replies import (
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    Choice,
    Completion,
    CompletionChoice,
    CompletionChunk,
    Header,
    PromptFields,
    Usage,
    VersionSpan,
)
from shardline_router.dialects.openai.versions import extend_spans
from shardline_router.dialects.turns import served_name
from shardline_router.http.call import Call
from shardline_router.http.encoding import JsonObject
from shardline_router.http.sse import event
from shardline_router.service.stream import Stream

_WholeChoice = TypeVar("_WholeChoice", bound=Choice)
_ChunkChoice = TypeVar("_ChunkChoice", bound=Choice)

DONE = b"data: [DONE]\n\n"


def finish_reason(finish: Finish) -> Literal["stop", "length", "abort"]:
    if finish.reason is FinishReason.ABORT:
        return "abort"
    return "length" if finish.reason is FinishReason.LENGTH else "stop"


def _add_routes(choice: Choice, finish: Finish) -> None:
    if finish.routes is not None:
        file = io.BytesIO()
        np.save(file, finish.routes.to_array())
        choice["routed_experts"] = base64.b64encode(file.getbuffer()).decode()


class Envelope(ABC, Generic[_WholeChoice, _ChunkChoice]):
    """Runs the requests of one call, and wraps the choices that a writer makes of their answers."""

    _ID_PREFIX: str

    def __init__(self, call: Call, body: GenerationBody, requests: Sequence[Request]) -> None:
        self._call = call
        self._body = body
        self._requests = requests
        self._header: Header = {
            "id": f"{self._ID_PREFIX}-{call.origin.unique('reply')}",
            "created": call.origin.created,
            "model": served_name(call, requests[0]),
            "system_fingerprint": "",  # known once the requests are queued
        }

    async def reply(self, write: Callable[[int, int, Answer], _WholeChoice]) -> web.Response:
        """`write` makes a choice of an answer, given the positions of its request and of itself."""
        results = await self._call.generate(self._requests)
        self._header["system_fingerprint"] = self._call.fingerprint
        return self._call.json(await self._call.write(lambda: self._write_results(results, write)))

    async def stream(self, write: Callable[[Update], list[_ChunkChoice]]) -> web.StreamResponse:
        """Send a chunk for each choice that `write` makes of an update."""
        with await self._call.submit(self._requests) as stream:
            return await self._call.stream(self._write_stream(stream, write), epilogue=DONE)

    @abstractmethod
    def _whole(self, choices: list[_WholeChoice], prompts: Sequence[PromptFields], usage: Usage) -> JsonObject:
        """`prompts` has an entry for each choice."""

    @abstractmethod
    def _chunk(self, choices: list[_ChunkChoice], prompt: PromptFields, usage: Usage | None) -> JsonObject: ...

    def _write_results(
        self, results: Sequence[Result], write: Callable[[int, int, Answer], _WholeChoice]
    ) -> JsonObject:
        usage = _UsageCounter([result.prompt for result in results])
        choices, prompts = [], []
        for position, result in enumerate(results):
            prompt = self._prompt_fields(result)
            for index, answer in enumerate(result.answers):
                choice = write(position, index, answer)
                if self._body.return_token_ids:
                    choice["token_ids"] = [token.id for token in answer.tokens]
                if self._call.settings.enable_training_api:
                    choice["weight_versions"] = extend_spans([], answer.tokens)
                _add_routes(choice, answer.finish)
                choices.append(choice)
                prompts.append(prompt)
            for answer in (*result.answers, *result.discarded):
                usage.add(position, answer.finish.generated_tokens, answer.finish)
        return self._whole(choices, prompts, usage.report())

    def _prompt_fields(self, result: Result) -> PromptFields:
        fields: PromptFields = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = list(result.prompt.token_ids)
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(result.answers[0].prefill, self._body.prompt_logprobs)
        return fields

    async def _write_stream(
        self, stream: Stream, write: Callable[[Update], list[_ChunkChoice]]
    ) -> AsyncIterator[bytes]:
        options = self._body.stream_options
        usage = _UsageCounter(stream.prompts)
        token_ids = _StreamedTokenIds(stream.prompts)
        versions: dict[tuple[int, int], list[VersionSpan]] = {}

        def events(updates: Sequence[Update]) -> bytes:
            written = []
            for update in updates:
                usage.add(update.request, len(update.tokens), update.finish)
                so_far = usage.report() if options.continuous_usage_stats else None
                choices = write(update)
                if self._call.settings.enable_training_api:
                    spans = extend_spans(versions.setdefault((update.request, update.choice), []), update.tokens)
                    if update.finish:
                        choices[-1]["weight_versions"] = spans
                if update.finish:
                    _add_routes(choices[-1], update.finish)
                prompt: PromptFields = {}
                if self._body.return_token_ids:
                    prompt = token_ids.attach(update, choices)
                for choice in choices:
                    written.append(event(self._chunk([choice], prompt, so_far)))
                    prompt = {}
            return b"".join(written)

        async for updates in stream:
            self._header["system_fingerprint"] = stream.fingerprint
            yield await self._call.write(partial(events, updates), updates)
        if options.include_usage:
            yield event(self._chunk([], {}, usage.report()))


class ChatEnvelope(Envelope[ChatChoice, ChatChunkChoice]):
    """A chat has one prompt, whose fields go beside the choices."""

    _ID_PREFIX = "chatcmpl"

    def _whole(self, choices: list[ChatChoice], prompts: Sequence[PromptFields], usage: Usage) -> ChatCompletion:
        return {**self._header, "object": "chat.completion", "choices": choices, **prompts[0], "usage": usage}

    def _chunk(self, choices: list[ChatChunkChoice], prompt: PromptFields, usage: Usage | None) -> ChatCompletionChunk:
        return {**self._header, "object": "chat.completion.chunk", "choices": choices, "usage": usage, **prompt}


class CompletionEnvelope(Envelope[CompletionChoice, CompletionChoice]):
    """A completion may have several prompts, so their fields go in the choices."""

    _ID_PREFIX = "cmpl"

    def _whole(self, choices: list[CompletionChoice], prompts: Sequence[PromptFields], usage: Usage) -> Completion:
        choices = [{**choice, **prompt} for choice, prompt in zip(choices, prompts, strict=True)]
        return {**self._header, "object": "text_completion", "choices": choices, "usage": usage}

    def _chunk(self, choices: list[CompletionChoice], prompt: PromptFields, usage: Usage | None) -> CompletionChunk:
        if prompt:
            choices = [{**choice, **prompt} for choice in choices]
        return {**self._header, "object": "text_completion", "choices": choices, "usage": usage}


class _StreamedTokenIds:
    """For `return_token_ids`. Tokens whose text is held back get no chunk, so their ids go with the next one."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._prompts = prompts
        # Both are by the positions of a request and of its choice.
        self._unsent: dict[tuple[int, int], list[int]] = {}
        self._begun: set[tuple[int, int]] = set()

    def attach(self, update: Update, choices: Sequence[Choice]) -> PromptFields:
        """Put the ids into the last of an update's choices. Return the prompt's ids the first time."""
        key = update.request, update.choice
        self._unsent.setdefault(key, []).extend(token.id for token in update.tokens)
        if not choices:
            return {}
        choices[-1]["token_ids"] = self._unsent.pop(key)
        if key in self._begun:
            return {}
        self._begun.add(key)
        return {"prompt_token_ids": list(self._prompts[update.request].token_ids)}


class _UsageCounter:
    """A prompt counts once, however many choices it has."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self._completion_tokens = 0
        self._cached: dict[int, int] = {}
        self._predictions: list[PredictionUsage] = []

    def add(self, request: int, tokens: int, finish: Finish | None) -> None:
        self._completion_tokens += tokens
        if finish is not None:
            # Later choices find in the cache what the first one computed, which does not count as a hit.
            self._cached[request] = min(finish.cached_tokens, self._cached.get(request, finish.cached_tokens))
            if finish.prediction:
                self._predictions.append(finish.prediction)

    def report(self) -> Usage:
        usage: Usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }
        if self._predictions:
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": sum(each.accepted for each in self._predictions),
                "rejected_prediction_tokens": sum(each.rejected for each in self._predictions),
            }
        return usage

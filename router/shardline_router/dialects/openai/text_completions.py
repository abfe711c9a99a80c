"""`/v1/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import cast

from aiohttp import web

from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Finish, PromptToken, Request, Result, Token, Update
from shardline_router.dialects.markup import read_markup
from shardline_router.dialects.openai.bodies import CompletionRequest
from shardline_router.dialects.openai.envelope import Choice, Envelope, finish_reason
from shardline_router.dialects.openai.errors import BatchSizeExceeded, SuffixNotSupported
from shardline_router.dialects.openai.logprobs import completion_logprobs
from shardline_router.dialects.openai.mapping import alternatives, shared_request
from shardline_router.http.call import Call
from shardline_router.text.tokenizer import Tokenizer


async def completions(call: Call, body: CompletionRequest) -> web.StreamResponse:
    requests = await _requests(call, body)
    envelope = Envelope(call, requests, id_prefix="cmpl", kind="text_completion")
    writers: dict[int, _ChoiceWriter] = {}

    def writer(request: int, choice: int) -> _ChoiceWriter:
        index = request * body.n + choice
        if index not in writers:
            writers[index] = _ChoiceWriter(index, body, _prompts(body)[request], call.service.tokenizer)
        return writers[index]

    def streamed(update: Update) -> list[Choice]:
        choice = writer(update.request, update.choice).write(update.prefill, update.tokens, update.finish)
        has_news = choice["text"] or choice["logprobs"] or update.finish or body.stream_options.continuous_usage_stats
        return [choice] if has_news else []

    def whole(results: Sequence[Result]) -> list[Choice]:
        return [
            writer(request, choice).write(answer.prefill, answer.tokens, answer.finish)
            for request, result in enumerate(results)
            for choice, answer in enumerate(result.answers)
        ]

    if body.stream:
        return await envelope.stream(body.stream_options, streamed)
    results = await call.generate(requests)
    is_large = body.echo or body.logprobs is not None
    return envelope.reply(results, await call.service.offload(whole, results) if is_large else whole(results))


def _prompts(body: CompletionRequest) -> Sequence[str | Sequence[int]]:
    is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    return cast("Sequence[str | Sequence[int]]", [body.prompt] if is_one else body.prompt)


async def _requests(call: Call, body: CompletionRequest) -> list[Request]:
    if body.suffix:
        raise SuffixNotSupported("`suffix` is not supported; write the model's infilling tokens in `prompt`", "suffix")
    if not body.prompt:
        raise InvalidRequest("`prompt` cannot be empty", "prompt")
    prompts = _prompts(body)
    if len(prompts) > (limit := call.settings.max_client_batch_size):
        raise BatchSizeExceeded(
            f"`prompt` holds {len(prompts)} prompts, and the limit is {limit} (--max-client-batch-size)", "prompt"
        )
    if not all(prompts):
        raise InvalidRequest("no prompt in `prompt` can be empty", "prompt")
    shared = await shared_request(call, body, may_only_score=body.echo)
    top_n = alternatives(call, "logprobs", body.logprobs or 0)
    scores_prompt = body.echo and body.logprobs is not None
    return [
        replace(
            shared,
            prompt=read_markup(call, prompt) if isinstance(prompt, str) else prompt,
            top_n_tokens=top_n,
            prompt_logprobs=scores_prompt,
            prompt_top_n_tokens=top_n if scores_prompt else 0,
        )
        for prompt in prompts
    ]


class _ChoiceWriter:
    """Writes one choice, whole or in parts. Offsets count characters of the choice's own text."""

    def __init__(self, index: int, body: CompletionRequest, prompt: str | Sequence[int], tokenizer: Tokenizer) -> None:
        self._index = index
        self._with_logprobs = body.logprobs is not None
        self._prompt_to_echo = prompt if body.echo else None
        self._tokenizer = tokenizer
        self._offset = 0

    def write(self, prefill: Sequence[PromptToken], tokens: Sequence[Token], finish: Finish | None) -> Choice:
        echo, logprobs = self._take_echo(), None
        if self._with_logprobs:
            pieces = self._tokenizer.pieces([token.id for token in prefill]) if prefill else []
            prefill = [replace(token, text=piece) for token, piece in zip(prefill, pieces, strict=True)]
            # A BOS that the tokenizer added is among the tokens, but not in the text.
            *starts, _ = accumulate(map(len, pieces), initial=len(echo) - sum(map(len, pieces)))
            *offsets, self._offset = accumulate((len(token.text) for token in tokens), initial=self._offset + len(echo))
            logprobs = completion_logprobs([*prefill, *tokens], [*(max(0, start) for start in starts), *offsets])
        return {
            "index": self._index,
            "text": echo + "".join([token.content for token in tokens]),
            "logprobs": logprobs,
            "finish_reason": finish_reason(finish) if finish else None,
        }

    def _take_echo(self) -> str:
        prompt, self._prompt_to_echo = self._prompt_to_echo, None
        if prompt is None:
            return ""
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, skip_special_tokens=False)

"""`/v1/completions`."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import cast

from aiohttp import web

from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Answer, Finish, PromptToken, Request, Token, Update
from shardline_router.dialects.infill import infill_request
from shardline_router.dialects.markup import read_markup
from shardline_router.dialects.openai.bodies import CompletionRequest
from shardline_router.dialects.openai.envelope import CompletionEnvelope, finish_reason
from shardline_router.dialects.openai.errors import BatchSizeExceeded
from shardline_router.dialects.openai.logprobs import Placed, completion_logprobs, joined_logprobs
from shardline_router.dialects.openai.mapping import alternatives, shared_request
from shardline_router.dialects.openai.replies import CompletionChoice, CompletionLogprobs
from shardline_router.http.call import Call
from shardline_router.text.tokenizer import Tokenizer


async def completions(call: Call, body: CompletionRequest) -> web.StreamResponse:
    requests = await _requests(call, body)
    envelope = CompletionEnvelope(call, body, requests)
    tokenizer = call.service.tokenizer
    echoes: dict[int, _Echo] = {}
    writers: dict[int, _ChoiceWriter] = {}

    def write(request: int, choice: int, part: Answer | Update) -> CompletionChoice:
        if request not in echoes:
            echoes[request] = _echo(body, _prompts(body)[request], part.prefill, tokenizer)
        index = request * body.n + choice
        if index not in writers:
            writers[index] = _ChoiceWriter(index, body, echoes[request], tokenizer)
        return writers[index].write(part.tokens, part.finish)

    def streamed(update: Update) -> list[CompletionChoice]:
        choice = write(update.request, update.choice, update)
        has_news = choice["text"] or choice["logprobs"] or update.finish or body.stream_options.continuous_usage_stats
        if not has_news:
            return []
        return [choice]

    if body.stream:
        return await envelope.stream(streamed)
    return await envelope.reply(write)


def _prompts(body: CompletionRequest) -> Sequence[str | Sequence[int]]:
    is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    return cast("Sequence[str | Sequence[int]]", [body.prompt] if is_one else body.prompt)


async def _requests(call: Call, body: CompletionRequest) -> list[Request]:
    if body.suffix and (body.echo or body.truncate_prompt_tokens is not None):
        raise InvalidRequest("`suffix` cannot be combined with `echo` or `truncate_prompt_tokens`", "suffix")
    if body.prompt == [] or not (body.prompt or body.suffix):
        raise InvalidRequest("`prompt` cannot be empty", "prompt")
    prompts = _prompts(body)
    limit = call.settings.max_client_batch_size
    if len(prompts) > limit:
        raise BatchSizeExceeded(
            f"`prompt` holds {len(prompts)} prompts, and the limit is {limit} (--max-client-batch-size)", "prompt"
        )
    if not all(prompts) and not body.suffix:
        raise InvalidRequest("no prompt in `prompt` can be empty", "prompt")
    shared = await shared_request(call, body, may_only_score=body.echo)
    top_n = alternatives(call, "logprobs", body.logprobs or 0)
    shared = replace(shared, add_special_tokens=body.add_special_tokens, top_n_tokens=top_n)
    if body.echo and body.logprobs is not None:  # The echoed prompt has logprobs too.
        shared = replace(shared, prompt_logprobs=True, prompt_top_n_tokens=max(top_n, shared.prompt_top_n_tokens))
    requests = []
    for prompt in prompts:
        if isinstance(prompt, str) and body.suffix:
            requests.append(infill_request(call, shared, prompt, body.suffix))
        elif body.suffix:
            raise InvalidRequest("with `suffix`, `prompt` must be text and not token ids", "suffix")
        elif isinstance(prompt, str):
            requests.append(replace(shared, prompt=read_markup(call, prompt)))
        else:
            requests.append(replace(shared, prompt=prompt))
    return requests


@dataclass(frozen=True, slots=True)
class _Echo:
    """The echoed prompt, with which each of its choices begins."""

    text: str = ""
    logprobs: CompletionLogprobs | None = None


def _echo(
    body: CompletionRequest, prompt: str | Sequence[int], prefill: Sequence[PromptToken], tokenizer: Tokenizer
) -> _Echo:
    if not body.echo:
        return _Echo()
    text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens=False)
    if body.logprobs is None:
        return _Echo(text)
    pieces = tokenizer.pieces([token.id for token in prefill])
    # A BOS that the tokenizer added is among the tokens, but not in the text.
    starts = accumulate(map(len, pieces), initial=len(text) - sum(map(len, pieces)))
    placed = [Placed(token, piece, max(start, 0)) for token, piece, start in zip(prefill, pieces, starts, strict=False)]
    return _Echo(text, completion_logprobs(placed, body.logprobs, tokenizer, body.return_tokens_as_token_ids))


class _ChoiceWriter:
    """Writes one choice, whole or in parts. Offsets count characters of the choice's own text."""

    def __init__(self, index: int, body: CompletionRequest, echo: _Echo, tokenizer: Tokenizer) -> None:
        self._index = index
        self._body = body
        self._unsent_echo = echo
        self._tokenizer = tokenizer
        self._written = self._decoded = len(echo.text)  # They differ by held-back text that may begin a stop string.
        self._unsent: deque[Placed] = deque()

    def write(self, tokens: Sequence[Token], finish: Finish | None) -> CompletionChoice:
        echo, self._unsent_echo = self._unsent_echo, _Echo()
        text = "".join([token.content for token in tokens])
        self._written += len(text)
        logprobs = None
        if self._body.logprobs is not None:
            placed = self._place(tokens, is_last=finish is not None)
            by_id = self._body.return_tokens_as_token_ids
            logprobs = completion_logprobs(placed, self._body.logprobs, self._tokenizer, by_id)
            if echo.logprobs:
                logprobs = joined_logprobs(echo.logprobs, logprobs)
        return {
            "index": self._index,
            "text": echo.text + text,
            "logprobs": logprobs,
            "finish_reason": finish_reason(finish) if finish else None,
        }

    def _place(self, tokens: Sequence[Token], is_last: bool) -> list[Placed]:
        """The tokens whose offsets are certain by now. Those that a stop string cuts off stand at the text's end."""
        for token in tokens:
            self._unsent.append(Placed(token, token.text, self._decoded))
            if not (token.special and self._body.skip_special_tokens):
                self._decoded += len(token.text)
        placed = []
        while self._unsent and self._unsent[0].offset <= self._written:
            placed.append(self._unsent.popleft())
        if is_last:
            placed += [replace(each, offset=self._written) for each in self._unsent]
        return placed

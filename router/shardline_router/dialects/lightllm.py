"""LightLLM's routes, under a prefix: its bodies are valid in TGI's dialect too, but are answered differently."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any, NotRequired, TypeVar

from aiohttp import web
from pydantic import Field

from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Answer, Request, Token
from shardline_router.dialects import status
from shardline_router.dialects.markup import read_markup
from shardline_router.dialects.sampling import LightSampling
from shardline_router.dialects.tgi.bodies import CommonParameters, new_token_limit
from shardline_router.dialects.tgi.replies import CoarseReason, answer_text, coarse_reason
from shardline_router.http.body import Body, Integer, Tenancy
from shardline_router.http.call import Call
from shardline_router.http.encoding import Encoded, JsonObject, encoded
from shardline_router.http.errors import ApiError, ErrorFormat, with_statuses
from shardline_router.http.routes import Route
from shardline_router.http.sse import event
from shardline_router.service.stream import Stream

_Value = TypeVar("_Value")
PREFIX = "/lightllm"


class LightParameters(LightSampling, CommonParameters):
    max_new_tokens: Integer = 16
    """-1 is all the room that the prompt leaves."""
    min_new_tokens: Integer | None = None
    """Counts EOS, so 1 holds nothing back."""
    n: Integer | None = None
    """All the answers are returned. If `best_of` is given too, the two must be equal."""
    best_of: Integer | None = None

    def answer_count(self) -> int:
        counts = {count for count in (self.n, self.best_of) if count is not None}
        if len(counts) > 1:
            raise InvalidRequest(f"`n` and `best_of` must be equal. Given: {self.n} and {self.best_of}", "n")
        return max(counts, default=1)


class LightRequest(Tenancy):
    inputs: str = Field(examples=["The ferry leaves at"])
    parameters: LightParameters = Field(default_factory=LightParameters, examples=[{"max_new_tokens": 20}])
    multimodal_params: dict[str, Any] = Field(default_factory=dict)
    """Refused unless empty. Images go in `inputs`, as `![](URL)`."""

    async def to_request(self, call: Call) -> Request:
        parameters = self.parameters.with_checkpoint_defaults(call.settings)
        if any(self.multimodal_params.values()):
            raise InvalidRequest("`multimodal_params` is not supported; put images in `inputs` as `![](URL)`")
        min_new_tokens = parameters.min_new_tokens
        if min_new_tokens is not None and min_new_tokens < 1:
            raise InvalidRequest(f"`min_new_tokens` must be at least 1. Given: {min_new_tokens}")
        if min_new_tokens == 1:  # LightLLM's default, which lets the answer end at once.
            min_new_tokens = 0
        return Request(
            prompt=read_markup(call, self.inputs),
            sampling=replace(parameters.to_sampling(), logit_bias=parameters.logit_bias),
            grammar=await parameters.to_grammar(call),
            n=parameters.answer_count(),
            max_new_tokens=new_token_limit(parameters.max_new_tokens),
            fill_context=True,
            min_new_tokens=min_new_tokens,
            ignore_eos=parameters.ignore_eos,
            **parameters.shared_fields(self),
        )


class LightRootRequest(LightRequest):
    stream: bool = False


class LightText(Body):
    text: str = Field(examples=["The ferry leaves at"])


class LightToken(JsonObject):
    id: int
    text: str
    logprob: float
    special: bool
    count_output_tokens: int
    prompt_tokens: int


class LightDetailedToken(LightToken):
    cumlogprob: float


class LightReply(JsonObject):
    """With several answers, all but `prompt_tokens` hold one entry for each."""

    generated_text: list[str]
    count_output_tokens: int | list[int]
    finish_reason: CoarseReason | list[CoarseReason]
    prompt_tokens: int
    tokens: NotRequired[list[Encoded[LightDetailedToken]] | list[list[Encoded[LightDetailedToken]]]]
    """With `return_details`."""


class LightEvent(JsonObject):
    token: LightToken
    generated_text: None
    finished: bool
    finish_reason: CoarseReason | None
    details: None


class LightLoad(JsonObject):
    current_load: float
    """The share of the KV cache that running requests hold."""
    logical_max_load: float
    """The share that they may grow to. It can be above 1."""
    dynamic_max_load: float
    """The same."""


class LightMessage(JsonObject):
    message: str


async def generate(call: Call, body: LightRequest) -> web.StreamResponse:
    [result] = await call.generate([await body.to_request(call)])
    answers, prompt_tokens = result.answers, len(result.prompt.token_ids)
    texts = [answer_text(answer.finish, answer.tokens[-1], body.parameters.print_eos_token) for answer in answers]
    reply: LightReply = {
        "generated_text": texts,
        "count_output_tokens": _one_or_all([answer.finish.generated_tokens for answer in answers]),
        "finish_reason": _one_or_all([coarse_reason(answer.finish) for answer in answers]),
        "prompt_tokens": prompt_tokens,
    }
    if body.parameters.return_details:
        tokens = await call.write(lambda: [_detailed_tokens(answer, prompt_tokens) for answer in answers])
        reply["tokens"] = tokens[0] if len(tokens) == 1 else tokens
    return call.json(reply)


def _one_or_all(values: list[_Value]) -> _Value | list[_Value]:
    return values[0] if len(values) == 1 else values


async def generate_stream(call: Call, body: LightRequest) -> web.StreamResponse:
    if body.parameters.answer_count() != 1:
        raise InvalidRequest("`n` and `best_of` must be 1 when streaming tokens", "n")
    with await call.submit([await body.to_request(call)]) as stream:
        return await call.stream(_events(stream, body.parameters.print_eos_token))


async def root(call: Call, body: LightRootRequest) -> web.StreamResponse:
    if body.stream:
        return await generate_stream(call, body)
    return await generate(call, body)


async def count_tokens(call: Call, body: LightText) -> web.Response:
    return call.json({"ntokens": len(await call.offload(call.service.tokenizer.encode, body.text))})


async def model_name(call: Call) -> web.Response:
    return call.json({"model_name": call.settings.model_names[0]})


async def token_load(call: Call) -> web.Response:
    load, info = call.service.load, call.service.info
    most = load.most_tokens / (info.pool_blocks[0] * info.block_size)
    return call.json(LightLoad(current_load=load.cache_usage, logical_max_load=most, dynamic_max_load=most))


async def health(call: Call) -> web.Response:
    status.require_health(call)
    return call.json({"message": "Ok"})


async def readiness(call: Call) -> web.Response:
    status.require_health(call)
    return await liveness(call)


async def liveness(call: Call) -> web.Response:
    return call.json({"status": "ok"})


async def _events(stream: Stream, print_eos_token: bool) -> AsyncIterator[bytes]:
    count, prompt_tokens = 0, len(stream.prompts[0].token_ids)
    async for updates in stream:
        events = []
        for update in updates:
            for token in update.tokens:
                count += 1
                finish = update.finish if token is update.tokens[-1] else None
                fields = _token(token, count, prompt_tokens)
                if finish and print_eos_token:
                    fields["text"] = token.text
                payload: LightEvent = {
                    "token": fields,
                    "generated_text": None,
                    "finished": finish is not None,
                    "finish_reason": coarse_reason(finish) if finish else None,
                    "details": None,
                }
                events.append(event(payload, b"data:"))
        yield b"".join(events)


def _token(token: Token, count: int, prompt_tokens: int) -> LightToken:
    # No event has the whole text, so clients join the tokens' texts. Use `content`, which leaves special tokens out.
    return {
        "id": token.id,
        "text": token.content,
        "logprob": token.logprob,
        "special": token.special,
        "count_output_tokens": count,
        "prompt_tokens": prompt_tokens,
    }


def _detailed_tokens(answer: Answer, prompt_tokens: int) -> list[Encoded[LightDetailedToken]]:
    totals = accumulate(token.logprob for token in answer.tokens)
    return encoded(
        {**_token(token, count, prompt_tokens), "cumlogprob": total}
        for count, (token, total) in enumerate(zip(answer.tokens, totals, strict=True), start=1)
    )


def _error_body(error: ApiError) -> LightMessage:
    return {"message": error.message}


ERRORS = ErrorFormat(LightMessage, _error_body, with_statuses({422: 417, 424: 417, 429: 503}), malformed_status=417)


def _post(path: str, handler: Callable[..., Awaitable[web.StreamResponse]], summary: str, **fields: Any) -> Route:
    return Route("POST", PREFIX + path, handler, summary, errors=ERRORS, **fields)


def _probe(path: str, handler: Callable[[Call], Awaitable[web.Response]], summary: str, **fields: Any) -> Route:
    return Route("GET", PREFIX + path, handler, summary, reply=dict[str, str], errors=ERRORS, open=True, **fields)


ROUTES = [
    _post("/generate", generate, "Generate one text or several", body=LightRequest, reply=LightReply),
    _post("/generate_stream", generate_stream, "Stream a text", body=LightRequest, event=LightEvent),
    *(
        _post(path, root, "Generate, streamed or not", body=LightRootRequest, reply=LightReply, event=LightEvent)
        for path in ("", "/")
    ),
    _post("/tokens", count_tokens, "Count a text's tokens", body=LightText, reply=dict[str, int], generates=False),
    _probe("/get_model_name", model_name, "The model's id", loads=False),
    Route(
        "GET", f"{PREFIX}/token_load", token_load, "How full the cache is", reply=LightLoad, errors=ERRORS, loads=False
    ),
    _probe("/health", health, "As /health", task=None),
    _probe("/healthz", health, "As /health", task=None),
    _probe("/readiness", readiness, "As /health", task=None),
    _probe("/liveness", liveness, "As /live", task=None),
    Route("GET", f"{PREFIX}/metrics", status.metrics, "As /metrics", media_type="text/plain", task=None, open=True),
]

"""vLLM's `/inference/v1/generate`: token ids in, and token ids out. Its parameters are those of `/v1/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from aiohttp import web
from pydantic import Field

from shardline_router.core.request import Alternative, Answer, Token, Update
from shardline_router.dialects.openai.bodies import AlternativeCount, GenerationBody, StreamOptions, TokenIds
from shardline_router.dialects.openai.envelope import Envelope, finish_reason
from shardline_router.dialects.openai.errors import ERRORS
from shardline_router.dialects.openai.logprobs import id_name
from shardline_router.dialects.openai.mapping import alternatives, shared_request
from shardline_router.dialects.openai.replies import Choice, PromptFields, Usage
from shardline_router.http.body import Tenancy, refuse_unsupported
from shardline_router.http.call import Call
from shardline_router.http.encoding import Encoded, JsonObject, encoded
from shardline_router.http.routes import Route

CALL_FIELDS = {"model", "stream", "stream_options", "cache_salt", "priority"}
"""A completion has these among its parameters, and this route beside them."""


class SamplingParams(GenerationBody):
    logprobs: AlternativeCount = None
    """Report each token's logprob, with this many alternatives."""
    detokenize: Any = None
    """Without effect, as are the next two, since the reply has no text."""
    spaces_between_special_tokens: Any = None
    output_kind: Any = None

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None


class TokenRequest(Tenancy):
    token_ids: TokenIds = Field(examples=[[40, 41, 42]])
    """The prompt, which is used as given."""
    sampling_params: SamplingParams = Field(
        default_factory=lambda: SamplingParams.model_validate({}), examples=[{"max_tokens": 20}]
    )
    model: str | None = None
    """The model's name or an adapter's."""
    request_id: str | None = Field(None, max_length=200)
    """Repeated in the reply. /abort_requests takes it in place of `x-request-id`."""
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    features: Any = None
    """Refused, as are the next two. Send images to /v1/chat/completions, with `return_token_ids`."""
    content_parts: Any = None
    kv_transfer_params: Any = None

    def to_parameters(self) -> SamplingParams:
        given = {name: getattr(self, name) for name in CALL_FIELDS & self.model_fields_set}
        return self.sampling_params.model_copy(update={**given, "return_token_ids": True})


class IdLogprob(JsonObject):
    token: str
    """`token_id:N`"""
    token_id: int
    logprob: float


class ChosenIdLogprob(IdLogprob):
    top_logprobs: list[IdLogprob]
    """Best first, and then the token itself if it is not among them."""


class IdLogprobs(JsonObject):
    content: list[Encoded[ChosenIdLogprob]]


class TokenChoice(Choice):
    logprobs: IdLogprobs | None
    finish_reason: Literal["stop", "length", "abort"] | None


class TokenReply(PromptFields):
    request_id: str
    model: str
    created: int
    choices: list[TokenChoice]
    usage: Usage | None


class TokenEnvelope(Envelope[TokenChoice, TokenChoice]):
    """A whole reply and a chunk have the same fields."""

    _ID_PREFIX = "generate-tokens"
    request_id: str | None = None

    def _whole(self, choices: list[TokenChoice], prompts: Sequence[PromptFields], usage: Usage) -> TokenReply:
        return self._chunk(choices, prompts[0], usage)

    def _chunk(self, choices: list[TokenChoice], prompt: PromptFields, usage: Usage | None) -> TokenReply:
        return {
            "request_id": self.request_id or self._header["id"],
            "model": self._header["model"],
            "created": self._header["created"],
            "choices": choices,
            **prompt,
            "usage": usage,
        }


async def generate(call: Call, body: TokenRequest) -> web.StreamResponse:
    refuse_unsupported(body, {"features": None, "content_parts": None, "kv_transfer_params": None})
    parameters = body.to_parameters()
    top_n = alternatives(call, "logprobs", parameters.logprobs or 0)
    request = replace(await shared_request(call, parameters), prompt=body.token_ids, top_n_tokens=top_n)
    envelope = TokenEnvelope(call, parameters, [request])
    envelope.request_id = body.request_id
    if body.request_id:
        call.caller = replace(call.caller, request_id=body.request_id)

    def write(index: int, part: Answer | Update) -> TokenChoice:
        choice: TokenChoice = {"index": index, "logprobs": None, "finish_reason": None}
        if parameters.wants_logprobs:
            choice["logprobs"] = {"content": encoded(map(_chosen_entry, part.tokens))}
        if part.finish is not None:
            choice["finish_reason"] = finish_reason(part.finish)
        return choice

    if parameters.stream:
        return await envelope.stream(lambda update: [write(update.choice, update)])
    return await envelope.reply(lambda _, index, answer: write(index, answer))


def _entry(token: Token | Alternative) -> IdLogprob:
    return {"token": id_name(token), "token_id": token.id, "logprob": token.logprob}


def _chosen_entry(token: Token) -> ChosenIdLogprob:
    top = {alternative.id: _entry(alternative) for alternative in token.alternatives}
    top.setdefault(token.id, _entry(token))
    return {**_entry(token), "top_logprobs": list(top.values())}


ROUTES = [
    Route(
        "POST",
        "/inference/v1/generate",
        generate,
        "Continue token ids with token ids",
        body=TokenRequest,
        reply=TokenReply,
        event=TokenReply,
        errors=replace(ERRORS, names={**ERRORS.names, "prompt": "token_ids"}),
    )
]

"""The routes of transformers-bloom-inference. Paths end in a slash, and fields mean what they do in transformers."""

import time
from collections.abc import Awaitable, Callable
from statistics import fmean
from typing import Annotated, Any, Literal, NotRequired

from aiohttp import web
from pydantic import Field

from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Beams, Request
from shardline_router.dialects.sampling import BloomSampling
from shardline_router.http.body import Body, Integer, Integers, Number, Strings, Tenancy, refuse_unsupported
from shardline_router.http.call import Call
from shardline_router.http.encoding import JsonObject
from shardline_router.http.errors import NATIVE_NAMES, ApiError, ErrorFormat
from shardline_router.http.routes import Route

DEFAULT_MAX_NEW_TOKENS = 100
NAMES = {**NATIVE_NAMES, "continuation": "response", "eos_token_ids": "eos_token_id", "beams": "num_beams"}
UNSUPPORTED = {"exponential_decay_length_penalty": None, "num_beam_groups": 1}


class BloomTexts(Body):
    text: Strings = Field(examples=[["The ferry leaves at"]])


class BloomGenerateRequest(BloomSampling, BloomTexts, Tenancy):
    max_new_tokens: Integer | None = Field(None, examples=[20])
    """By default 100, or the operator's cap."""
    min_length: Integer = 0
    """Counts the prompt."""
    max_time: Number | None = None
    """In seconds."""
    eos_token_id: Integer | Integers | None = None
    remove_input_from_output: bool = True
    no_repeat_ngram_size: Integer | None = None
    """No n-gram of this size occurs twice. For an encoder-decoder model, only the answer counts."""
    encoder_no_repeat_ngram_size: Integer | None = None
    """No n-gram of this size from the text occurs in the answer."""
    forced_bos_token_id: Integer | None = None
    """The second token of the sequence, so the first of an encoder-decoder model's answer."""
    forced_eos_token_id: Integer | None = None
    """The last token of an answer that reaches `max_new_tokens`."""

    num_beams: Integer | None = None
    """Beam search, which cannot be combined with `do_sample`. The checkpoint has the default, as for the next two."""
    length_penalty: Number | None = None
    early_stopping: bool | Literal["never"] | None = None

    diversity_penalty: Number | None = None
    """Without effect where there are no groups of beams and no padding, as are the next two."""
    bos_token_id: Integer | None = None
    pad_token_id: Integer | None = None

    num_beam_groups: Integer | None = None
    """Refused unless it is off, as are the fields after it."""
    exponential_decay_length_penalty: Any = None
    decoder_start_token_id: Integer | None = None

    def to_request(self, text: str, max_new_tokens: int, shortfall: int) -> Request:
        """The request for one text, which is `shortfall` tokens short of `min_length`."""
        min_new_tokens = None  # The checkpoint's default applies.
        if "min_length" in self.model_fields_set:
            min_new_tokens = min(shortfall, max_new_tokens)
        eos_token_ids = self.eos_token_id
        if isinstance(eos_token_ids, int):
            eos_token_ids = [eos_token_ids]
        return Request(
            prompt=text,
            cache_salt=self.cache_salt,
            priority=self.priority,
            sampling=self.to_sampling(),
            beams=Beams(width=self.num_beams, length_penalty=self.length_penalty, early_stopping=self.early_stopping),
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            max_time=self.max_time,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            encoder_no_repeat_ngram_size=self.encoder_no_repeat_ngram_size,
            forced_bos_token_id=self.forced_bos_token_id,
            forced_eos_token_id=self.forced_eos_token_id,
            eos_token_ids=eos_token_ids or (),
        )


class BloomForwardRequest(Tenancy):
    conditioning_text: Strings = Field(examples=[["The ferry leaves at"]])
    response: Strings = Field(examples=[[" noon."]])


class Generated(JsonObject):
    text: list[str]
    num_generated_tokens: list[int]
    warning: NotRequired[Annotated[str, Field(description="Present when `max_new_tokens` was lowered, and says why.")]]


class Encodings(JsonObject):
    token_ids: list[list[int]]


class Scored(JsonObject):
    nll: Annotated[float, Field(description="The mean negative log-likelihood of all response tokens in the batch.")]


class BloomReply(JsonObject):
    """What `Method` adds to each of the above."""

    query_id: int
    total_time_taken: str
    is_encoder_decoder: bool
    method: str


class BloomGenerated(BloomReply, Generated):
    pass


class BloomTokenized(BloomReply, Encodings):
    pass


class BloomScored(BloomReply, Scored):
    pass


class BloomQueryIds(JsonObject):
    generate_query_id: int
    tokenize_query_id: int
    forward_query_id: int


class BloomError(JsonObject):
    error: str
    message: str
    query_id: int


async def generate(call: Call, body: BloomGenerateRequest) -> Generated:
    call.check_batch_size("text", len(body.text))
    body = body.with_checkpoint_defaults(call.settings)
    start_token = None
    if call.service.is_encoder_decoder:
        start_token = call.service.info.decoder_start_token_id
    refuse_unsupported(body, {**UNSUPPORTED, "decoder_start_token_id": start_token})
    cap = call.settings.allowed_max_new_tokens
    asked = body.max_new_tokens
    if asked is None:
        asked = cap or DEFAULT_MAX_NEW_TOKENS
    if asked < 1:
        raise InvalidRequest("`max_new_tokens` must be strictly positive", "max_new_tokens")
    limit = min(asked, cap) if cap else asked
    shortfalls = await _shortfalls(call, body)
    requests = [body.to_request(text, limit, shortfall) for text, shortfall in zip(body.text, shortfalls, strict=True)]
    results = await call.generate(requests)
    finishes = [result.answers[0].finish for result in results]
    texts = [finish.text for finish in finishes]
    if not body.remove_input_from_output:
        texts = [prompt + text for prompt, text in zip(body.text, texts, strict=True)]
    reply: Generated = {"text": texts, "num_generated_tokens": [finish.generated_tokens for finish in finishes]}
    applied = min(result.prompt.max_new_tokens for result in results)
    if applied < asked:
        reason = "the server's ALLOWED_MAX_NEW_TOKENS" if applied == cap else "the room that the prompt leaves"
        reply["warning"] = f"`max_new_tokens` was lowered from {asked} to {applied}, {reason}"
        call.headers["x-max-new-tokens"] = str(applied)
    return reply


async def tokenize(call: Call, body: BloomTexts) -> Encodings:
    call.check_batch_size("text", len(body.text))
    return {"token_ids": await _encode(call, body.text)}


async def forward(call: Call, body: BloomForwardRequest) -> Scored:
    call.check_batch_size("conditioning_text", len(body.conditioning_text))
    if len(body.response) != len(body.conditioning_text):
        raise InvalidRequest("`conditioning_text` and `response` must have as many entries as each other", "response")
    responses = await _encode(call, body.response)
    if not all(responses):
        raise InvalidRequest("an entry of `response` is empty, so there is nothing to score", "response")
    results = await call.generate(
        [
            Request(prompt=text, continuation=ids, max_new_tokens=0, cache_salt=body.cache_salt, priority=body.priority)
            for text, ids in zip(body.conditioning_text, responses, strict=True)
        ]
    )
    scored = (token for result in results for token in result.answers[0].prefill)
    return {"nll": -fmean(token.logprob for token in scored if token.logprob is not None)}


async def _encode(call: Call, texts: list[str]) -> list[list[int]]:
    return await call.offload(lambda: [call.service.tokenizer.encode(text) for text in texts])


async def _shortfalls(call: Call, body: BloomGenerateRequest) -> list[int]:
    """Return how many tokens each text lacks of `min_length`, which for an encoder-decoder counts the decoder's."""
    if body.min_length <= 1 or call.service.is_encoder_decoder:
        return [max(0, body.min_length - 1)] * len(body.text)
    return [max(0, body.min_length - len(ids)) for ids in await _encode(call, body.text)]


class NumberedRoute:
    """One of the three POST routes. Each numbers its replies from 0, failures included."""

    def __init__(self, name: str, answer: Callable[[Call, Any], Awaitable[JsonObject]]) -> None:
        self.name = name
        self.next_id = 0
        self._answer = answer

    def route(self, summary: str, body: type[Body], reply: type[BloomReply], generates: bool = True) -> Route:
        errors = ErrorFormat(BloomError, self._error_body, names=NAMES)
        path = f"/{self.name}/"
        return Route("POST", path, self._handle, summary, body=body, reply=reply, errors=errors, generates=generates)

    async def _handle(self, call: Call, body: Body) -> web.Response:
        reply = await self._answer(call, body)
        seconds = time.monotonic() - call.caller.arrived
        taken = f"{seconds * 1000:.2f} msecs" if self.name == "tokenize" else f"{seconds:.2f} secs"
        common: BloomReply = {
            "method": self.name,
            "total_time_taken": taken,
            "is_encoder_decoder": call.service.is_encoder_decoder,
            "query_id": self._take_id(),
        }
        return call.json({**reply, **common})

    def _error_body(self, error: ApiError) -> BloomError:
        # The original answers 500 to everything, which would page an operator for a client's typo.
        name = type(error.cause or error).__name__
        return {"error": name, "message": error.message, "query_id": self._take_id()}

    def _take_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1


def routes() -> list[Route]:
    generating = NumberedRoute("generate", generate)
    tokenizing = NumberedRoute("tokenize", tokenize)
    scoring = NumberedRoute("forward", forward)

    async def query_ids(call: Call) -> web.Response:
        return call.json({f"{each.name}_query_id": each.next_id for each in (generating, tokenizing, scoring)})

    return [
        generating.route("Continue each of several texts", BloomGenerateRequest, BloomGenerated),
        tokenizing.route("Tokenize each of several texts", BloomTexts, BloomTokenized, generates=False),
        scoring.route("Score responses to texts", BloomForwardRequest, BloomScored),
        Route("GET", "/query_id/", query_ids, "The next query id of each route", reply=BloomQueryIds),
    ]

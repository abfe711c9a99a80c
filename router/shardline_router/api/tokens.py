"""Routes that only tokenize: TGI's `/tokenize`, and the three that lm-eval looks for."""

from typing import Any, Self

from aiohttp import web
from pydantic import BaseModel, Field, model_validator

from shardline_router.api.body import Body, Integers
from shardline_router.api.call import Call
from shardline_router.api.routes import Route
from shardline_router.errors import InvalidRequest


class TokenizeRequest(Body):
    inputs: str | None = None
    """Answered with a list of tokens and their places."""
    prompt: str | None = None
    """In place of `inputs`, as lm-eval sends it. Answered with ids alone."""
    add_special_tokens: bool = True
    parameters: dict[str, Any] | None = None
    """Accepted, so that the body of `/generate` can be sent as it is. Nothing in it applies."""

    @model_validator(mode="after")
    def _one_text(self) -> Self:
        if (self.inputs is None) == (self.prompt is None):
            raise ValueError("give either `inputs` or `prompt`")
        return self


class TokenSpan(BaseModel):
    id: int
    text: str
    start: int = Field(description="An offset in UTF-8 bytes, as is `stop`.")
    stop: int


class TokenIds(BaseModel):
    tokens: list[int]
    count: int


class DetokenizeRequest(Body):
    tokens: Integers
    skip_special_tokens: bool = False


class Detokenized(BaseModel):
    prompt: str


class TokenizerInfo(BaseModel):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None


async def tokenize_response(call: Call, text: str, add_special_tokens: bool = True) -> list[dict[str, Any]]:
    """Return `text` as a list of `TokenSpan`."""

    def describe() -> list[dict[str, Any]]:
        data = text.encode()
        return [
            {"id": id, "text": data[start:stop].decode(errors="replace"), "start": start, "stop": stop}
            for id, start, stop in call.service.tokenizer.spans(text, add_special_tokens)
        ]

    return await call.service.offload(describe)


async def tokenize(call: Call, body: TokenizeRequest) -> web.Response:
    if body.inputs is not None:
        return call.json(await tokenize_response(call, body.inputs, body.add_special_tokens))
    ids = await call.service.offload(call.service.tokenizer.encode, body.prompt or "", body.add_special_tokens)
    return call.json({"tokens": ids, "count": len(ids)})


async def detokenize(call: Call, body: DetokenizeRequest) -> web.Response:
    tokenizer = call.service.tokenizer

    def decode() -> str:
        for id in body.tokens:
            if not 0 <= id < tokenizer.size:
                raise InvalidRequest(f"`tokens` must be >= 0 and < {tokenizer.size}. Given: {id}", "tokens")
        return tokenizer.decode(body.tokens, body.skip_special_tokens)

    return call.json({"prompt": await call.service.offload(decode)})


async def tokenizer_info(call: Call) -> web.Response:
    tokenizer = call.service.tokenizer
    pad, template = tokenizer.config.get("pad_token"), tokenizer.config.get("chat_template")
    return call.json(
        {
            "eos_token": tokenizer.eos_token,
            "bos_token": tokenizer.bos_token,
            "pad_token": pad.get("content") if isinstance(pad, dict) else pad,
            "chat_template": template if isinstance(template, str) else None,
        }
    )


ROUTES = [
    Route(
        "POST",
        "/tokenize",
        tokenize,
        "Split a text into tokens",
        body=TokenizeRequest,
        reply=list[TokenSpan] | TokenIds,
        generates=False,
    ),
    Route(
        "POST",
        "/detokenize",
        detokenize,
        "Turn token ids into text",
        body=DetokenizeRequest,
        reply=Detokenized,
        generates=False,
    ),
    Route("GET", "/tokenizer_info", tokenizer_info, "Special tokens and the chat template", reply=TokenizerInfo),
]

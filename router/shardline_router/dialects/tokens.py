"""`/tokenize`, in TGI's form and in lm-eval's."""

from typing import Any, Self

import orjson
from aiohttp import web
from pydantic import BaseModel, Field, model_validator

from shardline_router.core.prompt import Parts
from shardline_router.dialects.markup import read_markup
from shardline_router.http.body import Body
from shardline_router.http.call import Call
from shardline_router.http.routes import Route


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


async def tokenize_response(call: Call, text: str | Parts, add_special_tokens: bool = True) -> orjson.Fragment:
    """Return the JSON of a list of `TokenSpan`. For a vision model, images stand as their placeholders."""
    service, prompt = call.service, Parts.of(text)
    if service.images and prompt.links:
        prepared = await service.images.prepare(prompt, add_special_tokens)
        prompt = prepared.expanded
        prepared.release()

    def describe() -> orjson.Fragment:
        spans, data = service.tokenizer.spans(prompt, add_special_tokens), prompt.text.encode()
        # Token by token, since one call for the whole of a long text would hold the GIL throughout.
        listing = bytearray()
        for id_, start, stop in spans:
            piece = data[start:stop].decode(errors="replace")
            listing += orjson.dumps({"id": id_, "text": piece, "start": start, "stop": stop}) + b","
        return orjson.Fragment(b"[" + listing[:-1] + b"]")

    return await call.offload(describe)


async def tokenize(call: Call, body: TokenizeRequest) -> web.Response:
    if body.inputs is not None:
        return call.json(await tokenize_response(call, read_markup(call, body.inputs), body.add_special_tokens))
    ids = await call.offload(call.service.tokenizer.encode, body.prompt or "", body.add_special_tokens)
    return call.json({"tokens": ids, "count": len(ids)})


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
]

"""The routes that, with `/tokenize`, let lm-eval use the server's tokenizer in place of one from the Hub."""

from aiohttp import web
from pydantic import BaseModel

from shardline_router.core.errors import InvalidRequest
from shardline_router.dialects.openai import template_source
from shardline_router.http.body import Body, Integers
from shardline_router.http.call import Call
from shardline_router.http.routes import Route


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


async def detokenize(call: Call, body: DetokenizeRequest) -> web.Response:
    tokenizer = call.service.tokenizer

    def decode() -> str:
        for id in body.tokens:
            if not 0 <= id < tokenizer.size:
                raise InvalidRequest(f"`tokens` must be >= 0 and < {tokenizer.size}. Given: {id}", "tokens")
        return tokenizer.decode(body.tokens, body.skip_special_tokens)

    return call.json({"prompt": await call.offload(decode)})


async def tokenizer_info(call: Call) -> web.Response:
    tokenizer = call.service.tokenizer
    pad = tokenizer.config.get("pad_token")
    return call.json(
        {
            "eos_token": tokenizer.eos_token,
            "bos_token": tokenizer.bos_token,
            "pad_token": pad.get("content") if isinstance(pad, dict) else pad,
            "chat_template": await call.service.offload(template_source, call.service),
        }
    )


ROUTES = [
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

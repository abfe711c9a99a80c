"""`suffix`, which OpenAI's completions and Ollama's `/api/generate` share."""

from dataclasses import replace

from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Request
from shardline_router.http.call import Call
from shardline_router.text.infill import infill_format


class SuffixNotSupported(InvalidRequest):
    pass


def infill_request(call: Call, base: Request, prompt: str, suffix: str) -> Request:
    """Return `base` as a request for the text between `prompt` and `suffix`."""
    tokenizer = call.service.tokenizer
    layout = infill_format(tokenizer)
    if layout is None:
        problem = "`suffix` needs a model that can fill in the middle, and this model has no tokens for that"
        raise SuffixNotSupported(problem, "suffix")
    ends = [] if base.ignore_eos else layout.end_token_ids(tokenizer)
    return replace(
        base,
        prompt=layout.prompt(prompt, suffix, allow_control_tokens=call.settings.allow_control_tokens),
        extra_eos_token_ids=[*base.extra_eos_token_ids, *ends],
    )

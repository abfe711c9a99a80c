"""From the fields that chat and completions share to the internal request."""

from dataclasses import replace

from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Request
from shardline_router.dialects.openai.bodies import GenerationBody
from shardline_router.http.call import Call


async def shared_request(call: Call, body: GenerationBody, *, may_only_score: bool = False) -> Request:
    """Return the request without its prompt. The service checks the ranges that all dialects have in common."""
    if body.stream and (body.best_of or 0) > body.n:
        raise InvalidRequest(
            "`best_of` above `n` cannot be streamed, since the best is known only at the end", "best_of"
        )
    if isinstance(body.logit_bias, list) and body.logit_bias:
        call.ignore(["logit_bias"])
    if body.stream and body.prompt_logprobs:
        raise InvalidRequest("`prompt_logprobs` cannot be streamed", "prompt_logprobs")
    return Request(
        prompt="",
        adapter_id=await call.adapter_of(body.model),
        cache_salt=body.cache_salt,
        priority=body.priority,
        sampling=replace(body.to_sampling(), logit_bias=body.logit_bias if isinstance(body.logit_bias, dict) else {}),
        grammar=await body.to_grammar(call),
        allowed_token_ids=body.allowed_token_ids,
        n=body.n,
        best_of=body.best_of,
        max_new_tokens=_max_new_tokens(body, least=0 if may_only_score else 1),
        min_new_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        extra_eos_token_ids=body.stop_token_ids,
        stop=body.stop,
        cut_stop=True,
        raw_logprobs=body.wants_logprobs or (body.best_of or 0) > body.n,
        prompt_logprobs=body.prompt_logprobs is not None and not body.stream,
        prompt_top_n_tokens=alternatives(call, "prompt_logprobs", body.prompt_logprobs or 0),
    )


def alternatives(call: Call, name: str, count: int) -> int:
    if count > (limit := call.settings.max_top_n_tokens):
        raise InvalidRequest(f"`{name}` must be at most {limit} (--max-top-n-tokens). Given: {count}", name)
    return count


def _max_new_tokens(body: GenerationBody, least: int) -> int | None:
    name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    limit: int | None = getattr(body, name)
    if limit == -1:
        return None
    if limit is not None and limit < least:
        raise InvalidRequest(f"`{name}` must be at least 1, or 0 for a completion with `echo`. Given: {limit}", name)
    return limit

"""From the fields that chat and completions share to the internal request."""

from dataclasses import replace

from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Beams, Request
from shardline_router.dialects.openai.bodies import GenerationBody
from shardline_router.http.body import refuse_unsupported
from shardline_router.http.call import Call

UNSUPPORTED = {
    "logprob_token_ids": None,
    "logits_processors": None,
    "prompt_embeds": None,
    "repetition_detection": None,
    "watermarking": False,
}
"""vLLM's fields that would change the result, each with the value that turns it off."""


async def shared_request(call: Call, body: GenerationBody, *, may_only_score: bool = False) -> Request:
    """Return the request without its prompt. The service checks the ranges that all dialects have in common.

    `may_only_score` allows `max_tokens: 0`, with which a completion only returns its prompt's logprobs.
    """
    refuse_unsupported(body, UNSUPPORTED)
    ranks_candidates = body.best_of is not None and body.best_of > body.n
    if body.stream and ranks_candidates and not body.use_beam_search:
        raise InvalidRequest(
            "`best_of` above `n` cannot be streamed, since the best is known only at the end", "best_of"
        )
    sampling = body.to_sampling()
    if body.use_beam_search:
        if sampling.temperature and "temperature" in body.model_fields_set:
            call.ignore(["temperature"])
        sampling = replace(sampling, temperature=0.0, left_out=sampling.left_out - {"temperature"})
    if isinstance(body.logit_bias, dict):
        sampling = replace(sampling, logit_bias=body.logit_bias)
    elif body.logit_bias:
        call.ignore(["logit_bias"])
    if body.stream and body.prompt_logprobs:
        raise InvalidRequest("`prompt_logprobs` cannot be streamed", "prompt_logprobs")
    scores_prompt = body.prompt_logprobs is not None and not body.stream
    with_routes = body.return_routed_experts
    if with_routes is None:
        with_routes = call.settings.enable_return_routed_experts
    max_new_tokens = _max_new_tokens(body, may_only_score)
    request = Request(
        prompt="",
        truncate=_truncation(call, body, max_new_tokens),
        adapter_id=await call.adapter_of(body.model),
        cache_salt=body.cache_salt,
        priority=body.priority,
        sampling=sampling,
        grammar=await body.to_grammar(call),
        allowed_token_ids=body.allowed_token_ids,
        bad_words=body.bad_words,
        no_repeat_ngram_size=body.no_repeat_ngram_size,
        forced_bos_token_id=body.forced_bos_token_id,
        prediction=body.prediction.text_or_ids() if body.prediction else "",
        n=body.n,
        best_of=body.best_of,
        beams=_beams(body),
        max_new_tokens=max_new_tokens,
        fill_context=-1 in (body.max_completion_tokens, body.max_tokens),
        min_new_tokens=body.min_tokens,
        keep_aborted=True,
        ignore_eos=body.ignore_eos,
        extra_eos_token_ids=body.stop_token_ids,
        stop=body.stop,
        cut_stop=True,
        keep_stop=body.include_stop_str_in_output,
        skip_special_tokens=body.skip_special_tokens,
        raw_logprobs=ranks_candidates,
        prompt_logprobs=scores_prompt,
        prompt_ranks=scores_prompt,
        prompt_top_n_tokens=alternatives(call, "prompt_logprobs", body.prompt_logprobs or 0),
        routes_from=body.routed_experts_prompt_start if with_routes else None,
    )
    if body.wants_logprobs or scores_prompt:
        return request.with_logprobs_mode(call.settings.logprobs_mode)
    return request


def alternatives(call: Call, name: str, count: int) -> int:
    """Return `count`, a number of top logprobs, if it is within the server's limit."""
    limit = call.settings.most_alternatives()
    if count > limit:
        raise InvalidRequest(f"`{name}` must be at most {limit} (--max-top-n-tokens). Given: {count}", name)
    return count


def _beams(body: GenerationBody) -> Beams | None:
    """Unless the body says otherwise, the checkpoint's own beams apply."""
    if body.use_beam_search is False:
        return None
    width = None
    if body.use_beam_search and (body.best_of is not None or body.n > 1):
        width = body.best_of or body.n
    return Beams(width=width, length_penalty=body.length_penalty, early_stopping=body.early_stopping)


def _truncation(call: Call, body: GenerationBody, max_new_tokens: int | None) -> int | None:
    if body.truncate_prompt_tokens is None:
        return None
    refuse_unsupported(body, {"truncation_side": "left"})
    if body.truncate_prompt_tokens != -1:
        return body.truncate_prompt_tokens
    limits = call.service.limits
    room = limits.max_total_tokens - (max_new_tokens or 0)
    if room <= 0:  # Admission then gives the error that it would without truncation.
        return limits.max_input_tokens
    return min(room, limits.max_input_tokens)


def _max_new_tokens(body: GenerationBody, may_only_score: bool) -> int | None:
    name, limit = "max_completion_tokens", body.max_completion_tokens
    if limit is None:
        name, limit = "max_tokens", body.max_tokens
    if limit is None or limit == -1:
        return None
    if limit < 0 or (limit == 0 and not may_only_score):
        raise InvalidRequest(f"`{name}` must be at least 1, or 0 for a completion with `echo`. Given: {limit}", name)
    return limit

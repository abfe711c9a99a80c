"""Limits on a call's total size: its prompts times their choices, times their listed ids or reported tokens."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shardline_router.admission.validation import CHECKED_NEW_TOKENS, Validated
from shardline_router.core.errors import InvalidRequest, Phrase
from shardline_router.core.request import Request

MOST_LISTED_IDS = 2**21
"""Every answer's `Admit` carries its own copy of the id lists. This lets 16 answers each bias 131,072 tokens."""
ENTRY_BYTES = 64
"""About what a token or an alternative takes in a reply. Routed experts are counted in this unit."""


def check_lists(requests: Sequence[Request], most_candidates: int) -> None:
    total = sum(min(request.candidates, most_candidates) * request.listed_ids for request in requests)
    if total > MOST_LISTED_IDS:
        rule = (
            "the ids in {logit_bias}, {allowed_token_ids}, {bad_words} and {extra_eos_token_ids}, counted once for "
            "each answer, must be at most {}. Given: {}"
        )
        raise InvalidRequest(Phrase(rule, MOST_LISTED_IDS, total), "logit_bias")


def fit_reply(validated: Sequence[Validated], most: int) -> list[Validated]:
    """Keep the tokens and alternatives of all the answers within `most`.

    As with the context limit, `max_new_tokens` is lowered if CHECKED_NEW_TOKENS remain. Otherwise the call is refused.
    """
    scored = sum(each.request.candidates * _prompt_entries(each) for each in validated)
    per_token = sum(
        each.request.candidates * (1 + each.request.top_n_tokens + _route_entries(each)) for each in validated
    )
    room = (most - scored) // per_token
    for each in validated:
        least = max(min(each.prompt.max_new_tokens, CHECKED_NEW_TOKENS), each.admit.limits.min_new_tokens)
        if least > room:
            rule = (
                "a reply may hold {} tokens and alternatives (--max-reply-tokens). Given: {} for the scored prompts, "
                "and {} for each of {} {max_new_tokens}. Ask for fewer prompts, answers, alternatives or tokens"
            )
            raise InvalidRequest(Phrase(rule, most, scored, per_token, each.prompt.max_new_tokens), "max_new_tokens")
    return [_capped(each, room) for each in validated]


def _prompt_entries(validated: Validated) -> int:
    scoring, length = validated.admit.scoring, validated.admit.prompt_length
    entries = 0
    if scoring.HasField("prefill_from"):
        entries += (length - scoring.prefill_from) * (1 + scoring.prefill_top_n_tokens)
    if validated.routes is not None:
        entries += (length - validated.routes.start) * _route_entries(validated)
    return entries


def _route_entries(validated: Validated) -> int:
    """What one token's route counts as."""
    return 0 if validated.routes is None else math.ceil(validated.routes.token_bytes / ENTRY_BYTES)


def _capped(validated: Validated, max_new_tokens: int) -> Validated:
    if validated.prompt.max_new_tokens <= max_new_tokens:
        return validated
    admit = validated.admit
    if validated.request.forced_eos_token_id is not None:
        forced = admit.constraint.forced_tokens
        forced[max_new_tokens - 1] = forced.pop(admit.limits.max_new_tokens - 1)
    admit.limits.max_new_tokens = max_new_tokens
    return replace(validated, prompt=replace(validated.prompt, max_new_tokens=max_new_tokens, clamped=True))

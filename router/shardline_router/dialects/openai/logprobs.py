"""The two shapes in which OpenAI reports logprobs."""

from collections.abc import Sequence
from typing import Any

from shardline_router.core.request import Alternative, PromptToken, Token
from shardline_router.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0


def chat_logprobs(tokens: Sequence[Token], tokenizer: Tokenizer) -> dict[str, Any]:
    def entry(token: Token | Alternative) -> dict[str, Any]:
        logprob = max(token.logprob, LOWEST_LOGPROB)
        return {"token": token.text, "logprob": logprob, "bytes": list(tokenizer.token_bytes(token.id))}

    return {"content": [entry(token) | {"top_logprobs": list(map(entry, token.alternatives))} for token in tokens]}


def completion_logprobs(tokens: Sequence[Token | PromptToken], offsets: Sequence[int]) -> dict[str, Any]:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": list(map(_top_logprobs, tokens)),
        "text_offset": offsets,
    }


def _top_logprobs(token: Token | PromptToken) -> dict[str, float] | None:
    if token.logprob is None:
        return None
    # Evaluation harnesses call a token greedy when its logprob is the largest here, so where
    # several ids share a text the best of them must stand. Alternatives come best first.
    top: dict[str, float] = {}
    for alternative in token.alternatives:
        top.setdefault(token.text if alternative.id == token.id else alternative.text, alternative.logprob)
    top.setdefault(token.text, token.logprob)
    return top

"""The shapes in which OpenAI and vLLM report logprobs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from shardline_router.core.request import Alternative, PromptToken, Token
from shardline_router.dialects.openai.replies import (
    ChatLogprobs,
    CompletionLogprobs,
    PromptLogprobs,
    RankedLogprob,
    TokenLogprob,
    TopLogprob,
)
from shardline_router.http.encoding import encoded
from shardline_router.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0


def id_name(token: Token | PromptToken | Alternative) -> str:
    """What `return_tokens_as_token_ids` calls a token."""
    return f"token_id:{token.id}"


def chat_logprobs(tokens: Sequence[Token], tokenizer: Tokenizer, by_id: bool = False) -> ChatLogprobs:
    def top_entry(token: Token | Alternative) -> TopLogprob:
        name = id_name(token) if by_id else token.text
        logprob = max(token.logprob, LOWEST_LOGPROB)
        return {"token": name, "logprob": logprob, "bytes": list(tokenizer.token_bytes(token.id))}

    def entry(token: Token) -> TokenLogprob:
        return {**top_entry(token), "top_logprobs": list(map(top_entry, token.alternatives))}

    return {"content": encoded(map(entry, tokens))}


@dataclass(frozen=True, slots=True)
class Placed:
    """A token of a completion, with what it adds to the text and where."""

    token: Token | PromptToken
    text: str
    offset: int


def completion_logprobs(
    tokens: Sequence[Placed], alternatives: int, tokenizer: Tokenizer, by_id: bool
) -> CompletionLogprobs:
    if by_id:
        names = [id_name(placed.token) for placed in tokens]
        top = encoded(_top_logprobs_by_id(placed.token, alternatives) for placed in tokens)
    else:
        names = [placed.text for placed in tokens]
        top = encoded(_top_logprobs(placed, alternatives, tokenizer) for placed in tokens)
    return {
        "tokens": names,
        "token_logprobs": [placed.token.logprob for placed in tokens],
        "top_logprobs": top,
        "text_offset": [placed.offset for placed in tokens],
    }


def joined_logprobs(prompt: CompletionLogprobs, answer: CompletionLogprobs) -> CompletionLogprobs:
    return {
        "tokens": prompt["tokens"] + answer["tokens"],
        "token_logprobs": prompt["token_logprobs"] + answer["token_logprobs"],
        "top_logprobs": prompt["top_logprobs"] + answer["top_logprobs"],
        "text_offset": prompt["text_offset"] + answer["text_offset"],
    }


def _top_logprobs(placed: Placed, count: int, tokenizer: Tokenizer) -> dict[str, float] | None:
    """By text, best first. An alternative that has no text of its own goes by its bytes, as at OpenAI."""
    token = placed.token
    if token.logprob is None:
        return None
    top: dict[str, float] = {}
    for alternative in islice(token.alternatives, count):
        key = placed.text
        if alternative.id != token.id:
            data = tokenizer.token_bytes(alternative.id)
            key = data.decode(errors="replace")
            if key.encode() != data or key == placed.text or key in top:
                key = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        top.setdefault(key, alternative.logprob)
    top.setdefault(placed.text, token.logprob)
    return top


def _top_logprobs_by_id(token: Token | PromptToken, count: int) -> dict[str, float] | None:
    if token.logprob is None:
        return None
    top = {id_name(alternative): alternative.logprob for alternative in islice(token.alternatives, count)}
    top.setdefault(id_name(token), token.logprob)
    return top


def prompt_logprobs(prefill: Iterable[PromptToken], alternatives: int) -> PromptLogprobs:
    """vLLM's list: for each token but the first, itself and its alternatives by id."""

    def entry(token: PromptToken) -> dict[str, RankedLogprob] | None:
        if token.logprob is None:
            return None
        by_id: dict[str, RankedLogprob] = {}
        by_id[str(token.id)] = {"logprob": token.logprob, "rank": token.rank, "decoded_token": token.text}
        for rank, other in enumerate(islice(token.alternatives, alternatives), start=1):
            by_id[str(other.id)] = {"logprob": other.logprob, "rank": rank, "decoded_token": other.text}
        return by_id

    return encoded(map(entry, prefill))

"""The tokens that an llguidance matcher allows next, also where the text that it forces would be misspelled."""

import re

from llguidance import LLMatcher, LLTokenizer

_FORCED_SPECIAL = re.compile(rb"\xff\[(\d+)\]")


def compute_mask(matcher: LLMatcher, tokenizer: LLTokenizer) -> bytes:
    """One bit for each token, in whole 32-bit words.

    llguidance spells forced text with the model's tokenizer. That would turn `<s>` in an enum into the special token,
    and may normalize the text into other bytes. Until such text is behind, its next token is chosen here.
    """
    size = (tokenizer.vocab_size + 31) // 32 * 4
    if tokenizer.is_canonical and not matcher.is_stopped() and (forced := matcher.compute_ff_bytes()):
        pieces = _FORCED_SPECIAL.split(forced)
        if not all(_is_spelled_right(text, tokenizer) for text in pieces[::2]):
            token = _first_token(pieces[0], tokenizer) if pieces[0] else int(pieces[1])
            if token is not None:
                return (1 << token).to_bytes(size, "little")
    return matcher.compute_bitmask()[:size]  # llguidance leaves room for one more token.


def _is_spelled_right(text: bytes, tokenizer: LLTokenizer) -> bool:
    tokens = tokenizer.tokenize_bytes(text)
    return tokenizer.decode_bytes(tokens) == text and not any(map(tokenizer.is_special_token, tokens))


def _first_token(text: bytes, tokenizer: LLTokenizer) -> int | None:
    """An ordinary token that `text` begins with: the tokenizer's own choice, or else a long one, or else one byte."""
    spellings = (
        tokenizer.tokenize_bytes(text),
        tokenizer.greedy_tokenize(text.decode(errors="ignore")),
        tokenizer.tokenize_bytes(text[:1]),
    )
    for token in (tokens[0] for tokens in spellings if tokens):
        if not tokenizer.is_special_token(token) and text.startswith(tokenizer.decode_bytes([token])):
            return token
    return None

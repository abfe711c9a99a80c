"""The end of a long text, so that keeping its last tokens costs in proportion to them.

A tokenizer takes some 300 bytes of memory for each byte of text.
"""

import string
from collections.abc import Iterator

CUT_MARGIN_TOKENS = 64
"""Cutting a text changes only the few tokens beside the cut."""
SHORTEST_ENDING = 16_384
# A run of digits, or of one character, is split from its start on: in threes, or in powers of two.
RUN_PERIOD = 3 * 256


def endings(text: str, tokens: int) -> Iterator[str]:
    """Ever longer ends of `text`, from one that is likely to have so many tokens up to the whole."""
    length = max(4 * (tokens + CUT_MARGIN_TOKENS), SHORTEST_ENDING)
    while 2 * length < len(text):
        cut = len(text) - length
        alike = string.digits if text[cut] in string.digits else text[cut]
        run_start = len(text[:cut].rstrip(alike))
        yield text[cut - (cut - run_start) % RUN_PERIOD :]
        length *= 2
    yield text

"""Truncating reads only the end of a text, and gives the ids that reading all of it gives."""

import random

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from tests.router.text.test_text import byte_fallback, load, metaspace


def digits_in_threes():
    """As Llama 3, with long tokens for runs of `=`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in "0123456789" for b in "0123456789"] + [("=" * 2**n,) * 2 for n in range(6)]
    pieces = ["<unk>", "<s>", "</s>", *alphabet, *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    threes = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([threes, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.mark.parametrize("build", [digits_in_threes, byte_fallback, metaspace])
def test_the_last_tokens_are_those_of_the_whole_text(tmp_path, build):
    tokenizer, reference = load(tmp_path, build)
    draw = random.Random(1)
    digits = "".join(draw.choices("0123456789", k=34_000))
    prose = " ".join(draw.choices(["the", "ferry", "at", "海", "żółw"], k=9000))
    for text in (digits, "the " + digits + "1", "a" + digits + "12", "a" + "=" * 34_001, prose):
        whole = reference.encode(text)
        leading = whole.ids[:1] if whole.special_tokens_mask[0] else []
        expected = whole.ids if len(whole.ids) <= 100 else leading + whole.ids[len(leading) - 100 :]
        assert tokenizer.encode(text, truncate=100) == expected, text[:9]


def test_two_megabytes_of_digits_are_not_tokenized_to_keep_a_hundred(tmp_path):
    tokenizer, _ = load(tmp_path)
    backend, read = tokenizer.backend, []

    class Counting:
        def encode_batch_fast(self, texts, **options):
            read.extend(map(len, texts))
            return backend.encode_batch_fast(texts, **options)

    tokenizer.backend = Counting()

    assert len(tokenizer.encode("1234567" * 285_000, truncate=100)) == 100
    assert sum(read) < 20_000

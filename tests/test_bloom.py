"""transformers-bloom-inference passed its fields to `generate`, so that is what its route must agree with."""

import pytest
import torch
from tokenizers import Tokenizer

from tests.checkpoints import stock_model, tiny_checkpoint
from tests.in_process import serve_checkpoint

TEXTS = ["a", "ab ab ab ab ab ab"]
RULES = [
    {},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2},
    {"forced_bos_token_id": 70, "forced_eos_token_id": 71},
    {"no_repeat_ngram_size": 2, "forced_bos_token_id": 70, "forced_eos_token_id": 70},
]


@pytest.mark.parametrize("family", ["bloom", "t5"])
async def test_banned_ngrams_and_forced_tokens_are_those_of_transformers(family, tmp_path):
    path = tiny_checkpoint(family, tmp_path)
    model, tokenizer = stock_model(path), Tokenizer.from_file(str(path / "tokenizer.json"))

    def expected(text, rules):
        ids = tokenizer.encode(text).ids
        (output,) = model.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False, **rules).tolist()
        return tokenizer.decode(output[1 if model.config.is_encoder_decoder else len(ids) :])

    answers = set()
    async with serve_checkpoint(path) as wire:
        for rules in RULES:
            reply = await wire.post("/generate/", {"text": TEXTS, "max_new_tokens": 24} | rules)
            assert reply.json["text"] == [expected(text, rules) for text in TEXTS], rules
            answers.add(tuple(reply.json["text"]))

    assert len(answers) == len(RULES), "a rule changed nothing, so it was not tested"

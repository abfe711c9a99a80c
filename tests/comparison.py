"""transformers as the independent answer to what a model generates."""

import random

import pytest
import torch

from tests.checkpoints import SPECIAL_TOKENS, VOCAB_SIZE
from tests.harness import request


def random_prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(len(SPECIAL_TOKENS), VOCAB_SIZE) for _ in range(length)] for length in lengths]


def ask(shards, prompts, max_new_tokens=6, *, chunk=None, **fields):
    """Generate from prompts, which for an encoder-decoder are sources."""
    start = shards.engines[0].runner.model.spec.decoder_start_token_id
    requests = [
        request(prompt, max_new_tokens, **fields)
        if start is None
        else request([start], max_new_tokens, source_ids=prompt, **fields)
        for prompt in prompts
    ]
    return shards.generate(requests, chunk=chunk)


@torch.no_grad()
def assert_greedy(stock, prompt, ids, logprobs):
    """Each token must be the stock model's best after those before it, which makes `ids` its greedy answer.

    Returns the stock model's logprobs.
    """
    assert ids, "nothing was generated"
    if stock.config.is_encoder_decoder:
        decoded = torch.tensor([[stock.config.decoder_start_token_id, *ids[:-1]]])
        logits = stock(input_ids=torch.tensor([prompt]), decoder_input_ids=decoded).logits
    else:
        logits = stock(input_ids=torch.tensor([prompt + ids[:-1]]), use_cache=False, logits_to_keep=len(ids)).logits
    expected = logits[0, -len(ids) :].log_softmax(dim=1).max(dim=1)
    assert ids == expected.indices.tolist()
    assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)
    return expected.values.tolist()


def assert_like_stock(shards, stock, lengths=(37, 1, 18)):
    """Serve prompts together, in chunks that leave some steps without any output row."""
    prompts = random_prompts(*lengths)
    for together in (prompts, prompts[:1]):
        for prompt, answer in zip(together, ask(shards, together, chunk=13), strict=True):
            assert not answer.error
            assert_greedy(stock, prompt, answer.ids, answer.logprobs)

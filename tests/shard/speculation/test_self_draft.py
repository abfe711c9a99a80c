"""Deep in a context, the self-draft skips the middle of the KV cache."""

import pytest
import torch

from shardline_shard.speculation import self_draft
from tests.checkpoints import stock_model, tiny_checkpoint
from tests.comparison import random_prompts
from tests.harness import Shards, request
from tests.speculators import record_drafts

WINDOW, FIRST = 24, 16


@pytest.fixture
def drafted(monkeypatch):
    """A list that gets a sequence's tokens and its drafts. The copy is exact, and its window is small."""
    for name, value in {"MIN_WEIGHTS": 0, "WINDOW_SHARE": 0, "LEAST_WINDOW": WINDOW, "FIRST_BLOCKS": 1}.items():
        monkeypatch.setattr(self_draft, name, value)
    monkeypatch.setattr(self_draft, "SelfDraftOnLoad", self_draft.SelfDraftOnLoad().for_routers)
    return record_drafts(monkeypatch, self_draft.SelfDraftSpeculator)


@torch.no_grad()
def guesses(model, tokens, count):
    """From transformers, with the middle hidden from the last token and from the drafts."""
    last = len(tokens) - 1
    for _ in range(count):
        mask = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)
        mask[last:, FIRST : (last - WINDOW) // 16 * 16] = -torch.inf
        tokens = [*tokens, int(model(torch.tensor([tokens]), attention_mask=mask[None, None]).logits[0, -1].argmax())]
    return tokens[-count:]


def test_drafts_are_those_of_transformers_with_the_middle_hidden(tmp_path, drafted):
    path, requests = tiny_checkpoint("llama", tmp_path), [request(prompt, 30) for prompt in random_prompts(120, 45)]
    with Shards(path, speculate=3) as shards, Shards(path) as plain:
        answers = shards.generate(requests)
        assert [answer.content for answer in answers] == [answer.content for answer in plain.generate(requests)]

    model = stock_model(path)
    assert any(
        drafts != answers[0].ids[len(tokens) - 120 :][: len(drafts)] for tokens, drafts in drafted if len(tokens) > 120
    )
    for tokens, drafts in drafted:
        assert drafts == guesses(model, tokens, len(drafts))


def test_it_drafts_beside_sliding_windows_and_leaves_answers_alone(tmp_path, drafted):
    path, requests = tiny_checkpoint("gemma2", tmp_path), [request(prompt, 30) for prompt in random_prompts(120)]
    with Shards(path, speculate=3) as shards, Shards(path) as plain:
        assert shards.generate(requests)[0].content == plain.generate(requests)[0].content
    assert drafted

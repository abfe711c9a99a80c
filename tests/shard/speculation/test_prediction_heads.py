"""A checkpoint's multi-token-prediction head drafts what transformers' own would."""

import pytest
import torch
from transformers.modeling_layers import MtpModel

from tests.checkpoints import edit_tensors, stock_model, tiny_checkpoint
from tests.comparison import random_prompts
from tests.harness import Shards, request
from tests.overlap import Overlapped
from tests.speculators import add_prediction_head, record_drafts


def stock_head(path):
    model = stock_model(path)
    model.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    model._keys_to_ignore_on_load_unexpected = ["^mtp", r"layers\.2"]  # which it knows for the published sizes only
    head = MtpModel.from_pretrained(model)

    @torch.no_grad()
    def guesses(tokens, count):
        states = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        following = tokens[1:]
        for _ in range(count):
            positions = torch.arange(len(following))[None]
            result = head.forward_layer(0, states, positions, None, input_ids=torch.tensor([following]))[:, -1:]
            following = [*following, int(model.lm_head(result).argmax())]
            states = torch.cat([states, result], dim=1)
        return following[-count:]

    return guesses


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_5_text", 1), ("glm4_moe", 2), ("deepseek_v3", 1)])
def test_drafts_equal_those_of_transformers(tmp_path, monkeypatch, family, ranks):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]} if "qwen" in family else {}
    path = add_prediction_head(tiny_checkpoint(family, tmp_path, **layers), like=1)
    drafted = record_drafts(monkeypatch)
    with Shards(path, ranks, speculate=3) as shards:
        assert shards.info.speculator == "mtp"
        shards.generate([request(prompt, 8) for prompt in random_prompts(37, 2, 18)], chunk=13)

    guesses = stock_head(path)
    assert len(drafted) > 8 and max(len(drafts) for _, drafts in drafted) == 3
    for tokens, drafts in drafted:
        assert drafts == guesses(tokens, len(drafts))


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_drafts_are_the_same_when_made_before_the_host_knows_what_was_accepted(tmp_path, monkeypatch, family):
    path = add_prediction_head(tiny_checkpoint(family, tmp_path), like=1)
    # With the target's noise and a high temperature, many drafts are right and many are not.
    requests = [request(prompt, 40, temperature=2, seed=len(prompt)) for prompt in random_prompts(14, 3, 9)]
    drafted = record_drafts(monkeypatch)
    with Shards(path, speculate=3) as shards:
        shards.engines[0].drafter._prompt_lookup = None
        expected = [answer.content for answer in shards.generate(requests)]
        waited = {tuple(tokens): drafts for tokens, drafts in drafted}
        drafted.clear()
        overlapped = Overlapped(shards)
        answers = overlapped.generate(requests)

    assert [answer.content for answer in answers] == expected
    accepted = {generation.drafts_accepted for answer in answers for generation in answer.generations}
    assert {0, 1, 2} <= accepted and overlapped.seen["drafts after unread drafts"] > 8
    compared = [(drafts, waited[tuple(tokens)]) for tokens, drafts in drafted if tuple(tokens) in waited]
    assert len(compared) > 20
    for drafts, others in compared:
        assert drafts[: len(others)] == others[: len(drafts)]


def test_the_head_is_left_out_by_its_flag_or_when_a_part_is_missing(tmp_path, caplog):
    path = add_prediction_head(tiny_checkpoint("qwen3_5_text", tmp_path), like=1)
    with Shards(path, speculate=3, disable_prediction_head=True) as shards:
        assert shards.info.speculator == "ngram"
    edit_tensors(path, lambda tensors: {name: tensor for name, tensor in tensors.items() if name != "mtp.fc.weight"})
    with Shards(path, speculate=3) as shards:
        assert shards.info.speculator == "ngram"
    assert "mtp.fc" in caplog.text

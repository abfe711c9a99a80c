"""A prediction saves steps and changes nothing else: on the real engine, under the real scheduler, and over HTTP."""

import random
from collections import Counter

import pytest

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.speculation import self_draft
from shardline_shard.speculation.costs import Costs
from tests.checkpoints import copied_checkpoint, shared_checkpoint
from tests.harness import Shards, request
from tests.in_process import serve_checkpoint
from tests.speculators import add_prediction_head, nearby_model
from tests.test_reproducibility import SMALL_CACHE, random_request, serve_together


def edited(token_ids, rng):
    """Replace, insert or delete a few tokens, in up to three places."""
    token_ids = list(token_ids)
    for _ in range(rng.randint(0, 3)):
        start = rng.randrange(len(token_ids) + 1)
        token_ids[start : start + rng.randint(0, 3)] = rng.choices(range(3, 259), k=rng.randint(0, 3))
    return token_ids


def predicting(admit, prediction):
    predicted = pb.Admit(prediction=prediction)
    predicted.MergeFrom(admit)
    return predicted


@pytest.mark.parametrize(
    ("family", "speculator", "ranks", "ahead"),
    [
        ("gemma2", "", 1, True),
        ("qwen3_5_text", "", 1, False),
        ("llama", "self", 1, False),
        pytest.param("llama", "draft", 2, False, marks=pytest.mark.long),
        pytest.param("qwen3_5_text", "mtp", 1, True, marks=pytest.mark.long),
        pytest.param("nemotron_h", "ngram", 1, False, marks=pytest.mark.long),
        pytest.param("t5", "ngram", 1, False, marks=pytest.mark.long),
    ],
)
def test_no_prediction_changes_an_answer(tmp_path, monkeypatch, family, speculator, ranks, ahead):
    """The requests mix sampling, penalties and grammars, in a cache so small that they are preempted."""
    path = copied_checkpoint(family, tmp_path / "model")
    speculation = {"speculate": 3 if speculator else 0}
    if speculator == "self":
        monkeypatch.setattr(self_draft, "MIN_WEIGHTS", 0)
    elif speculator == "draft":
        speculation["draft_model_path"] = str(nearby_model(path, tmp_path / "draft"))
    elif speculator == "mtp":
        add_prediction_head(path, like=1)
    rng, seen = random.Random(family + speculator), Counter()
    prefixes = [rng.choices(range(3, 259), k=70)]

    with Shards(path, ranks) as plain, Shards(path, ranks, **speculation, **SMALL_CACHE) as busy:
        assert busy.info.speculator == speculator
        for _ in range(16):
            requests = [random_request(rng, prefixes, family == "t5", adapters=0) for _ in range(6)]
            alone = [plain.generate([asked])[0] for asked in requests]
            predicted = [predicting(asked, edited(each.ids, rng)) for asked, each in zip(requests, alone, strict=True)]
            answers = serve_together(busy, predicted, rng, seen, ahead)
            for asked, answer, expected in zip(requests, answers, alone, strict=True):
                assert answer.content == expected.content
                if answer.drafts_accepted:
                    seen["sampled"] += asked.sampling.temperature > 0
                    seen["grammars"] += bool(asked.constraint.grammar)
                    seen["rejections"] += any(g.drafts_accepted < g.drafts_proposed for g in answer.generations)
            if all(seen[event] for event in ("preemptions", "sampled", "grammars", "rejections")):
                return
    pytest.fail(f"the mixes were too tame to show anything: {seen}")


class CpuCosts(Costs):
    """Eight rows double a step's time, as on a CPU, whatever the clock says."""

    def record_step(self, rows, seconds):
        pass


def test_a_replay_takes_few_steps_an_edit_a_few_more_and_a_wrong_prediction_wastes_few_rows():
    rng = random.Random(0)
    asked = request([5, 6, 7], max_new_tokens=240, temperature=2.0, seed=1)
    with Shards(shared_checkpoint("llama")) as shards:
        shards.engines[0].drafter._costs = CpuCosts(free_rows=8)
        (plain,) = shards.generate([asked])

        def steps_and_wasted_rows(prediction):
            (answer,) = shards.generate([predicting(asked, prediction)])
            assert answer.content == plain.content
            return len(answer.generations), sum(g.drafts_proposed - g.drafts_accepted for g in answer.generations)

        steps, wasted = steps_and_wasted_rows(plain.ids)
        assert steps <= 6 and wasted == 0
        steps, _ = steps_and_wasted_rows([*plain.ids[:80], 3, 4, *plain.ids[80:150], *plain.ids[160:]])
        assert steps <= 30
        _, wasted = steps_and_wasted_rows(rng.choices(range(3, 259), k=240))
        assert wasted <= 40


async def test_an_answer_is_audited_and_counted_over_http():
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60, "ignore_eos": True, "seed": 3}
    body |= {"logprobs": True, "return_token_ids": True}
    async with serve_checkpoint(shared_checkpoint("llama")) as wire:

        async def ask(content, **fields):
            prediction = {"type": "content", "content": content}
            return await wire.post("/v1/chat/completions", body | {"prediction": prediction} | fields)

        def counts(usage):
            details = usage["completion_tokens_details"]
            return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]

        original = (await wire.post("/v1/chat/completions", body)).json
        token_ids = original["choices"][0]["token_ids"]
        assert "completion_tokens_details" not in original["usage"]

        replay = await ask(token_ids)
        assert (replay.json["choices"], counts(replay.json["usage"])) == (original["choices"], (60, 0))
        assert int(replay.headers["x-skipped-tokens"]) > 50 and "x-ignored-parameters" not in replay.headers
        forged = (await ask([*token_ids[:30], token_ids[30] ^ 1, *token_ids[31:]])).json
        assert (forged["choices"], counts(forged["usage"])) == (original["choices"], (59, 1))

        # The bias makes the answer a run of one letter, which is one token in this vocabulary.
        letters = {"logit_bias": {wire.service.tokenizer.token_id("a"): 100}, "max_tokens": 10, "n": 2}
        parts = [{"type": "text", "text": "a" * 10}, {"type": "text", "text": "bcd"}]
        for content in (parts, "a" * 10 + "bcd"):
            assert counts((await ask(content, **letters)).json["usage"]) == (20, 6)
        streamed = await ask(parts, **letters, stream=True, stream_options={"include_usage": True})
        assert b'"accepted_prediction_tokens":20,"rejected_prediction_tokens":6' in streamed.data

        for harmless in ("", [], "z" * 1_000_000):
            assert (await ask(harmless)).json["choices"] == original["choices"]
        for bad in ([-1], [10**6], 7, [{"type": "image"}]):
            refusal = await ask(bad)
            assert refusal.status == 400 and "prediction" in refusal.json["error"]["message"]

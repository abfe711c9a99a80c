"""`/v1/decisions` and `/v1/systemone` over a real shard, against transformers, and the rows that they compute."""

import base64

import pytest
import torch
import transformers

from shardline_router.dialects.decisions.openai_form import DecisionsReply
from shardline_router.dialects.decisions.system_one import SystemOneReply
from tests.checkpoints import shared_checkpoint, stock_model
from tests.in_process import count_work, serve_checkpoint
from tests.router.dialects.reply_types import checked
from tests.router.wire import serve
from tests.vision import encoded, picture, tiny_vision_checkpoint

STATE = "I was charged twice for the ferry, and nobody has answered my letters. " * 3
QUESTIONS = [
    {"type": "predicate", "name": "refund", "instructions": "Is a refund due?"},
    {
        "type": "choice",
        "instructions": "Which team?",
        "choices": [{"value": "billing", "description": "money"}, {"value": "boats"}, {"value": True}],
    },
    {"type": "score", "name": "mood", "instructions": "How angry?", "levels": [{"label": "calm"}, {"label": "cross"}]},
]
ASKED = [
    "Is a refund due?\nA. Yes\nB. No",
    "Which team?\nA. billing: money\nB. boats\nC. true",
    "How angry?\nA. calm\nB. cross",
]


def letter_probabilities(model, tokenizer, asked):
    """Return the prompt's ids, and the model's own probability of each option's letter."""
    content = f"{STATE}\n\nQuestion: {asked}\nAnswer with the letter of the best option."
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "Answer:"}]
    text = tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    ids = tokenizer.encode(text, add_special_tokens=False)
    letters = tokenizer.convert_tokens_to_ids(list("ABC"[: asked.count("\n")]))
    with torch.no_grad():
        return ids, model(torch.tensor([ids])).logits[0, -1].softmax(dim=0)[letters]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "falcon"], ids=["paged", "recurrent", "stock"])
async def test_probabilities_are_the_models_and_the_state_is_computed_once(family, monkeypatch):
    path = shared_checkpoint(family)
    model, tokenizer = stock_model(path), transformers.PreTrainedTokenizerFast.from_pretrained(path)
    prompts, masses = zip(*(letter_probabilities(model, tokenizer, asked) for asked in ASKED), strict=True)
    refund, team, mood = [(mass / mass.sum()).tolist() for mass in masses]
    work = count_work(monkeypatch)
    async with serve_checkpoint(path, max_top_n_tokens=0) as wire:
        reply = checked(
            DecisionsReply, (await wire.post("/v1/decisions", {"input": STATE, "questions": QUESTIONS})).json
        )
        rows = work.rows
        (alone,) = (await wire.post("/v1/decisions", {"input": STATE, "questions": QUESTIONS[2:]})).json["answers"]

    predicate, choice, score = reply["answers"]
    assert predicate == {"type": "predicate", "name": "refund", "probability": pytest.approx(refund[0], abs=1e-4)}
    assert [each["probability"] for each in choice["probabilities"]] == pytest.approx(team, abs=1e-4)
    assert choice["choice"] == ["billing", "boats", True][team.index(max(team))]
    assert choice["confidence"] == pytest.approx(masses[1].max().item(), rel=1e-3)
    assert score["score"] == pytest.approx(mood[1], abs=1e-4)
    if family != "falcon":  # Native models give the same bits with and without the shared prefix.
        assert alone == score

    shared = next(index for index, ids in enumerate(zip(*prompts, strict=False)) if len(set(ids)) > 1)
    total = sum(map(len, prompts))
    assert shared > len(STATE) and rows == total - 2 * shared
    assert reply["usage"]["input_tokens"] == total
    assert reply["usage"]["input_tokens_details"]["cached_tokens"] == 2 * shared


async def test_system_one_asks_the_same_questions():
    questions = {
        "refund": {"type": "noul", "instructions": "Is a refund due?"},
        "team": {
            "type": "choice",
            "instructions": "Which team?",
            "criteria": {"billing": "money", "boats": None, "true": None},
        },
        "mood": {"type": "score", "instructions": "How angry?", "criteria": ["calm", "cross"]},
    }
    state = {"ticket": STATE}
    as_items = [{"role": "user", "content": [{"type": "input_json", "data": state}]}]
    async with serve_checkpoint(shared_checkpoint("llama")) as wire:
        reply = await wire.post("/v1/systemone", {"state": state, "questions": questions})
        refund, team, mood = (await wire.post("/v1/decisions", {"input": as_items, "questions": QUESTIONS})).json[
            "answers"
        ]

    answers = checked(SystemOneReply, reply.json)["answers"]
    assert answers["refund"] == {"type": "noul", "noul": refund["probability"]}
    assert list(answers["team"]["probabilities"].values()) == [each["probability"] for each in team["probabilities"]]
    assert (answers["mood"]["score"], answers["mood"]["legend"]) == (mood["score"], {"0": "calm", "1": "cross"})


async def test_a_states_image_is_encoded_once_and_a_questions_own_is_not_shared(tmp_path, monkeypatch):
    def image(seed):
        return {"type": "input_image", "image_url": "data:;base64," + base64.b64encode(encoded(picture(seed))).decode()}

    tiny_vision_checkpoint(tmp_path)
    body = {"input": [{"role": "user", "content": [image(0)]}]}
    questions = [{"type": "predicate", "instructions": [image(seed)]} for seed in (1, 2)]
    work = count_work(monkeypatch)
    async with serve_checkpoint(tmp_path, prefix_caching=False) as wire:

        async def answers(asked):
            return (await wire.post("/v1/decisions", body | {"questions": asked})).json["answers"]

        await answers(QUESTIONS)
        assert work.encodings == 1
        first, second = await answers(questions)
        assert [first, second] == await answers(questions[:1]) + await answers(questions[1:]) and first != second

        broken = {"state": "", "images": ["AAAA"], "questions": {"a": {"type": "noul", "instructions": "?"}}}
        assert (await wire.post("/v1/systemone", broken)).status == 400


async def test_bad_questions_are_named(tmp_path):
    def choice(*values):
        return {"questions": [{"type": "choice", "instructions": "?", "choices": [{"value": each} for each in values]}]}

    def part(**fields):
        return {"input": [{"role": "user", "content": [fields]}]}

    refused = [
        ({"questions": []}, "`questions`"),
        ({"questions": [{"type": "essay", "instructions": "?"}]}, "'predicate', 'choice', 'score'"),
        (choice("a"), "`questions[0].choices`"),
        (choice("a", "a"), "a `value` of its own"),
        (choice(*map(str, range(27))), "label only 26 options"),
        (part(type="input_image", image_url="data:;base64,AA"), "takes no images"),
        (part(type="input_file", file_id="a"), "'input_file' is not served"),
        ({"input": "a" * 100_000, "questions": QUESTIONS * 130}, "in several calls"),
        ({"input": "a" * 3000}, "too long"),
    ]
    async with serve(tmp_path) as wire:
        for fields, message in refused:
            reply = await wire.post("/v1/decisions", {"input": STATE, "questions": QUESTIONS} | fields)
            assert reply.status == 400 and message in reply.json["error"]["message"], reply.data
        assert not wire.shards.admits

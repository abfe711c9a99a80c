"""The classification routes over a real shard, against transformers' models and its pipeline."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import AsyncInferenceClient

from shardline_common.process.errors import LaunchError
from tests.checkpoints import edit_config
from tests.embedders import tiny_embedder
from tests.harness import Shards
from tests.in_process import serve_checkpoint

TEXTS = ["The keeper sleeps.", "A storm came over the sea."]
LABELS = {"num_labels": 3, "id2label": {0: "calm", 1: "rough", 2: "foggy"}}


def close(found, expected):
    assert [each["label"] for each in found] == [each["label"] for each in expected]
    np.testing.assert_allclose([each["score"] for each in found], [each["score"] for each in expected], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", LABELS),
        ("distilbert", {"num_labels": 2}),
        ("roberta", LABELS | {"problem_type": "multi_label_classification"}),
        ("qwen3", LABELS),
        ("llama", {"problem_type": "regression"}),
    ],
)
async def test_scores_are_those_of_transformers_pipeline(tmp_path, family, config):
    stock = tiny_embedder(family, tmp_path, reranks=True, **config)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family in ("bert", "roberta"))]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path, model_input_names=names)
    pipeline = transformers.pipeline("text-classification", stock, tokenizer=tokenizer, device="cpu")
    singles = pipeline(TEXTS, top_k=None)
    logits = pipeline(TEXTS, top_k=None, function_to_apply="none")
    (pair,) = pipeline([{"text": TEXTS[0], "text_pair": TEXTS[1]}], top_k=None)

    async with serve_checkpoint(tmp_path) as wire:
        close((await wire.post("/predict", {"inputs": TEXTS[0]})).json, singles[0])
        close((await wire.post("/", {"inputs": TEXTS[0], "raw_scores": True})).json, logits[0])
        if family != "llama":  # A decoder with one label is a reranker, whose pairs go through its template.
            close((await wire.post("/predict", {"inputs": TEXTS})).json, pair)
            mixed = (await wire.post("/predict", {"inputs": [TEXTS[1:], TEXTS]})).json
            close(mixed[0], singles[1])
            close(mixed[1], pair)

        for expected, use_activation in [(singles, True), (logits, False)]:
            reply = (await wire.post("/classify", {"input": TEXTS, "use_activation": use_activation})).json
            for entry, predictions in zip(reply["data"], expected, strict=True):
                scores = {each["label"]: each["score"] for each in predictions}
                in_order = [scores[label] for label in stock.config.id2label.values()]
                np.testing.assert_allclose(entry["probs"], in_order, atol=1e-4)
                assert (entry["label"], entry["num_classes"]) == (predictions[0]["label"], len(scores))
        assert reply["usage"]["prompt_tokens"] == sum(len(text) + 2 for text in TEXTS)


async def test_a_reward_model_scores_a_conversation_through_its_template(tmp_path):
    stock = tiny_embedder("llama", tmp_path, reranks=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[1]}]
    inputs = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
    with torch.no_grad():
        reward = stock(**inputs).logits.item()

    async with serve_checkpoint(tmp_path) as wire:
        reply = (await wire.post("/v1/classify", {"messages": messages, "use_activation": False})).json
        assert reply["data"][0]["probs"] == [pytest.approx(reward, abs=1e-4)]
        length = reply["usage"]["prompt_tokens"]

        messages[1]["content"] += "</s>"  # An answer cannot end its own turn to raise its reward.
        reply = (await wire.post("/classify", {"messages": messages})).json
        assert reply["usage"]["prompt_tokens"] == length + len("</s>")


async def test_the_hubs_client_works_and_bad_inputs_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # It also blocks calls to loopback.
    tiny_embedder("bert", tmp_path, reranks=True, **LABELS)
    refused = [
        ("/predict", {"inputs": []}, "`inputs` must have 1 to 2048 entries"),
        ("/predict", {"inputs": ["a", "b", "c"]}, "at most 2 items"),
        ("/predict", {"inputs": [["a"], ["", "b"]]}, "without a first text at index 1"),
        ("/classify", {"input": ["a", "b" * 200]}, "at most 130 tokens. Given: 202 at index 1"),
        ("/classify", {}, "either `input` or `messages`"),
        ("/v1/embeddings", {"input": "a"}, "it is a classifier; use /classify"),
        ("/rerank", {"query": "a", "texts": ["b"]}, "it is a classifier; use /classify"),
    ]
    async with serve_checkpoint(tmp_path) as wire, AsyncInferenceClient(f"http://127.0.0.1:{wire.port}") as client:
        predictions = (await wire.post("/predict", {"inputs": TEXTS[0]})).json
        close(await client.text_classification(TEXTS[0]), predictions)
        close(await client.text_classification(TEXTS[0], top_k=2), predictions[:2])
        assert (await wire.post("/predict", {"inputs": "b" * 200})).headers["x-truncated-inputs"] == "1"
        for path, body, message in refused:
            reply = await wire.post(path, body)
            assert reply.status in (400, 422) and message in reply.data.decode(), reply.data


def test_labels_must_fit_the_head(tmp_path):
    tiny_embedder("bert", tmp_path, reranks=True, **LABELS)
    with pytest.raises(LaunchError, match="has 2 labels, but the checkpoint's classifier gives 3"):
        Shards(edit_config(tmp_path, id2label={0: "no", 1: "yes"}))

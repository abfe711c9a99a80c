"""lm-eval's `local-completions` scores a task through the server as transformers scores it in process."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardline_common.settings import DEFAULT_MODEL
from tests import clients
from tests.server import launch

pytestmark = pytest.mark.long

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "Lima", "a large żółw"], "answer": 0},
    {"text": "Monday, Tuesday, Wednesday,", "choices": ["March", "Thursday, Friday", "blue"], "answer": 1},
    {"text": "Water freezes when it gets very", "choices": ["loud", "hot and dry", "cold"], "answer": 2},
]


def evaluate(url, directory):
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.evaluator import evaluate
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    config = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": f"{directory}/quiz.json"}, "cache_dir": directory},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    # No tokenizer is named: lm-eval finds the server's own.
    model = LocalCompletionsAPI(base_url=f"{url}/v1/completions", model="tgi", batch_size=5)
    results = evaluate(model, {"quiz": ConfigurableTask(config=config)}, bootstrap_iters=0)
    return [sample["filtered_resps"] for sample in results["samples"]["quiz"]]


def test_log_likelihoods_equal_those_of_transformers(hub_model, tmp_path):
    (tmp_path / "quiz.json").write_text(json.dumps(QUESTIONS))
    tokenizer = AutoTokenizer.from_pretrained(hub_model(DEFAULT_MODEL))
    model = AutoModelForCausalLM.from_pretrained(hub_model(DEFAULT_MODEL), dtype=torch.float32)

    with launch(DEFAULT_MODEL, "--dtype", "float32") as server:
        scored = clients.run(evaluate, server.url, str(tmp_path))

    for question, scores in zip(QUESTIONS, scored, strict=True):
        context = len(tokenizer.encode(question["text"]))
        for choice, (likelihood, is_greedy) in zip(question["choices"], scores, strict=True):
            ids = torch.tensor(tokenizer.encode(f"{question['text']} {choice}"))
            with torch.no_grad():
                logprobs = model(ids[None]).logits[0, context - 1 : -1].log_softmax(-1)
            assert likelihood == pytest.approx(logprobs.gather(1, ids[context:, None]).sum().item(), abs=1e-3)
            assert is_greedy == torch.equal(logprobs.argmax(-1), ids[context:])
    assert {is_greedy for scores in scored for _, is_greedy in scores} == {True, False}

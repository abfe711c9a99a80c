"""`shardline.LLM` over a real shard."""

import json
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from tokenizers import Tokenizer

import shardline
from tests.checkpoints import shared_checkpoint, stock_model, tiny_checkpoint
from tests.embedders import describe_pooling, tiny_embedder

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(path):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)]
    with shardline.LLM(path, max_concurrent_requests=8, threads=1, device="cpu") as llm:
        assert handlers == list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)))
        yield llm


def stock_answer(path, text, count):
    ids = Tokenizer.from_file(str(path / "tokenizer.json")).encode(text).ids
    output = stock_model(path).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return output[0, len(ids) :].tolist()


def test_prompts_and_chats_are_answered_as_by_transformers(llm, path):
    (text,), (chat,) = llm.generate("Hello", max_new_tokens=6), llm.chat(CHAT, max_tokens=6)

    assert [token.id for token in text.tokens] == stock_answer(path, "Hello", 6)
    assert [token.id for token in chat.tokens] == stock_answer(path, "<s>user\nHi</s><s>assistant\n", 6)
    assert (text.prompt_tokens, text.finish_reason) == (5, "length")
    assert [each.text for each in llm.chat([CHAT, CHAT], max_tokens=6)] == [chat.text] * 2


def test_far_more_prompts_than_the_limit_from_several_threads_come_back_in_order(llm):
    prompts = np.array(["x" * (1 + index) for index in range(24)])
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda n: llm.generate(prompts, max_new_tokens=2, n=n), (1, 2, 12)))

    for run, others in zip(runs, (0, 1, 11), strict=True):
        assert [(each.prompt_tokens, len(each.others)) for each in run] == [(len(each), others) for each in prompts]
        assert [each.text for each in run] == [each.text for each in runs[0]]


def test_sampling_and_grammars_work_and_results_can_leave_the_process(llm):
    sampled = [llm.generate("Hi", top_p=0.9, seed=seed, max_new_tokens=9, top_n_tokens=2)[0] for seed in (1, 1, 2)]
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    (call,) = llm.chat(CHAT, tools=[tool], tool_choice=tool, max_tokens=200)[0].tool_calls

    first, again, other = ([token.id for token in each.tokens] for each in sampled)
    assert first == again != other
    assert pickle.loads(pickle.dumps(sampled[0])) == sampled[0]
    assert llm.generate("Hi", choices=["yes", "no"])[0].text in ("yes", "no")
    assert (call.name, json.loads(call.arguments).keys()) == ("f", {"ok"})


def test_a_bad_input_is_named_and_need_not_cost_the_others(llm):
    prompts = ["Hi", None, "x" * 2000, [3, 4]]
    with pytest.raises(shardline.InvalidRequest, match="input 1"):
        llm.generate(prompts[:2], max_new_tokens=2)
    with pytest.raises(TypeError, match="max_length"):
        llm.generate("Hi", max_length=2)
    with pytest.raises(shardline.InvalidRequest, match="temperature"):
        llm.generate("Hi", temperature="hot")

    found = llm.generate(prompts, max_new_tokens=2, keep_errors=True)
    assert [each.error is None for each in found] == [True, False, False, True]
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ({"max_total_token": 9}, TypeError, "did you mean 'max_total_tokens'"),
        ({"dtype": "int4"}, ValueError, "dtype: expected one of"),
        ({"num_shard": 7}, shardline.LaunchError, "6 attention heads"),
    ],
)
def test_flags_are_checked_as_on_the_command_line(path, flags, error, message):
    with pytest.raises(error, match=message):
        shardline.LLM(path, **flags)


@pytest.mark.long
def test_embeddings_are_those_of_transformers(llm, tmp_path):
    model = tiny_embedder("bert", tmp_path)
    describe_pooling(tmp_path, "mean")
    texts = ["The tide", "x" * 500, "turns at noon"]
    with shardline.LLM(tmp_path, threads=1, device="cpu") as embedder:
        first, too_long, last = embedder.embed(texts, keep_errors=True)
        (cut,) = embedder.embed(texts[1], truncate="right", dimensions=8, normalize=True)

    for found in (first, last):
        ids = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(found.text).ids
        expected = model(torch.tensor([ids])).last_hidden_state[0].mean(0)
        assert found.vector == pytest.approx(expected.detach().numpy(), abs=1e-4)
    assert too_long.error and (len(cut.vector), np.linalg.norm(cut.vector)) == (8, pytest.approx(1))
    with pytest.raises(shardline.InvalidRequest, match="makes no embeddings"):
        llm.embed("The tide")


@pytest.mark.long
def test_a_lost_shard_is_started_again_until_that_is_an_error_and_closing_leaves_nothing(path):
    before = set(psutil.Process().children())
    with shardline.LLM(path, num_shard=2, threads=1, device="cpu", max_shard_restarts=1) as llm:
        expected = llm.generate("Hi", max_new_tokens=9)[0].text
        next(iter(set(psutil.Process().children()) - before)).kill()
        assert llm.generate("Hi", max_new_tokens=9)[0].text == expected
        shards = set(psutil.Process().children()) - before
        assert len(shards) == 2
        next(iter(shards)).kill()
        with pytest.raises(shardline.RequestError):
            llm.generate(["Hi"] * 9, max_new_tokens=99, keep_errors=True)

    assert not any(shard.is_running() for shard in shards)
    with pytest.raises(shardline.RequestError, match="closed"):
        llm.generate("Hi")


@pytest.mark.long
def test_a_program_keeps_its_output_and_ends_without_closing(path):
    code = f"""import shardline, sys
llm = shardline.LLM({str(path)!r}, log_level="info", threads=1)
print(llm.generate("Hi", regex="ok")[0].text, "torch" in sys.modules)"""
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PORT": "x"}, capture_output=True, text=True
    )

    assert (result.returncode, result.stdout) == (0, "ok False\n"), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.long
def test_a_rollout_has_ids_processed_logprobs_ranks_and_routed_experts():
    path, prompt = shared_checkpoint("qwen3_moe"), [5, 6, 7, 8]
    with shardline.LLM(path, threads=1, device="cpu", logprobs_mode="processed_logprobs") as llm:
        parameters = {"temperature": 2, "top_k": 3, "seed": 1, "ignore_eos": True, "max_tokens": 3, "top_n_tokens": 100}
        (first,) = llm.generate([prompt], n=64, prompt_top_n_tokens=100, return_routed_experts=True, **parameters)
        (stopped,) = llm.generate([prompt], stop_token_ids=first.token_ids[:1], **parameters)

    assert (first.prompt_token_ids, len(first.others), stopped.token_ids) == (prompt, 63, first.token_ids[:1])
    assert [np.exp([each.logprob for each in token.alternatives]).sum() for token in first.tokens] == pytest.approx(
        [1] * 3
    )
    assert all(token.rank > 0 and len(token.alternatives) == 100 for token in first.prompt_logprobs[1:])
    assert {each.routed_experts.shape for each in (first, *first.others)} == {(6, 2, 3)}
    assert stopped.routed_experts is None

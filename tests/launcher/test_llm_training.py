"""A trainer's controls on `shardline.LLM`, over a real shard."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import shardline
from tests.adapters import stock_adapted, tiny_adapter
from tests.checkpoints import shared_checkpoint, stock_model
from tests.comparison import assert_greedy
from tests.shard.models.test_reload import DOWN, edited_copy, trained

PROMPT = list(range(5, 40))


def shards():
    return {child for child in psutil.Process().children(recursive=True) if "shardline_shard" in child.cmdline()}


@pytest.mark.long
def test_new_weights_from_a_state_dict_outlive_a_sleep_and_a_dead_shard(tmp_path):
    def check(stock, version, **parameters):
        (completion,) = llm.generate([PROMPT], max_new_tokens=5, ignore_eos=True, **parameters)
        tokens = completion.tokens
        assert_greedy(stock, PROMPT, [token.id for token in tokens], [token.logprob for token in tokens])
        assert {token.weight_version for token in tokens} == {version}

    old = shared_checkpoint("qwen2")
    new = edited_copy(old, tmp_path / "new", trained)
    policy, others = stock_model(new), shards()
    with shardline.LLM(old, threads=1, device="cpu", enable_training_api=True) as llm:
        with pytest.raises(shardline.InvalidRequest, match=r"has shape \[3, 3\]"):
            llm.update_weights({DOWN: torch.ones(3, 3)})
        check(stock_model(old), "default")

        llm.update_weights(policy.state_dict(), version="1")
        check(policy, "1")
        llm.load_adapter("policy", tiny_adapter(new, tmp_path / "adapter"), version="a1")
        llm.sleep()
        llm.wake_up()
        check(stock_adapted(new, tmp_path / "adapter"), "a1", adapter_id="policy")
        (shard,) = shards() - others
        os.kill(shard.pid, signal.SIGKILL)
        check(policy, "1")

        llm.pause("keep")
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(llm.generate, "Hello")
            while not waiting.done():
                llm.abort()
        assert waiting.result()[0].finish_reason == "abort"
        llm.update_weights(old)
        llm.resume()
        check(stock_model(old), llm.weight_version)

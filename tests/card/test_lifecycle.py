"""Restarts, weight updates, sleep and the cache's tiers on simulated cards, behind the real router."""

import pytest

from tests.card.node import simulated_node

# isort: split
from tests.card.shards import SMALL_STEPS, serve_on
from tests.checkpoints import tiny_checkpoint
from tests.training.rig import serve

pytestmark = pytest.mark.long

NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
FLAGS = SMALL_STEPS | {"dtype": "float32", "enable_training_api": True, "max_total_tokens": 32, "speculate": 0}
PROMPT, OTHER = list(range(5, 22)), list(range(50, 67))
ASKED = {"prompt": PROMPT, "max_tokens": 2}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directories = [tmp_path_factory.mktemp("model") for _ in range(2)]
    return [
        tiny_checkpoint("llama", each, seed=seed, **NARROW, num_hidden_layers=1)
        for seed, each in enumerate(directories)
    ]


async def on_cpu(path, scratch):
    async with serve(path, scratch) as rig:
        ids, logprobs = await rig.bits(**ASKED)
    return ids, pytest.approx(logprobs, abs=1e-3)


async def test_an_update_reaches_the_graphs_and_outlives_a_sleep_and_a_restart(checkpoints, tmp_path):
    old, new = checkpoints
    before, after = await on_cpu(old, tmp_path), await on_cpu(new, tmp_path)
    with simulated_node(cards=2, kernels="interpret") as node:
        async with serve_on(node, old, tmp_path, **FLAGS) as rig:
            assert await rig.bits(**ASKED) == before

            log = node.cards[1].new_log()
            await rig.ok("/update_weights_from_disk", {"model_path": str(new)})
            assert await rig.bits(**ASKED) == after
            assert log.captures == 0 and "graph" in log.launches

            await rig.ok("/sleep")
            assert [card.live_bytes for card in node.cards] == [0, 0]
            await rig.ok("/wake_up")
            assert await rig.bits(**ASKED) == after

            rig.launches[-1].kill()
            assert await rig.bits(**ASKED) == after
            assert len(rig.launches) == 2


async def test_a_prefix_comes_back_from_host_memory_and_after_a_restart_from_the_disk(checkpoints, tmp_path):
    path, expected = checkpoints[0], await on_cpu(checkpoints[0], tmp_path)
    flags = FLAGS | {"max_batch_total_tokens": 32, "state_dir": str(tmp_path / "state")}

    async def ask(rig):
        reply = await rig.complete(**ASKED)
        (choice,) = reply["choices"]
        assert (choice["token_ids"], choice["logprobs"]["token_logprobs"]) == expected
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with simulated_node(kernels="interpret") as node:
        async with serve_on(node, path, tmp_path, **flags) as rig:
            assert await ask(rig) == 0
            await rig.complete(OTHER, max_tokens=1)  # It needs the whole cache.
            log = node.cards[0].new_log()
            assert await ask(rig) == 16
            assert "index_copy_" in log.launches

            await rig.service.dispatcher.save_prefixes()
            rig.launches[-1].kill()
            assert await ask(rig) == 16
            assert len(rig.launches) == 2

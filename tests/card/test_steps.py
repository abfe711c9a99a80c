"""What the host asks of the card in a step. If a change adds to these lists, it has made every token slower."""

from collections import Counter

import pytest

from tests.card.node import simulated_node

# isort: split
from shardline_common.settings import Options
from tests.card.shards import CardShards
from tests.checkpoints import copied_checkpoint, shared_checkpoint
from tests.harness import request
from tests.overlap import Overlapped
from tests.speculators import add_prediction_head, constant_medusa

SAMPLING = [*["copy"] * 3, "sample_kernel", "score_kernel", *["copy"] * 2]
"""The rows' settings go up, and their tokens and logprobs come down."""
LAYER = [
    *("norm_kernel", "mm", "rotate_and_store_kernel", "attention_kernel", "merge_kernel", "mm"),
    *("norm_kernel", "mm", "activate_kernel", "mm"),
]
READING_TOKENS = "an event in Download.tensors"


def added(log, other):
    return Counter(log.launches) - Counter(other.launches)


def logs_of_steps(shards, requests):
    """Return rank 0's log of each step."""
    logs, step = [], shards.step

    def logged_step(message):
        logs.append(shards.node.cards[0].new_log())
        return step(message)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "step", logged_step)
        shards.generate(requests)
    return logs


def decode_step(shards, sequences, **fields):
    return logs_of_steps(shards, [request([5 + index, 9, 11], 5, **fields) for index in range(sequences)])[2]


def test_a_decode_step_is_one_graph_and_one_wait():
    with simulated_node() as node:
        shards = CardShards(node, shared_checkpoint("llama"), speculate=0)
        alone, together = decode_step(shards, 1), decode_step(shards, 4)
        penalized = decode_step(shards, 4, temperature=0.8, top_p=0.9, repetition_penalty=1.2, top_n=3)
        masked = decode_step(shards, 4, min_new_tokens=5, eos=[1])

    assert alone.launches == ["copy", "graph", "vector_kernel", *SAMPLING]
    assert together.launches == ["copy", "graph", "mm", *SAMPLING]
    assert added(penalized, together) == {"copy": 6, "new_ones": 1, "index_add_": 1, "adjust_kernel": 1}
    assert added(masked, together) == {"copy": 1}
    assert [log.syncs for log in (alone, together, penalized, masked)] == [[READING_TOKENS]] * 4
    assert together.replayed == ["embed_kernel", *LAYER, *LAYER, "norm_kernel"]


def test_two_cards_add_two_collectives_to_a_layer_and_no_wait():
    with simulated_node(cards=2) as node:
        log = decode_step(CardShards(node, shared_checkpoint("llama"), speculate=0), 4)

    assert log.launches == ["copy", "graph", "mm", "all-gather", "cat", *SAMPLING]
    assert log.syncs == [READING_TOKENS]
    assert Counter(log.replayed) - Counter(["embed_kernel", *LAYER, *LAYER, "norm_kernel"]) == {
        "sub": 1,
        "all-reduce": 1 + 2 * 2,
    }


def test_drafts_by_prompt_lookup_add_no_launch_and_no_wait():
    with simulated_node() as node:
        shards = CardShards(node, shared_checkpoint("llama"))
        logs = logs_of_steps(shards, [request([0] * 8, 12)])  # Every token of a hollow card is 0.

    assert len(logs) < 12, "no draft was accepted"
    assert logs[1].launches == ["copy", "graph", "mm", *SAMPLING]
    assert logs[1].syncs == [READING_TOKENS]


def test_a_prediction_head_makes_no_more_launches_for_more_sequences(tmp_path):
    path = add_prediction_head(copied_checkpoint("qwen3_5_text", tmp_path), like=1)
    with simulated_node() as node:
        shards = CardShards(node, path, speculate=1, max_batch_size=8, max_batch_prefill_tokens=32, cuda_graphs=[8])
        few, many = (decode_step(shards, sequences) for sequences in (2, 8))

    assert many.launches == few.launches
    assert many.launches.count("graph") == 2 and len(many.launches) <= 53
    assert many.syncs == [READING_TOKENS] * 2  # the drafts, and then the tokens


def test_the_passes_of_a_draft_are_read_together(tmp_path):
    path = add_prediction_head(copied_checkpoint("qwen3_5_text", tmp_path), like=1)
    with simulated_node() as node:
        shards = CardShards(node, path, speculate=3, max_batch_prefill_tokens=32, cuda_graphs=[8])
        log = logs_of_steps(shards, [request([5, 9, 11], 20)])[1]

    assert log.launches.count("graph") == 3 + 1
    assert log.syncs == [READING_TOKENS] * 2


@pytest.mark.parametrize("cards", [1, 2])
def test_a_step_with_a_heads_drafts_is_launched_before_the_last_is_read(tmp_path, cards):
    path = add_prediction_head(copied_checkpoint("qwen3_5_text", tmp_path), like=1)
    with simulated_node(cards=cards) as node:
        shards = CardShards(node, path, speculate=3, max_batch_prefill_tokens=32, cuda_graphs=[8])
        engine, logs = shards.engines[0], []
        engine.drafter._prompt_lookup = None
        launch = engine.launch

        def logged_launch(message, ahead_of=None):
            logs.append(node.cards[0].new_log())
            step = launch(message, ahead_of)
            node.cards[0].new_log()
            return step

        engine.launch = logged_launch
        overlapped = Overlapped(shards)
        overlapped.generate([request([5, 9, 11], 20, temperature=1), request([6, 7], 20)])

    assert overlapped.seen["drafts after unread drafts"] >= 2
    assert logs[2].launches.count("graph") == 3 + 1 and len(logs[2].launches) <= 171
    assert logs[2].syncs == []


def test_repeats_of_a_step_share_one_reply():
    with simulated_node(cards=2) as node:
        overlapped = Overlapped(CardShards(node, shared_checkpoint("llama"), speculate=0))
        (answer,) = overlapped.generate([request([5, 9, 11], 10)], repeats=3)

    assert [len(generation.tokens.ids) for generation in answer.generations] == [1, 4, 4, 1]
    assert [len(generation.top_tokens) for generation in answer.generations] == [1, 4, 4, 1]
    assert [generation.computed for generation in answer.generations] == [3, 7, 11, 12]


def test_medusa_makes_no_more_launches_for_more_sequences(tmp_path):
    base = shared_checkpoint("llama")
    heads = constant_medusa(base, tmp_path / "heads", token=0)
    with simulated_node() as node:
        flags = {"max_batch_size": 8, "max_batch_prefill_tokens": 32, "cuda_graphs": [16]}
        shards = CardShards(node, base, medusa_path=str(heads), speculate=1, **flags)
        few, many = (decode_step(shards, sequences) for sequences in (2, 8))

    assert many.launches == few.launches


def test_a_prompt_beside_decodes_is_one_graph_by_default():
    with simulated_node() as node:
        flags = {"max_batch_prefill_tokens": 300, "max_total_tokens": 512, "cuda_graphs": Options().cuda_graphs}
        shards = CardShards(node, shared_checkpoint("llama"), speculate=0, **flags)
        first, *_ = logs_of_steps(shards, [request([5], 2), request([7] * 290, 2)])

    assert first.launches.count("graph") == 1 and "attention_kernel" not in first.launches
    assert first.captures == 0


def test_a_prompt_waits_only_for_the_upload_of_its_previous_chunk():
    with simulated_node() as node:
        shards = CardShards(node, shared_checkpoint("llama"))
        _, middle, last, _ = logs_of_steps(shards, [request(range(5, 45), 1)])

    assert middle.syncs == ["an event in Staging.write"]
    assert last.syncs == ["an event in Staging.write", READING_TOKENS]
    assert len(middle.launches) < 2 + 2 * len(LAYER)  # The last layer stops at its keys and values.

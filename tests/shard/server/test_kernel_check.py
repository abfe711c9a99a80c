"""The start-up check. Faults are planted in the reference ops, which are quick; the kernels are interpreted."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import distributed

from tests.shard.ops.cuda_interpreter import interpreted_ops, strict_interpreter

# isort: split
from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.execution.lora import Adapters
from shardline_shard.ops.comparison import Comparison
from shardline_shard.ops.comparison.calls import kernel_ops
from shardline_shard.parallel import Group
from shardline_shard.server import kernel_check
from shardline_shard.server.assembly import Assembly
from tests.checkpoints import NATIVE, copied_checkpoint, edit_tensors, shared_checkpoint, tiny_checkpoint
from tests.embedders import describe_pooling, tiny_embedder
from tests.harness import join_threads, reference_ops

SMALL = {"max_batch_prefill_tokens": 16, "max_batch_size": 4, "max_total_tokens": 64, "cuda_graphs": [2, 6]}
LONG_PROMPTS = {"max_batch_prefill_tokens": 128, "max_total_tokens": 256}


@pytest.fixture(autouse=True)
def card_memory(monkeypatch):
    monkeypatch.setattr(kernel_check, "free_and_total_memory", lambda device: (2**30, 2**30))


def check(path, ops, group=None, **flags):
    """Return the names of the ops that were compared."""
    settings = ShardSettings(model_path=str(path), tokenizer_path=str(path / "tokenizer.json"), **SMALL | flags)
    before = dict(vars(ops))
    comparison = Comparison(ops, settings.max_loaded_adapters)
    with comparison.watching_weights():
        assembly = Assembly.load(settings, ops, group or Group())
        if settings.max_loaded_adapters:
            Adapters(assembly.model, ops, settings)
    kernel_check.check_kernels(assembly, comparison)
    assert vars(ops) == before, "the check must leave nothing between the model and its kernels"
    return comparison.compared


def with_fault(name, fault):
    """`fault` takes the sound op, and then its arguments."""
    ops = reference_ops()
    sound, parameters = getattr(ops, name), kernel_ops()[name]
    setattr(ops, name, lambda *args, **kwargs: fault(sound, **parameters.bind(*args, **kwargs).arguments))
    return ops


def one_key_too_many(attend, scores, **others):
    return attend(scores=replace(scores, window=scores.window and scores.window + 1), **others)


def without_sinks(attend, scores, **others):
    return attend(scores=replace(scores, sinks=None), **others)


def wrong_last_column(rows):
    def fault(linear, x, **others):
        out = linear(x, **others)
        if len(x) in rows:
            out[:, -1] = 0
        return out

    return fault


def forgets_its_state(scan, states, **others):
    return scan(states=torch.zeros_like(states), **others)


def forgets_before_a_prompt(scan, x, states, **others):
    if len(x) >= 128:
        states.zero_()
    return scan(x=x, states=states, **others)


def narrower_top_p(sample, logits, choice):
    return sample(logits, replace(choice, filters=choice.filters | {"top_p": choice.filters["top_p"] / 3}))


def next_experts(route, routing, logits, **others):
    return route(logits.roll(1, dims=1), routing, **others)


FAULTS = {
    "a window of the second layer": ("gemma2", "attend", one_key_too_many, {}),
    "sinks": ("gpt_oss", "attend", without_sinks, {}),
    "one row": ("llama", "linear", wrong_last_column([1]), {}),
    "many rows of int8": ("llama", "linear", wrong_last_column([16]), {"quantize": "int8"}),
    "a padded step": ("llama", "linear", wrong_last_column([6]), {}),
    "a recurrent state": ("qwen3_5_text", "scan", forgets_its_state, {}),
    "a scan in chunks": ("qwen3_5_text", "scan", forgets_before_a_prompt, LONG_PROMPTS),
    "routing": ("mixtral", "route", next_experts, {}),
    "a filter": ("llama", "sample", narrower_top_p, {}),
    "penalties": ("llama", "adjust", lambda adjust, **_: None, {}),
    "an adapter, though none is loaded": ("llama", "add_lora", lambda add, **_: None, {"max_loaded_adapters": 1}),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_wrong_kernel_stops_the_launch_and_is_named_alone(case):
    family, name, fault, flags = FAULTS[case]
    with pytest.raises(LaunchError, match=rf"`{name}`: \d+ of \d+ rows differ.*\n--disable-custom-kernels") as raised:
        check(shared_checkpoint(family), with_fault(name, fault), **flags)
    assert str(raised.value).count("rows differ") == 1


def test_nan_stops_the_launch_from_a_layer_that_is_not_compared_too():
    calls = []

    def nan_in_the_second_layer(add_norm, **arguments):
        calls.append(None)
        normed, total = add_norm(**arguments)
        return normed * (torch.nan if len(calls) == 4 else 1), total

    with pytest.raises(LaunchError, match="`add_norm`: it gives NaN") as raised:
        check(shared_checkpoint("llama"), with_fault("add_norm", nan_in_the_second_layer))
    assert "`linear`" not in str(raised.value)


def test_a_kernel_that_does_not_compile_is_named_with_its_error():
    def without_a_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    with pytest.raises(LaunchError, match=r"`norm` failed on x=float32.*C compiler\n--disable-custom-kernels"):
        check(shared_checkpoint("llama"), with_fault("norm", without_a_compiler))


def test_a_fault_in_a_kernel_that_the_model_never_calls_does_not_matter():
    compared = check(shared_checkpoint("llama"), with_fault("route", next_experts))
    assert compared >= {"embed", "add_norm", "linear", "rotate_and_store", "attend", "adjust", "sample", "score"}


def test_the_ids_of_tokens_that_a_filter_removed_may_be_anything(tmp_path):
    def other_ids(score, **arguments):
        logprobs, top_ids, top_logprobs = score(**arguments)
        removed.append(int(top_logprobs.isinf().sum()))
        return logprobs, top_ids.masked_fill(top_logprobs.isinf(), 99), top_logprobs

    path, removed = copied_checkpoint("llama", tmp_path / "model"), []
    gains = "model.norm.weight"
    edit_tensors(path, lambda tensors: tensors | {gains: 100 * tensors[gains]})  # Few tokens pass the filters.
    assert "score" in check(path, with_fault("score", other_ids))
    assert max(removed) > 10


def test_a_graph_that_does_not_read_its_new_inputs_stops_the_launch():
    def stale_capture(run):
        result = run()
        return lambda: result

    ops = reference_ops()
    ops.capture = stale_capture
    with pytest.raises(LaunchError, match="replayed CUDA graph differs"):
        check(shared_checkpoint("llama"), ops)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_fault_on_one_rank_stops_all(stages):
    store, path = distributed.HashStore(), shared_checkpoint("llama")

    def launch(rank):
        ops = with_fault("linear", wrong_last_column([1, 2])) if rank == 1 else reference_ops()
        group = join_threads(store, rank, 2, stages=stages)
        with pytest.raises(LaunchError) as raised:
            check(path, ops, group, rank=rank, world_size=2, pipeline_parallel_size=stages)
        return str(raised.value)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(launch, range(2))
    assert "on shard 1, `linear`" in first and "`linear`" in second


def test_little_memory_makes_the_steps_smaller(monkeypatch):
    monkeypatch.setattr(kernel_check, "free_and_total_memory", lambda device: (2**16, 2**30))
    assert "attend" in check(shared_checkpoint("llama"), with_fault("linear", wrong_last_column([16])))


@pytest.mark.long
def test_sound_kernels_pass_in_every_family_and_lane_and_every_op_is_compared(tmp_path):
    compared = set()
    for family in [*NATIVE, "phi", "mamba"]:
        flags = {"max_loaded_adapters": int(family in ("mixtral", "deepseek_v3")), "max_batch_prefill_tokens": 4}
        compared |= check(shared_checkpoint(family), reference_ops(), **flags)
    tiny_embedder("bert", tmp_path)
    describe_pooling(tmp_path, "mean")
    compared |= check(tmp_path, reference_ops())
    assert compared == set(kernel_ops())


@pytest.mark.long
def test_the_triton_kernels_pass_in_bfloat16(tmp_path):
    narrow = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    path = tiny_checkpoint("llama", tmp_path, num_hidden_layers=1, **narrow)
    with strict_interpreter():
        assert "attend" in check(path, interpreted_ops(torch.bfloat16), max_batch_prefill_tokens=4)

"""The whole GPU path without a GPU: interpreted kernels, padded buckets, static buffers and replays."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.shard.ops.cuda_interpreter import interpreted_ops, strict_interpreter

# isort: split
from tests.adapters import tiny_adapter
from tests.checkpoints import tiny_checkpoint
from tests.harness import Shards, reference_ops, request

NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "llama": NARROW,
    "gemma2": NARROW | {"head_dim": 16},
    "bloom": {"hidden_size": 32, "n_head": 1, "n_layer": 1},
    "qwen3_5_text": NARROW
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    "t5": {"d_model": 32, "num_heads": 1, "num_layers": 1, "num_decoder_layers": 1},
}


class NoHostValues(TorchFunctionMode):
    """These would wait for a GPU, but reach no operator for a tensor on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu), f"{function} synchronises"
        return function(*args, **(kwargs or {}))


class NoSynchronisation(TorchDispatchMode):
    """Refuses operators whose result or shape the host must read, and tensors made from the host's data."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        assert not waits and operator is not torch.ops.aten.lift_fresh.default, f"{operator} synchronises"
        return operator(*args, **(kwargs or {}))


class Recorder:
    """Holds a replay to what a CUDA graph can do: the launches of the capture, into the same result."""

    def __init__(self, launches):
        self.launches, self.recorded, self.replays = launches, [], []

    def make_ops(self, dtype=torch.float32):
        ops = interpreted_ops(dtype)
        ops.capture = self.capture
        return ops

    def traced(self, run):
        self.launches.clear()
        with NoHostValues(), NoSynchronisation():
            return run(), list(self.launches)

    def capture(self, run):
        result, recorded = self.traced(run)
        self.recorded += recorded

        def replay():
            fresh, launches = self.traced(run)
            assert launches == recorded
            self.replays.append(len(result))
            return result.copy_(fresh)

        return replay


@pytest.fixture
def recorder():
    with strict_interpreter() as launches:
        yield Recorder(launches)


def generate(path, make_ops, requests, adapter=None, **settings):
    with Shards(path, make_ops=make_ops, blocks=16, max_loaded_adapters=int(bool(adapter)), **settings) as shards:
        if adapter:
            shards.load_adapter(1, adapter)
        return shards.generate(requests)


def assert_same(answers, expected):
    for answer, wanted in zip(answers, expected, strict=True):
        assert answer.ids == wanted.ids
        assert [[token for token, _ in top] for top in answer.top] == [[token for token, _ in t] for t in wanted.top]
        assert answer.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)
        assert answer.prefill_logprobs == pytest.approx(wanted.prefill_logprobs, abs=1e-3)


@pytest.mark.long
def test_drafts_and_padded_replays_give_the_tokens_of_the_reference(recorder, tmp_path):
    path = tiny_checkpoint("llama", tmp_path, **MODELS["llama"])
    requests = [
        request([7, 8] * 9, 7, top_n=2, logit_bias={7: 30.0}),
        request([5, 6, 9], 5, prefill=True, temperature=0.8, top_k=20, top_p=0.9, seed=3),
        request([11], 3),
    ]

    answers = generate(path, recorder.make_ops, requests, speculate=2, cuda_graphs=[2, 4])

    assert_same(answers, generate(path, reference_ops, requests, cuda_graphs=[]))
    assert answers[0].drafts_accepted, "no draft was accepted, so verification was not tested"
    assert len(set(recorder.replays)) > 1 and len(recorder.replays) > len(set(recorder.replays))


def test_a_large_graph_takes_a_prompt_beside_a_decode(recorder, tmp_path):
    path = tiny_checkpoint("llama", tmp_path, **MODELS["llama"], num_hidden_layers=1)
    requests = [request([5], 3), request(list(range(20, 60)), 2)]
    settings = {"max_batch_size": 2, "max_batch_prefill_tokens": 40}

    answers = generate(path, recorder.make_ops, requests, cuda_graphs=[2, 24], **settings)

    assert_same(answers, generate(path, reference_ops, requests, cuda_graphs=[]))
    assert recorder.replays == [24, 24, 2]
    assert {grid[0] for name, grid, *_ in recorder.recorded if name == "merge_kernel"} == {2}


@pytest.mark.long
def test_a_graph_reads_a_recurrent_prompt_in_chunks_beside_a_decode(recorder, tmp_path):
    path = tiny_checkpoint("qwen3_5_text", tmp_path, **MODELS["qwen3_5_text"])
    requests = [request([5], 3), request(list(range(20, 160)), 2, prefill=True)]
    settings = {"max_batch_size": 2, "max_batch_prefill_tokens": 140}

    answers = generate(path, lambda: recorder.make_ops(torch.float16), requests, cuda_graphs=[2, 80], **settings)

    assert recorder.replays[:2] == [80, 80]
    assert "chunk_fwd_kernel_o" in {name for name, *_ in recorder.recorded}
    for answer, wanted in zip(answers, generate(path, reference_ops, requests, cuda_graphs=[]), strict=True):
        assert answer.ids == wanted.ids
        assert answer.prefill_logprobs == pytest.approx(wanted.prefill_logprobs, abs=0.05)


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma2", "bloom", "t5", "qwen3_5_text"])
def test_other_kinds_of_attention_replay_too(recorder, tmp_path, family):
    path = tiny_checkpoint(family, tmp_path, **MODELS[family])
    prompt = list(range(20, 37))
    requests = [request([0], 3, source_ids=prompt) if family == "t5" else request(prompt, 3)]

    answers = generate(path, recorder.make_ops, requests, cuda_graphs=[2])

    assert_same(answers, generate(path, reference_ops, requests, cuda_graphs=[]))
    assert len(recorder.replays) >= 2


@pytest.mark.long
def test_an_adapter_on_int8_weights_with_an_fp8_cache(recorder, tmp_path):
    path = tiny_checkpoint("llama", tmp_path / "model", **MODELS["llama"], num_hidden_layers=1)
    adapter = tiny_adapter(path, tmp_path / "adapter")
    requests = [request([4, 5, 6], 3, adapter_slot=slot) for slot in (0, 1)]
    settings = {"quantize": "int8", "kv_cache_dtype": "fp8_e4m3fn", "max_lora_rank": 8}

    answers = generate(path, recorder.make_ops, requests, adapter, cuda_graphs=[3], **settings)

    assert_same(answers, generate(path, reference_ops, requests, adapter, cuda_graphs=[], **settings))
    assert answers[0].logprobs != answers[1].logprobs
    assert recorder.replays == [3, 3]


@pytest.mark.parametrize(
    "wait",
    [torch.Tensor.item, torch.Tensor.tolist, torch.nonzero, bool, lambda x: x[x > 0], lambda _: torch.tensor([1])],
)
def test_the_recorder_notices_a_synchronisation(recorder, wait):
    with pytest.raises(AssertionError, match="synchronises"):
        recorder.capture(lambda: wait(torch.ones(1)))

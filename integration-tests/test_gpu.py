"""The kernels, the graphs and the server on real GPUs."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)

from shardline_shard.ops.cuda import TritonOps, checks, verify
from shardline_shard.ops.interface import Norm
from shardline_shard.ops.reference import ReferenceOps
from tests.adapters import tiny_adapter
from tests.checkpoints import NATIVE, tiny_checkpoint
from tests.harness import Shards, reference_ops, request
from tests.ops.cuda_cases import BF16, CASES, E4M3, F16, F32, attention, matrix
from tests.server import launch

pytestmark = pytest.mark.timeout(900)  # every variant is compiled at its first use

DEVICE = torch.device("cuda", 0)
# Too large for the interpreter.
LARGE_CASES = {
    "a prefill among decodes": attention(
        (32, 8, 128), [(700, 1500), *((1, 37 * n) for n in range(1, 20))], turning=128
    ),
    "one long decode": attention((8, 1, 128), [(1, 20000)]),
    "drafts on an fp8 cache": attention((8, 2, 128), [(16, 3000), (5, 900)], cache_dtype=E4M3, window=1024),
    "int8": matrix(torch.int8, (1024, 4096), [1, 33, 300]),
    "int4": matrix(torch.uint8, (1024, 4096), [1, 33, 300], groups=32, extras=True),
    "sampling": partial(checks.check_sampling, vocabulary=151936, masked=True),
}


def gpu_ops(dtype=F32):
    return TritonOps(DEVICE, dtype)


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_the_start_up_check_passes(dtype):
    assert verify(gpu_ops(dtype)) == []


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference(name):
    dtype, check = CASES[name]
    checks.compare(gpu_ops(dtype), check)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("name", LARGE_CASES)
def test_kernel_matches_the_reference_at_real_sizes(name, dtype):
    checks.compare(gpu_ops(dtype), LARGE_CASES[name])


def test_graphs_follow_their_inputs_and_can_be_recorded_again_after_all_are_dropped():
    ops, norm = gpu_ops(), Norm(torch.ones(64, device=DEVICE), 1e-5)
    inputs = [torch.zeros(rows, 64, device=DEVICE) for rows in (8, 2)]
    for _ in range(2):
        replays = [ops.capture(partial(ops.norm, x, norm)) for x in inputs]
        for index in (1, 0, 1):
            inputs[index].normal_()
            torch.testing.assert_close(replays[index](), ReferenceOps(DEVICE, F32).norm(inputs[index], norm))
        del replays
        gc.collect()


def requests_for(family):
    prompts = [[7, 8] * 30, list(range(20, 25)), list(range(3, 200))]
    settings = [{"logit_bias": {7: 30.0}}, {"temperature": 0.8, "top_p": 0.9, "seed": 3}, {"top_n": 3}]
    return [
        request([0], 24, source_ids=prompt, **own) if family == "t5" else request(prompt, 24, **own)
        for prompt, own in zip(prompts, settings, strict=True)
    ]


def assert_same(answers, expected):
    for answer, wanted in zip(answers, expected, strict=True):
        assert answer.ids == wanted.ids
        assert answer.logprobs == pytest.approx(wanted.logprobs, abs=2e-3)


@pytest.mark.parametrize("family", NATIVE)
def test_graphs_and_drafts_give_the_tokens_of_the_cpu(tmp_path, family):
    path = tiny_checkpoint(family, tmp_path)
    with Shards(path, make_ops=gpu_ops, speculate=3) as gpu, Shards(path, make_ops=reference_ops) as cpu:
        answers = gpu.generate(requests_for(family), chunk=64)
        assert_same(answers, cpu.generate(requests_for(family)))
    assert answers[0].drafts_accepted, "no draft was accepted, so verification was not tested"


def test_adapters_on_int8_weights_give_the_tokens_of_the_cpu(tmp_path):
    path = tiny_checkpoint("llama", tmp_path / "model")
    adapter = tiny_adapter(path, tmp_path / "adapter")
    answers = []
    for make_ops in (gpu_ops, reference_ops):
        with Shards(path, make_ops=make_ops, quantize="int8", max_loaded_adapters=1) as shards:
            shards.load_adapter(1, adapter)
            answers.append(shards.generate([request(list(range(3, 40)), adapter_slot=slot) for slot in (0, 1)]))
    assert_same(*answers)


def served_ids(path, *flags):
    with launch(path, "--dtype", "float32", "--max-batch-total-tokens", 8192, *flags) as server:
        generate = partial(server.generate, max_new_tokens=32)
        with ThreadPoolExecutor(3) as clients:
            replies = list(clients.map(generate, ["tick tock " * 20, "A", "The ferry leaves at"]))
        return [[token["id"] for token in reply["details"]["tokens"]] for reply in replies], server.logs


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))
    return path, served_ids(path, "--device", "cpu")[0]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_server_gives_the_tokens_of_the_cpu(llama, ranks):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"there are fewer than {ranks} GPUs")
    path, expected = llama
    ids, logs = served_ids(path, "--num-shard", ranks)
    assert "triton back end" in logs
    assert ids == expected


def test_the_reference_ops_serve_on_the_gpu(llama):
    path, expected = llama
    ids, logs = served_ids(path, "--num-shard", 1, "--disable-custom-kernels")
    assert "reference back end" in logs
    assert ids == expected

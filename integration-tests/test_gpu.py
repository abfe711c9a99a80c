"""The kernels, the graphs and the server on real GPUs."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from huggingface_hub import snapshot_download
from llguidance import LLMatcher

if not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)

from shardline_common.identity import CheckpointIdentity
from shardline_common.settings import DEFAULT_MODEL, ShardSettings
from shardline_shard.ops.cuda import Hardware, TritonOps
from shardline_shard.ops.interface import Heads, Norm
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.parallel import Group
from shardline_shard.server.rank import load_and_check
from shardline_shard.server.resident import ResidentModel
from tests.adapters import tiny_adapter
from tests.checkpoints import EOS, NATIVE, tiny_checkpoint
from tests.harness import Shards, reference_ops, request
from tests.server import free_port, launch
from tests.shard.ops import checks, cuda_invariance
from tests.shard.ops.cuda_cases import BF16, CASES, E4M3, F16, F32, USES, attention, matrix, ops_for
from tests.speculators import constant_medusa, nearby_model
from tests.vision import encoded, image_prompt, markup, picture, tiny_vision_checkpoint

pytestmark = pytest.mark.timeout(900)  # every variant is compiled at its first use

DEVICE = torch.device("cuda", 0)
# Too large for the interpreter.
LARGE_CASES = {
    "a prefill among decodes": attention(
        (32, 8, 128), [(700, 1500), *((1, 37 * n) for n in range(1, 20))], turning=128
    ),
    "one long decode": attention((8, 1, 128), [(1, 20000)]),
    "drafts on an fp8 cache": attention((8, 2, 128), [(16, 3000), (5, 900)], cache_dtype=E4M3, window=1024),
    "one row": matrix(None, (1022, 14336), [1], extras=True),
    "int8": matrix(torch.int8, (1024, 4096), [1, 7, 20, 33, 100, 300]),
    "int4": matrix(torch.uint8, (1024, 4096), [1, 7, 20, 33, 100, 300], groups=32, extras=True),
    "sampling": partial(checks.check_sampling, vocabulary=151936, masked=True),
}
ROW_COUNTS = [1, 7, 20, 33, 100, 300]
INVARIANT = {
    "products": partial(cuda_invariance.products, counts=ROW_COUNTS, shape=(4096, 4096)),
    "int4": partial(cuda_invariance.products, counts=ROW_COUNTS, shape=(1024, 4096), dtype=torch.uint8, groups=32),
    "experts": partial(cuda_invariance.experts, counts=ROW_COUNTS, width=2048),
    "adapters": partial(cuda_invariance.adapters, counts=[1, 20, 4000], width=4096),
    "attention": partial(cuda_invariance.attention, counts=[1, 16, 17, 700], length=5000, heads=Heads(32, 8, 128)),
}


def gpu_ops(dtype=F32, **use):
    hardware = replace(Hardware.of(DEVICE), **use)
    return TritonOps(DEVICE, F16 if dtype == BF16 and hardware.capability < 80 else dtype, hardware)


def test_a_published_checkpoint_answers():
    try:
        path = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "model.safetensors"], etag_timeout=5)
    except OSError as error:
        pytest.skip(f"{DEFAULT_MODEL} is neither cached nor within reach: {error}")
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    with launch(path, "--num-shard", 1, "--max-batch-total-tokens", 8192) as server:
        reply = server.post("/v1/chat/completions", question | {"max_tokens": 20})
        assert "triton back end" in server.logs
    assert "Paris" in reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_the_start_up_check_passes(tmp_path, caplog, dtype):
    path = tiny_checkpoint("qwen3_5_moe_text", tmp_path)
    settings = ShardSettings(model_path=str(path), tokenizer_path=str(path / "tokenizer.json"))
    with caplog.at_level("INFO"):
        load_and_check(ResidentModel(settings, CheckpointIdentity(path), gpu_ops(dtype), Group()))
    assert "agree with the reference" in caplog.text


def compare_case(name):
    if (ops := ops_for(name, DEVICE, Hardware.of(DEVICE))) is None:
        pytest.skip("this card lacks the kernel")
    checks.compare(ops, CASES[name][1])


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(tuple(USES))])
def test_kernel_matches_the_reference(name):
    compare_case(name)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(tuple(USES))])
def test_a_kernel_that_is_asked_for_matches_the_reference(name):
    compare_case(name)


@pytest.mark.parametrize("name", INVARIANT)
def test_a_rows_bits_do_not_change_with_its_batch(name):
    assert cuda_invariance.rows_that_differ(gpu_ops(BF16, reproducible=True), INVARIANT[name]) == 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_an_answers_bits_do_not_change_with_its_batch_its_chunks_or_its_drafts(tmp_path, family):
    path, make_ops = tiny_checkpoint(family, tmp_path), partial(gpu_ops, BF16, reproducible=True)
    requests = [*requests_for(family), request(list(range(3, 203)) * 3, 24, prefill=True)]
    with Shards(path, make_ops=make_ops) as plain, Shards(path, make_ops=make_ops, speculate=3) as drafting:
        alone = [plain.generate([each])[0] for each in requests]
        together = drafting.generate(requests, chunk=37)
    assert [answer.content for answer in together] == [answer.content for answer in alone]
    assert together[0].drafts_accepted, "no draft was accepted, so verification was not tested"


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


@pytest.mark.parametrize("family", [*NATIVE, "granite", "gpt_neox", "qwen2_moe"])
def test_graphs_and_drafts_give_the_tokens_of_the_cpu(tmp_path, family):
    path = tiny_checkpoint(family, tmp_path)
    with Shards(path, make_ops=gpu_ops, speculate=3) as gpu, Shards(path, make_ops=reference_ops) as cpu:
        answers = gpu.generate(requests_for(family), chunk=64)
        assert_same(answers, cpu.generate(requests_for(family)))
    assert answers[0].drafts_accepted, "no draft was accepted, so verification was not tested"


@pytest.mark.parametrize("speculator", ["draft_model_path", "medusa_path"])
def test_other_speculators_under_a_grammar_give_the_tokens_of_the_cpu(tmp_path, speculator):
    path = tiny_checkpoint("llama", tmp_path / "model")
    make = nearby_model if speculator == "draft_model_path" else partial(constant_medusa, token=7)
    settings = {"speculate": 3, speculator: str(make(path, tmp_path / "speculator"))}
    grammar = LLMatcher.grammar_from_regex("[ -~]{14}")
    requests = [*requests_for("llama"), request([9, 8], 20, eos=[EOS], grammar=grammar, repetition_penalty=1.3)]
    with Shards(path, make_ops=gpu_ops, **settings) as gpu, Shards(path, make_ops=reference_ops) as cpu:
        answers = gpu.generate(requests)
        assert_same(answers, cpu.generate(requests))
    assert any(answer.drafts_accepted for answer in answers), "no draft was accepted, so verification was not tested"


def test_an_image_gives_the_tokens_of_the_cpu(tmp_path):
    path = tiny_vision_checkpoint(tmp_path)
    prompt = image_prompt(path, f"{markup(encoded(picture()))}What is it?")
    requests = [request(prompt.token_ids, media=prompt.media)]
    with Shards(path, make_ops=gpu_ops) as gpu, Shards(path, make_ops=reference_ops) as cpu:
        assert_same(gpu.generate(requests, chunk=8), cpu.generate(requests))


def test_adapters_on_int8_weights_give_the_tokens_of_the_cpu(tmp_path):
    path = tiny_checkpoint("llama", tmp_path / "model")
    adapter = tiny_adapter(path, tmp_path / "adapter")
    answers = []
    for make_ops in (gpu_ops, reference_ops):
        with Shards(path, make_ops=make_ops, quantize="int8", max_loaded_adapters=1) as shards:
            shards.load_adapter(1, adapter)
            answers.append(shards.generate([request(list(range(3, 40)), adapter_slot=slot) for slot in (0, 1)]))
    assert_same(*answers)


SERVER_FLAGS = ("--dtype", "float32", "--max-batch-total-tokens", 8192)


def served_ids(path, *flags, env=None):
    with launch(path, *SERVER_FLAGS, *flags, env=env) as server:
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


@pytest.mark.parametrize("order", [(), ("--reproducible",)], ids=["ring", "rank order"])
def test_two_nodes_give_the_tokens_of_the_cpu_over_nccl(llama, order):
    """One card will do: NCCL lets ranks share it if it takes them to be on different hosts."""
    path, expected = llama
    flags = ("--nnodes", 2, "--num-shard", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), *order)
    shared = {"SHARDLINE_GROUP_SECRET": "two nodes", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    first, second = (shared | {"NCCL_HOSTID": name} for name in ("first", "second"))
    with launch(path, *SERVER_FLAGS, *flags, "--node-rank", 1, env=second, wait=False):
        ids, logs = served_ids(path, *flags, env=first)
    assert "triton back end" in logs
    assert ids == expected


def test_the_reference_ops_serve_on_the_gpu(llama):
    path, expected = llama
    ids, logs = served_ids(path, "--num-shard", 1, "--disable-custom-kernels")
    assert "reference back end" in logs
    assert ids == expected

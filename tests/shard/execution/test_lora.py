"""Adapters in the engine, against peft."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline_common.process.errors import LaunchError
from shardline_shard.execution import lora
from tests.adapters import stock_adapted, tiny_adapter
from tests.checkpoints import copied_checkpoint, stock_model, tiny_checkpoint
from tests.harness import Shards, request

PROMPT = list(range(10, 45))
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
TOKEN_ROWS = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"
KINDS = {
    "all layers": {},
    "rank-stabilised, on the default layers": {"use_rslora": True, "target_modules": None, "lora_alpha": 5},
    "a rank and an alpha for each module": {
        "rank_pattern": {"k_proj": 1, "qkv_proj": 7, "c_fc": 9, "k": 3, r"1\.mlp\..*": 6},
        "alpha_pattern": {"up_proj": 3, "o_proj": 20.5, "c_proj": 1, "wi": 2, "dense": 3},
    },
}


@torch.no_grad()
def greedy(model, count):
    encoder_decoder = model.config.is_encoder_decoder
    ids, logprobs = [0] if encoder_decoder else list(PROMPT), []
    for _ in range(count):
        inputs = {"input_ids": [PROMPT], "decoder_input_ids": [ids]} if encoder_decoder else {"input_ids": [ids]}
        best = (
            model(**{name: torch.tensor(value) for name, value in inputs.items()}).logits[0, -1].log_softmax(0).max(0)
        )
        ids.append(int(best.indices))
        logprobs.append(float(best.values))
    return ids[-count:], logprobs


@pytest.mark.parametrize(
    "family",
    ["llama", "gpt2", "olmo2", *(pytest.param(family, marks=pytest.mark.long) for family in ("bloom", "phi3", "t5"))],
)
def test_adapters_and_the_base_model_share_steps_and_agree_with_peft(family, tmp_path):
    path = copied_checkpoint(family, tmp_path / "model")
    defaults = {"phi3": ["qkv_proj"], "olmo2": ["q_proj", "v_proj"]}
    configs = [
        kind | {"target_modules": defaults.get(family)} if "target_modules" in kind else kind for kind in KINDS.values()
    ]
    adapters = [tiny_adapter(path, tmp_path / str(seed), seed=seed, **kind) for seed, kind in enumerate(configs)]
    expected = [greedy(stock_model(path), 6), *(greedy(stock_adapted(path, adapter), 6) for adapter in adapters)]
    assert all(other[1] != pytest.approx(expected[0][1], abs=0.01) for other in expected[1:])
    prompt = {"token_ids": [0], "source_ids": PROMPT} if family == "t5" else {"token_ids": PROMPT}

    for ranks in (1,) if family == "olmo2" else (1, 2):
        with Shards(path, ranks=ranks, max_loaded_adapters=3) as shards:
            for slot, adapter in enumerate(adapters, 1):
                shards.load_adapter(slot, adapter)
            answers = shards.generate([request(**prompt, max_new_tokens=6, adapter_slot=slot) for slot in range(4)], 16)
        for answer, (ids, logprobs) in zip(answers, expected, strict=True):
            assert answer.ids == ids
            assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    return tiny_adapter(llama, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def shards(llama):
    with Shards(llama, max_loaded_adapters=2, max_lora_rank=8) as shards:
        yield shards


def answer(shards, slot):
    return shards.generate([request(PROMPT, 4, adapter_slot=slot)])[0].content


def test_a_slot_keeps_nothing_of_the_adapter_it_held_before(llama, adapter, shards, tmp_path):
    small = tiny_adapter(llama, tmp_path, seed=1, rank=2, target_modules=["v_proj"])
    shards.load_adapter(1, small)
    shards.load_adapter(2, adapter)
    assert answer(shards, 2) != answer(shards, 1)

    shards.load_adapter(2, small)

    assert answer(shards, 2) == answer(shards, 1)


def test_a_pickled_adapter_answers_as_its_safetensors_do(adapter, shards, tmp_path):
    shutil.copy(adapter / "adapter_config.json", tmp_path)
    torch.save(load_file(adapter / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")

    shards.load_adapter(1, adapter)
    shards.load_adapter(2, tmp_path)

    assert answer(shards, 2) == answer(shards, 1) != answer(shards, 0)


def test_an_adapter_applies_on_top_of_int8_weights(llama, adapter):
    _, logprobs = greedy(stock_adapted(llama, adapter), 1)

    with Shards(llama, ranks=2, max_loaded_adapters=1, quantize="int8") as shards:
        shards.load_adapter(1, adapter)
        base, adapted = shards.generate([request(PROMPT, 1, adapter_slot=slot) for slot in (0, 1)])

    assert abs(adapted.logprobs[0] - logprobs[0]) < 0.08 < abs(base.logprobs[0] - logprobs[0])


def test_a_load_that_is_stuck_does_not_block_the_next(adapter, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "TURN_SECONDS", 0.05)
    stuck = shutil.copytree(adapter, tmp_path / "stuck")
    config = (stuck / "adapter_config.json").read_bytes()
    (stuck / "adapter_config.json").unlink()
    os.mkfifo(stuck / "adapter_config.json")

    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(shards.load_adapter, 1, stuck)
        with (stuck / "adapter_config.json").open("wb") as pipe:  # opens once the first load is reading
            threads.submit(shards.load_adapter, 2, adapter).result(timeout=60)
            assert not first.done()
            pipe.write(config)
        first.result()


def test_empty_slots_take_no_memory(llama):
    before = psutil.Process().memory_info().rss

    with Shards(llama, max_loaded_adapters=200, max_lora_rank=512):  # room for 1 GB
        assert psutil.Process().memory_info().rss - before < 200e6


def test_more_slots_than_can_be_mapped_stop_the_launch_with_the_flags_to_lower(llama):
    with pytest.raises(LaunchError, match=r"too little memory for 1000 adapters .* --max-lora-rank"):
        Shards(llama, max_loaded_adapters=1000, max_lora_rank=2**30)


def with_config(**changes):
    def change(directory):
        file = directory / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return change


def with_tensors(changes, **config):
    def change(directory):
        file = directory / "adapter_model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in (load_file(file) | changes).items() if tensor is not None}
        save_file(tensors, file)
        with_config(**config)(directory)

    return change


def with_file(name, content):
    def change(directory):
        (directory / name.replace(".bin", ".safetensors")).unlink()
        if content is not None:
            (directory / name).write_bytes(content)

    return change


def pair(module, rank, inputs=96, outputs=96, value=0.0):
    return {
        f"{module}.lora_A.weight": torch.full((rank, inputs), value),
        f"{module}.lora_B.weight": torch.zeros(outputs, rank),
    }


BROKEN = {
    "use_dora": with_config(use_dora=True),
    "q_proj.lora_E, which": with_tensors({f"{QUERY}.lora_E": torch.zeros(4, 1)}),
    "not of low rank, so it has rank 96": with_tensors({f"{QUERY}.weight": torch.zeros(96, 96)}),
    "resized": with_tensors({"base_model.model.lm_head.weight": torch.zeros(261, 96)}),
    "beyond the model's 259": with_tensors({TOKEN_ROWS: torch.zeros(1, 96)}, trainable_token_indices=[259]),
    "no list of ids": with_tensors({TOKEN_ROWS: torch.zeros(1, 96)}),
    "lm_head are not all finite": with_tensors({"base_model.model.lm_head.weight": torch.full((259, 96), torch.nan)}),
    "which has no matrix": with_tensors(pair("base_model.model.model.norm", 4)),
    "IA3": with_config(peft_type="IA3"),
    "pissa": with_config(init_lora_weights="pissa_niter_4"),
    "rank 5, but": with_config(r=5),
    "not a finite number": with_config(lora_alpha="8"),
    "nan, which": with_config(lora_alpha=float("nan")),
    "cannot be matched": with_config(rank_pattern={"(": 4}),
    "--max-lora-rank 8": with_tensors(pair(QUERY, 9), rank_pattern={"0.self_attn.q_proj": 9}),
    "for another model": with_tensors(pair(QUERY, 4, inputs=64)),
    "not all finite": with_tensors(pair(QUERY, 4, value=torch.inf)),
    "q_proj are not all finite": with_tensors({f"{QUERY}.lora_B.weight": torch.eye(96, 4).fill_diagonal_(torch.nan)}),
    "changes model.layers.7": with_tensors(pair(QUERY.replace("0", "7"), 4)),
    "only one of": with_tensors({f"{QUERY}.lora_B.weight": None}),
    "not a floating-point tensor": with_tensors({f"{QUERY}.lora_A.weight": torch.zeros(4, 96, dtype=torch.int32)}),
    "is not a matrix": with_tensors({f"{QUERY}.lora_A.weight": torch.zeros(4)}),
    "adapter_config.json cannot be read": with_file("adapter_config.json", b"{"),
    "JSON object": with_file("adapter_config.json", b"[]"),
    "has neither": with_file("adapter_model.safetensors", None),
    "weights cannot be read": with_file("adapter_model.safetensors", b"not tensors"),
    "adapter_model.bin is damaged": with_file("adapter_model.bin", b"not tensors"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_bad_adapter_is_refused_with_its_cause_and_leaves_its_slot_empty(cause, adapter, shards, tmp_path):
    broken = shutil.copytree(adapter, tmp_path / "broken")
    BROKEN[cause](broken)
    shards.load_adapter(1, adapter)

    with pytest.raises(ValueError, match=f"adapter 'broken' cannot be served: .*{cause}"):
        shards.load_adapter(1, broken)

    assert answer(shards, 1) == answer(shards, 0)

"""Families without native code, against transformers' own forward pass."""

import functools
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import transformers

from shardline_common.process.errors import LaunchError
from shardline_shard.models.hf import paged
from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.hf.paged_check import check_logits
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.weights.formats import WeightFormat
from tests.adapters import stock_adapted, tiny_adapter
from tests.checkpoints import EVEN, FALLBACK, VOCAB_SIZE, edit_config, edit_tensors, stock_model, tiny_checkpoint
from tests.comparison import ask, assert_greedy, assert_like_stock, random_prompts
from tests.harness import Shards, cpu_ops, reference_ops
from tests.stock_vision import tiny_stock_vision

WITHOUT_A_PLAN = {"opt", "gpt_bigcode", "stablelm", "persimmon"}

QUICK_CASES = {("cohere2", 1), ("gpt_neox", 2), ("granite", 1), ("olmo2", 2), ("opt", 1), ("opt", 2), ("qwen2_moe", 2)}
"""Windows, fused projections, scaled logits, gathered outputs, learned positions, no plan, and experts."""

REMOTE_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

class HomemadeConfig(LlamaConfig):
    model_type = "{name}"

class Louder(torch.nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 1.005

class Homemade(LlamaForCausalLM):
    config_class = HomemadeConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        {after_forward}
        return output

    def __init__(self, config):
        super().__init__(config)
        {after_init}
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: tiny_checkpoint(family, tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize(
    ("family", "ranks"),
    [pytest.param(*case, marks=() if case in QUICK_CASES else pytest.mark.long) for case in product(FALLBACK, [1, 2])],
)
def test_family_matches_transformers(checkpoint, family, ranks):
    path = checkpoint(family)
    if ranks > 1 and family in WITHOUT_A_PLAN:
        with pytest.raises(LaunchError, match="--num-shard 1"):
            Shards(path, ranks)
        return
    with Shards(path, ranks) as shards:
        assert shards.info.implementation == "paged"
        assert_like_stock(shards, stock_model(path))
        linears = shards.engines[0].runner.model.linears
    halved = [part for linear in linears for part in linear.parts if len(part.inputs) < part.shape[1]]
    assert linears
    assert bool(halved) == (ranks > 1)


@pytest.mark.parametrize(
    ("family", "quantize", "make_ops"),
    [
        ("gemma", None, cpu_ops),
        ("gemma", "int8", reference_ops),
        ("qwen2_moe", None, reference_ops),
        ("qwen2_moe", "int8", cpu_ops),
    ],
)
def test_lower_precision_passes_the_start_up_check(checkpoint, family, quantize, make_ops):
    (prompt,) = random_prompts(30)
    with Shards(checkpoint(family), make_ops=lambda: make_ops(torch.bfloat16), quantize=quantize) as shards:
        assert shards.info.implementation == "paged"
        (answer,) = ask(shards, [prompt], 1, prefill=True)
    with torch.no_grad():
        logprobs = stock_model(checkpoint(family))(torch.tensor([prompt])).logits[0].log_softmax(dim=1)
    errors = torch.tensor(answer.prefill_logprobs) - logprobs[range(29), prompt[1:]]
    assert errors.abs().median() < 0.2


@pytest.mark.parametrize(
    ("family", "config", "ranks", "message"),
    [
        ("mamba", {}, 2, "neither the delta rule nor Mamba 2.*stock lane, which has one shard"),
        ("bert", {}, 1, "not causal"),
        ("olmo", {"num_key_value_heads": 1}, 2, "1 key-value heads do not divide"),
    ],
)
def test_unservable_models_are_refused(tmp_path, family, config, ranks, message):
    with pytest.raises(LaunchError, match=message):
        Shards(tiny_checkpoint(family, tmp_path, **config), ranks)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "unheard_of"}, "does not know this model type"),
        ({"num_hidden_layers": 3}, "checkpoint lacks"),
    ],
)
def test_configs_are_refused_with_the_reason(tmp_path, config, message):
    with pytest.raises(LaunchError, match=message):
        Shards(edit_config(tiny_checkpoint("olmo", tmp_path), **config))


def test_a_decoder_with_cross_attention_gives_up_its_images_for_adapters(tmp_path, caplog):
    path, (prompt,) = tmp_path / "model", random_prompts(20)
    path.mkdir()
    tiny_stock_vision("mllama", path)
    with Shards(path) as shards:
        assert (shards.info.implementation, bool(shards.info.modalities)) == ("stock", True)
    with pytest.raises(LaunchError, match="no plan for sharding"):
        Shards(path, ranks=2)
    assert "text only" not in caplog.text

    adapter = tiny_adapter(path, tmp_path / "adapter", target_modules=r".*self_attn\.[qv]_proj")
    with Shards(path, max_loaded_adapters=1) as shards:
        assert (shards.info.implementation, bool(shards.info.modalities)) == ("paged", False)
        shards.load_adapter(1, adapter)
        (answer,) = ask(shards, [prompt], adapter_slot=1)
    assert "text only" in caplog.text
    assert_greedy(stock_adapted(path, adapter), prompt, answer.ids, answer.logprobs)


def test_a_wrapper_whose_processor_does_not_load_serves_text(tmp_path, caplog):
    text = EVEN | {"model_type": "llama", "vocab_size": VOCAB_SIZE}
    path = tiny_checkpoint("fuyu", tmp_path, text_config=text, patch_size=4)
    transformers.FuyuImageProcessorPil().save_pretrained(path)
    with Shards(path, ranks=2) as shards:
        assert (shards.info.implementation, bool(shards.info.modalities)) == ("paged", False)
        assert_like_stock(shards, stock_model(path))
    assert "text only" in caplog.text


def quantize_projections(path):
    """Store them as int8, and return the stock model of the numbers that they now stand for."""
    quantized = {}

    def round_projections(tensors):
        for name, matrix in tensors.items():
            if name.endswith("_proj.weight"):
                scales = matrix.abs().amax(dim=1, keepdim=True) / 127
                quantized.update({name: (matrix / scales).round().to(torch.int8), f"{name}_scale": scales})
                tensors[name] = quantized[name] * scales
        return tensors

    edit_tensors(path, round_projections)
    stock = stock_model(path)
    edit_tensors(path, lambda tensors: tensors | quantized)
    weights = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    section = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    edit_config(path, quantization_config=section)
    return stock


def test_a_quantized_checkpoint_stays_quantized(tmp_path):
    stock = quantize_projections(tiny_checkpoint("starcoder2", tmp_path))
    with Shards(tmp_path, ranks=2, make_ops=reference_ops) as shards:
        assert_like_stock(shards, stock)
        assert shards.engines[0].runner.model.linears[0].weight.values.dtype == torch.int8


@pytest.mark.parametrize(("family", "ranks"), [("olmoe", 2), ("jamba", 1)], ids=["paged", "stock"])
def test_quantized_experts_stay_so_and_run_as_one_op(tmp_path, family, ranks):
    stock, stacks = quantize_projections(tiny_checkpoint(family, tmp_path)), []

    class Watched(ReferenceOps):
        def experts(self, x, chosen, weights, up, *rest):
            stacks.append(up)
            return super().experts(x, chosen, weights, up, *rest)

    with Shards(tmp_path, ranks, make_ops=lambda: Watched(torch.device("cpu"), torch.float32)) as shards:
        assert_like_stock(shards, stock)
    assert {expert.values.dtype for stack in stacks for expert in stack} == {torch.int8}


@pytest.fixture
def with_remote_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))

    def write(name, after_forward="", after_init=""):
        path = tiny_checkpoint("llama", tmp_path / name)
        stock = stock_model(path)
        code = REMOTE_CODE.format(name=name, after_forward=after_forward, after_init=after_init)
        (path / "homemade.py").write_text(code)
        classes = {"AutoConfig": "homemade.HomemadeConfig", "AutoModelForCausalLM": "homemade.Homemade"}
        return edit_config(path, model_type=name, auto_map=classes), stock

    monkeypatch.syspath_prepend(tmp_path / "modules")
    return write


def test_a_repositorys_code_runs_only_when_trusted(tmp_path, with_remote_code):
    path, stock = with_remote_code("faithful")
    with pytest.raises(LaunchError, match="--trust-remote-code"):
        Shards(path)
    assert not list(tmp_path.glob("modules/**/homemade.py"))
    with Shards(path, trust_remote_code=True) as shards:
        assert_like_stock(shards, stock)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("scaled", {"after_forward": "output.logits *= 2"}, None),
        (
            "louder",
            {"after_init": "self.model.embed_tokens.__class__ = Louder"},
            "on paged attention its logits differ",
        ),
        ("peeking", {"after_forward": "output.logits += self.lm_head.weight[:, 0]"}, "its code reads the weight"),
    ],
)
def test_a_models_own_arithmetic_is_run_or_demotes_it_with_a_warning(with_remote_code, caplog, name, change, reason):
    path, _ = with_remote_code(name, **change)
    with Shards(path, trust_remote_code=True) as shards:
        assert shards.info.implementation == ("stock" if reason else "paged")
        assert_like_stock(shards, transformers.AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True))
    demotions = [record for record in caplog.records if "stock lane" in record.message]
    if reason is None:
        assert not demotions
    else:
        (demotion,) = demotions
        assert demotion.levelname == "WARNING" and reason in demotion.message


def test_a_fault_in_the_paged_lane_stops_the_launch_and_demotes_nothing(checkpoint, monkeypatch):
    monkeypatch.setattr(paged.PagedModel, "probe", lambda *_: [][0])
    with pytest.raises(LaunchError, match=r"Cannot serve this opt model: IndexError.*--disable-paged-lane"):
        Shards(checkpoint("opt"))
    with Shards(checkpoint("opt"), disable_paged_lane=True) as shards:
        assert shards.info.implementation == "stock"


def test_logits_are_scaled_as_the_models_own_code_does(tmp_path):
    """HyperCLOVAX multiplies by the setting by which Granite divides."""
    path, (prompt,) = (
        tiny_checkpoint("hyperclovax", tmp_path, dtype=torch.bfloat16, logits_scaling=0.93),
        random_prompts(30),
    )
    with Shards(path, make_ops=lambda: cpu_ops(torch.bfloat16)) as shards:
        assert shards.info.implementation == "paged"
        (answer,) = ask(shards, [prompt], 1, prefill=True)
    with torch.no_grad():
        logprobs = stock_model(path)(torch.tensor([prompt])).logits[0].log_softmax(dim=1)
    assert answer.prefill_logprobs == pytest.approx(logprobs[range(29), prompt[1:]].tolist(), abs=0.15)


def test_a_wrong_factor_is_told_from_larger_rounding_errors():
    loader = SimpleNamespace(format=WeightFormat(), ops=reference_ops(torch.bfloat16))
    expected, noise = torch.randn(2, 24, 1000, generator=torch.Generator().manual_seed(0))
    check_logits(expected + 0.1 * noise, expected, loader)
    with pytest.raises(NotPagedError, match=r"0\.95 times"):
        check_logits(0.95 * expected + 0.1 * noise, expected, loader)
    with pytest.raises(NotPagedError, match="differ"):
        check_logits(expected * torch.nan, expected, loader)

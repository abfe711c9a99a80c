"""`--kv-cache-dtype` in a whole shard."""

import pytest
import torch

from shardline_common.process.errors import LaunchError
from tests.checkpoints import edit_tensors, stock_model, tiny_checkpoint
from tests.harness import Shards, reference_ops, request


def test_int8_shrinks_the_cache_and_gives_the_same_bits_on_any_number_of_ranks(tmp_path):
    path, asked = tiny_checkpoint("llama", tmp_path), [request(list(range(3, 60)), 8)]
    with (
        Shards(path) as exact,
        Shards(path, kv_cache_dtype="int8") as one,
        Shards(path, ranks=2, kv_cache_dtype="int8") as two,
    ):
        assert one.info.pool_block_bytes[0] < exact.info.pool_block_bytes[0] / 3
        assert one.info.fingerprint != exact.info.fingerprint
        assert one.generate(asked)[0].content == two.generate(asked)[0].content


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("deepseek_v3", {"kv_cache_dtype": "int8"}, "latent or sparse attention"),
        ("deepseek_v4", {"kv_cache_dtype": "int8"}, "latent or sparse attention"),
        ("llama", {"kv_cache_dtype": "int8", "make_ops": reference_ops}, "choose one of auto, fp8_e4m3fn, fp8_e5m2"),
        ("llama", {"kv_cache_dtype": "fp8_e5m2"}, "choose one of auto, int8"),
    ],
)
def test_a_type_that_the_cache_cannot_have_is_refused(tmp_path, family, settings, message):
    with pytest.raises(LaunchError, match=message):
        Shards(tiny_checkpoint(family, tmp_path), **settings)


def with_large_values(tensors):
    """The same model, whose values are far outside the range of fp8."""
    gains = {"v_proj.weight": 2**14, "o_proj.weight": 2**-14}
    return {name: tensor * gains.get(name.partition("self_attn.")[2], 1) for name, tensor in tensors.items()}


def calibrated_scales(model, prompt, key_name, value_name):
    """As quantizers compute them: the largest key or value that was seen becomes the largest number of e4m3."""
    scales = {}
    for index, layer in enumerate(model(prompt, use_cache=True).past_key_values.layers):
        for name, stored in ((key_name, layer.keys), (value_name, layer.values)):
            scales[f"model.layers.{index}.self_attn.{name}"] = stored.detach().abs().max() / 448
    return scales


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path, names):
    path, prompt = tiny_checkpoint("llama", tmp_path), torch.arange(3, 60)[None]
    edit_tensors(path, with_large_values)
    stock = stock_model(path)
    expected = stock(prompt).logits[0, :-1].log_softmax(dim=1).gather(1, prompt[0, 1:, None])[:, 0].detach()

    def error():
        with Shards(path, ranks=2, make_ops=reference_ops, kv_cache_dtype="fp8_e4m3fn") as shards:
            (answer,) = shards.generate([request(prompt[0].tolist(), 1, prefill=True)])
        return float((torch.tensor(answer.prefill_logprobs[-len(expected) :]) - expected).abs().mean())

    clamped = error()
    edit_tensors(path, lambda tensors: tensors | calibrated_scales(stock, prompt, *names))
    assert error() < 0.2 < clamped / 5


def test_a_scale_that_is_not_positive_is_refused_only_where_it_would_be_used(tmp_path):
    path = tiny_checkpoint("llama", tmp_path)
    edit_tensors(path, lambda tensors: tensors | {"model.layers.0.self_attn.k_scale": torch.tensor(0.0)})
    with Shards(path, make_ops=reference_ops) as shards:
        assert len(shards.generate([request([3, 4], 2)])[0].ids) == 2
    with pytest.raises(LaunchError, match=r"k_scale` is 0\.0"):
        Shards(path, make_ops=reference_ops, kv_cache_dtype="fp8_e4m3fn")

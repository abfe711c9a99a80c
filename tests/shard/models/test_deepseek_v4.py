"""DeepSeek V4, beyond what every native family is tested for."""

import copy
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from shardline_common.process.errors import LaunchError
from shardline_shard.execution.pools import arrange
from shardline_shard.ops.reference import E2M1
from tests.checkpoints import (
    YARN,
    copied_checkpoint,
    edit_config,
    edit_tensors,
    shared_checkpoint,
    stock_model,
    tiny_checkpoint,
)
from tests.comparison import assert_like_stock, random_prompts
from tests.harness import Shards, request
from tests.speculators import add_prediction_head, record_drafts, write_medusa

FP8 = r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|indexer\.wq_b|shared_experts\.w\d)\.weight$"
FP4 = r"\.experts\.\d+\.w\d\.weight$"


def published_name(name):
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
    return name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-5, -3, shape)


def as_fp8(matrix):
    """Return the stored values and scales, and what they stand for."""
    scales = powers_of_two(*(-(-size // 32) for size in matrix.shape))
    wide = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(matrix), : matrix.shape[1]]
    values = (matrix / wide).to(torch.float8_e4m3fn)
    return values, scales, values.float() * wide


def as_fp4(matrix):
    scales, codes = powers_of_two(len(matrix), matrix.shape[1] // 32), torch.randint(16, matrix.shape)
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
    return pairs, scales, torch.tensor(E2M1)[codes] * scales.repeat_interleave(32, 1)


def test_the_published_form_matches_transformers(tmp_path):
    """The makers' names and config, fp8 blocks, fp4 experts, and runs of 128 positions."""
    torch.manual_seed(0)
    options = {"compress_rates": None, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    plain = tiny_checkpoint("deepseek_v4", tmp_path / "plain", **options)
    served = shutil.copytree(plain, tmp_path / "served")
    stored, exact = {}, {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        own = published_name(name)
        stored[own] = exact[name] = tensor
        for pattern, quantize in ((FP8, as_fp8), (FP4, as_fp4)):
            if re.search(pattern, own):
                stored[own], scales, exact[name] = quantize(tensor)
                stored[own.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
    assert {"embed.weight", "hc_head_fn", "layers.0.attn.wo_a.scale", "layers.2.ffn.experts.0.w1.scale"} <= set(stored)
    edit_tensors(plain, lambda _: exact)
    edit_tensors(served, lambda _: stored)
    edit_config(
        served,
        *("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"),
        compress_ratios=[128, 0, 4, 0],
        num_hash_layers=1,
        qk_rope_head_dim=8,
        rope_scaling={"type": "yarn", "factor": YARN["factor"], "original_max_position_embeddings": 16},
        expert_dtype="fp4",
        quantization_config={"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]},
    )
    with Shards(served, ranks=2) as shards:
        assert_like_stock(shards, stock_model(plain), lengths=(140,))


def stock_head(path):
    """The makers' description of the head, on transformers' layer. transformers has no head for this family."""
    model = stock_model(path)
    inner, tensors = model.model, load_file(path / "model.safetensors")
    layer, collapse = copy.deepcopy(inner.layers[1]), copy.deepcopy(inner.hc_head)
    for module in (layer, collapse):
        for tensor in module.state_dict().values():
            tensor.copy_(tensor.roll(1, dims=-1))
    seen = {}
    inner.hc_head.register_forward_pre_hook(lambda _, inputs: seen.update(streams=inputs[0]))
    inner.layers[1].register_forward_pre_hook(lambda _, __, named: seen.update(named=named), with_kwargs=True)

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], tensors[f"mtp.0.{name}.weight"], model.config.rms_norm_eps)

    @torch.no_grad()
    def guesses(tokens, count):
        inner(torch.tensor([tokens[:-1]]), use_cache=False)
        streams, following = seen["streams"], tokens[1:]
        for _ in range(count):
            ids = torch.tensor([following])
            inner(ids, use_cache=False)  # for the masks and positions of this length
            embedded = norm(inner.embed_tokens(ids), "enorm") @ tensors["mtp.0.e_proj.weight"].T
            joined = embedded[:, :, None] + norm(streams, "hnorm") @ tensors["mtp.0.h_proj.weight"].T
            result = layer(joined, **seen["named"])[:, -1:]
            following = [*following, int(model.lm_head(norm(collapse(result), "norm")).argmax())]
            streams = torch.cat([streams, result], dim=1)
        return following[-count:]

    return guesses


def test_the_prediction_head_reads_the_streams(tmp_path, monkeypatch):
    path = add_prediction_head(copied_checkpoint("deepseek_v4", tmp_path), like=1)
    drafted = record_drafts(monkeypatch)
    with Shards(path, speculate=2) as shards:
        shards.generate([request(prompt, 5) for prompt in random_prompts(21, 2)], chunk=13)

    guesses = stock_head(path)
    assert len(drafted) > 3 and max(len(drafts) for _, drafts in drafted) == 2
    for tokens, drafts in drafted:
        assert drafts == guesses(tokens, len(drafts))


def test_medusa_heads_can_share_the_output_layer(tmp_path):
    path, requests = shared_checkpoint("deepseek_v4"), [request(*random_prompts(9))]
    with Shards(path) as shards:
        (expected,) = shards.generate(requests)
        width = shards.engines[0].runner.model.spec.width
    heads = write_medusa(tmp_path / "medusa", path, [(torch.zeros(width, width), torch.zeros(width))])
    with Shards(path, ranks=2, speculate=1, medusa_path=str(heads)) as shards:
        assert shards.generate(requests)[0].content == expected.content


def test_only_pooled_keys_are_kept_for_the_whole_history():
    with Shards(shared_checkpoint("deepseek_v4")) as shards:
        runner = shards.engines[0].runner
    pools = arrange(runner.model.spec.caches)
    assert [group.window for group in pools[0].groups] == [0]
    assert {group.window for pool in pools[1:] for group in pool.groups} == {8, 12, 18}
    # One key for runs of 18, and four keys and four index keys for runs of 4.
    assert pools[0].block_bytes(runner.ops, torch.float32) == 4 * (32 + 4 * 32 + 4 * 16)


def test_a_hash_table_with_an_unknown_expert_is_refused(tmp_path):
    def shift(tensors):
        return {name: tensor + 1 if name.endswith("tid2eid") else tensor for name, tensor in tensors.items()}

    edit_tensors(copied_checkpoint("deepseek_v4", tmp_path), shift)
    with pytest.raises(LaunchError, match="tid2eid` names an expert outside the model's 8"):
        Shards(tmp_path)

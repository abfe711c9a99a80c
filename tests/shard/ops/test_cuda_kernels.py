"""Each Triton kernel against the reference, in the interpreter."""

import random
from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch

from tests.shard.ops.cuda_interpreter import interpreted_ops, strict_interpreter

# isort: split
import triton
import triton.language as tl

from shardline_common.process.errors import LaunchError
from shardline_shard.ops.cuda import Hardware
from shardline_shard.ops.cuda.splits import find_split
from shardline_shard.ops.interface import Heads, Layout, Norm, Rotation, Scores, Weight
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.ops.reference_sampling import gumbel
from tests.shard.ops import cases, checks
from tests.shard.ops.cuda_cases import BF16, CASES, E4M3, E5M2, F16, F32, attention, matrix, ops_for
from tests.shard.ops.sweeps import sweep

REFERENCE = ReferenceOps(torch.device("cpu"), F32)
# Between them, these launch every kernel.
QUICK_CASES = [
    "rms norm",
    "gated silu",
    "attention, partly rotated",
    "latent attention, e4m3",
    "unquantized matrix",
    "int4 in small groups",
    "4-bit floats",
    "torch's fp8",
    "adapters of a high rank",
    "grouped routing",
    "experts with adapters",
    "rotation",
    "pooled keys, overlapping",
    "sparse attention and a window",
    "residual streams",
    "penalties",
    "sampling under a mask",
]


@pytest.fixture(autouse=True)
def launches():
    with strict_interpreter() as launches:
        yield launches


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("name", sweep(CASES, QUICK_CASES))
def test_kernel_matches_the_reference(name):
    cards = (Hardware(capability, processors=4) for capability in (80, 89))
    checks.compare(next(filter(None, (ops_for(name, REFERENCE.device, card) for card in cards))), CASES[name][1])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("split prefill", ["attention_kernel", "merge_kernel"] * 2, marks=pytest.mark.long),
        ("torch's int4", []),
        ("torch's int4 on blocks", []),
        ("torch's fp8", ["quantize_kernel"]),
    ],
)
def test_kernels_that_are_asked_for_are_used(launches, name, expected):
    CASES[name][1](checks.Inputs(ops_for(name, REFERENCE.device, Hardware(89, processors=4)), seed=0))
    assert [kernel for kernel, *_ in launches if kernel not in ("embed_kernel", "rotate_and_store_kernel")] == expected


@pytest.mark.parametrize(
    ("dtype", "use", "cause"),
    [(BF16, {"capability": 86}, "sm_89"), (F16, {}, "bfloat16"), (BF16, {"reproducible": True}, "--reproducible")],
)
def test_a_kernel_that_cannot_be_had_stops_the_launch(dtype, use, cause):
    with pytest.raises(LaunchError, match=f"--cuda-kernels torch-fp8 .*{cause}"):
        interpreted_ops(dtype, **{"capability": 90} | use, kernels=frozenset({"torch-fp8"}))


@pytest.mark.parametrize("seed", sweep(range(12), [2]))
def test_attention_on_ragged_random_batches(seed):
    pick = random.Random(seed)
    causal, kv = pick.random() < 0.75, pick.choice([1, 2])
    shapes = [
        (rows, rows * causal + pick.randint(1 - causal, 150)) for rows in pick.sample([0, 1, 1, 5, 16, 17, 45], 3)
    ]
    check = attention(
        (kv * pick.choice([1, 3, 4]), kv, pick.choice([8, 20, 64])),
        shapes,
        cache_dtype=pick.choice([None, None, E4M3, E5M2]),
        causal=causal,
        window=pick.choice([None, 1, 17, 64, 65]) if causal else None,
        soft_cap=pick.choice([None, 1.5]),
        alibi=pick.random() < 0.3,
        reach=pick.choice([0, 0, 9]),
    )
    checks.compare(interpreted_ops(F32, capability=pick.choice([80, 90]), processors=pick.choice([1, 6])), check, seed)


@pytest.mark.parametrize("seed", sweep(range(8), [0]))
def test_quantized_products_of_random_shapes(seed):
    pick = random.Random(seed)
    groups = pick.choice([1, 2, 5])
    inputs = 2 * pick.randint(1, 300) if groups == 1 else groups * pick.choice([2, 16, 32, 96, 256])
    dtype, shape = [torch.int8, torch.uint8, E4M3][seed % 3], (pick.randint(1, 100), inputs)
    check = matrix(dtype, shape, [0, 1, pick.randint(2, 40), 129], groups=groups, extras=pick.random() < 0.5)
    checks.compare(interpreted_ops(F32, capability=pick.choice([80, 90]), processors=pick.choice([1, 6])), check, seed)


@pytest.mark.parametrize("cache_dtype", [E4M3, E5M2])
def test_every_float16_is_rounded_to_fp8_as_torch_rounds_it(cache_dtype):
    every = torch.arange(-(2**15), 2**15).short().view(F16).nan_to_num(0, torch.inf, -torch.inf).view(8, 8192)
    heads, ops = Heads(0, 1, 8192), interpreted_ops(F16)
    cache = ops.allocate_cache(1, heads, cache_dtype)

    ops.rotate_and_store(every.repeat(1, 2), ints(*range(8)), ints(*range(8)), heads, Rotation(), cache)

    limit = torch.finfo(cache_dtype).max
    expected = every.float().clamp(-limit, limit).to(cache_dtype).view(torch.uint8)
    assert torch.equal(cache.keys[0, 0, :8].view(torch.uint8), expected)
    assert torch.equal(cache.values[0, 0, :8].view(torch.uint8), expected)


def test_every_e4m3_is_read_exactly_without_hardware_support():
    every = torch.tensor([[byte for byte in range(256) if byte & 0x7F != 0x7F]], dtype=torch.uint8).view(E4M3)
    ops = interpreted_ops(capability=80)
    assert torch.equal(ops.embed(ints(0), ops.pack(Weight(every, scales=torch.ones(1, 1)))), every.float())


def test_a_cache_may_hold_more_than_two_billion_elements():
    heads, ops, block = Heads(1, 1, 128), interpreted_ops(), 2**20 + 1
    cache = ops.allocate_cache(block + 1, heads, E5M2)  # its pages are never touched
    qkv = torch.tensor([[1.0, 1.0, 3.0]]).repeat_interleave(128, dim=1)

    queries = ops.rotate_and_store(qkv, ints(0), ints(block * ops.block_size), heads, Rotation(), cache)
    mixed = ops.attend(queries, heads, Scores(1.0), Layout(ints(0, 1), ints(1), ints(0), ints(block), 1), cache)

    assert (cache.values[block, 0, 0].float() == 3).all()
    assert (mixed == 3).all()


@pytest.mark.parametrize("rows", [1, 20])
def test_blocks_far_behind_the_window_are_not_read(rows):
    heads, ops = Heads(1, 1, 16), interpreted_ops()
    cache = ops.allocate_cache(1, heads, F32)
    cache.keys.fill_(0), cache.values.fill_(2)
    nowhere = 2**20
    layout = Layout(ints(0, rows), ints(1024), ints(0), ints(*[nowhere] * 56, *[0] * 8), rows)
    attend = partial(ops.attend, torch.ones(rows, 16), heads, layout=layout, cache=cache)

    torch.testing.assert_close(attend(Scores(1.0, window=50)), torch.full((rows, 16), 2.0))
    with pytest.raises(Exception, match="outside every argument"):
        attend(Scores(1.0))


def test_decodes_beside_a_prefill_do_not_get_its_grid(launches):
    heads, ops, prompt, decodes = Heads(4, 1, 16), interpreted_ops(F16), 320, 8
    cache = ops.allocate_cache(1, heads, F16)
    row_starts = ints(0, *range(prompt, prompt + decodes + 1))
    layout = Layout(row_starts, ints(prompt, *[1] * decodes), ints(*[0] * (1 + decodes)), ints(*[0] * 20), prompt)

    ops.attend(torch.zeros(prompt + decodes, 64, dtype=F16), heads, Scores(1.0), layout, cache)

    large, small = (grid for name, grid, *_ in launches if name == "attention_kernel")
    assert large[1] <= prompt * 4 // 128 + 1 + decodes
    assert small[1] <= 4 * (1 + decodes) + 4 * ops.hardware.processors


@triton.jit
def list_splits(found, row_starts, lengths, sequences, behind, spare):
    index = tl.program_id(0)
    sequence, _, splits, _ = find_split(index, row_starts, lengths, sequences, 16, behind, spare, 4, 16, 64, True)
    tl.store(found + index, tl.where(splits > 0, sequence, -1))


@pytest.mark.parametrize(
    ("lengths", "behind", "expected"),
    [
        ([300] * 16 + [100_000] + [300] * 16 + [0] * 31, 2**30, [1] * 16 + [61] + [1] * 16),
        ([100_000, 128], 127, [2, 2]),
        ([0] * 299 + [6400], 2**30, [0] * 299 + [66]),
    ],
    ids=["one long sequence among 33", "a window", "more sequences than one load"],
)
def test_programs_go_to_the_sequences_that_have_the_keys(lengths, behind, expected):
    """An H100 has 66 spare programs for each of 8 KV heads."""
    row_starts = ints(0, *accumulate(length > 0 for length in lengths))
    found = torch.empty(int(row_starts[-1]) + 66, dtype=torch.int32)

    list_splits[(len(found),)](found, row_starts, ints(*lengths), len(lengths), behind, 66)

    assert found[found >= 0].bincount().tolist() == expected


def test_a_long_sequence_among_short_ones_is_merged_from_many_splits():
    check = attention((2, 1, 16), [(1, 20), (2, 1300), (0, 0), (1, 70)], sinks=True)
    checks.compare(interpreted_ops(processors=8), check)


def choice(rows, temperature=1.0, seed=0, **filters):
    keys = torch.randint(-(2**31), 2**31, (rows, 2), generator=torch.Generator().manual_seed(seed)).int()
    return replace(cases.choice(rows, temperature, **filters), keys=keys)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-38},
        {"temperature": 1e-5, "top_p": 0.5, "typical_p": 0.5},
        {"temperature": 1e30, "top_k": 7},
        {"top_k": 1},
        {"top_k": 2**31 - 1, "top_p": 1e-30},
        {"top_k": 290, "top_p": 0.97},
        {"min_p": 1.0},
        {"temperature": 2.0, "min_p": 0.1},
        {"typical_p": 1e-6},
        {"temperature": 0.6, "typical_p": 0.95},
    ],
    ids=str,
)
def test_sampling_continuous_logits_at_the_edges_of_each_setting(settings):
    logits = 3 * torch.randn(3, 300, generator=torch.Generator().manual_seed(1))
    logits[:, ::7] = -torch.inf
    ours, theirs = logits.clone(), logits.clone()

    tokens = interpreted_ops().sample(ours, choice(3, **settings))

    assert torch.equal(tokens, REFERENCE.sample(theirs, choice(3, **settings)))
    torch.testing.assert_close(ours, theirs)


def test_the_noise_alone_picks_the_token_that_the_reference_hash_picks():
    flat = choice(8, seed=5)
    tokens = interpreted_ops().sample(torch.zeros(8, 30000), flat)
    assert tokens.tolist() == gumbel(flat.keys, 30000).argmax(dim=1).tolist()


def test_scores_rank_ties_by_id_and_run_out_with_the_possible_tokens():
    logits = torch.full((1, 9000), -torch.inf)
    logits[0, [8999, 5, 8197, 40]] = torch.tensor([1.0, 1.0, 1.0, 2.0])

    logprobs, top_ids, top_logprobs = interpreted_ops().score(logits, ints(8197), 6)

    assert top_ids[0, :4].tolist() == [40, 5, 8197, 8999]
    assert top_logprobs[0, 2] == logprobs[0]
    torch.testing.assert_close(top_logprobs, logits.log_softmax(1).topk(6).values)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_broken_logits_give_a_real_token_and_no_finite_logprob(temperature, broken):
    ops, logits = interpreted_ops(), torch.zeros(2, 100)
    logits[0], logits[1, 3] = broken, broken

    tokens = ops.sample(logits, choice(2, temperature, top_k=5, top_p=0.5, typical_p=0.5))

    assert all(0 <= token < 100 for token in tokens.tolist())
    assert not ops.score(logits, tokens, 2)[0].isfinite().any()


def test_heads_that_fit_no_tile_stop_the_launch():
    with pytest.raises(LaunchError, match=r"width 1024 .* --disable-custom-kernels"):
        attention((1, 1, 1024), [(1, 1)])(checks.Inputs(interpreted_ops(F16), seed=0))
    with pytest.raises(LaunchError, match=r"width 576 .* --disable-custom-kernels"):
        CASES["latent attention"][1](checks.Inputs(interpreted_ops(F16, capability=75), seed=0))


def test_columns_that_are_not_adjacent_are_refused():
    with pytest.raises(ValueError, match="last dimension must be dense"):
        interpreted_ops().norm(torch.ones(8, 4).T, Norm(torch.ones(8), 1e-5))

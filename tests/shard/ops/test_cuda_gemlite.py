"""`--cuda-kernels gemlite`: GemLite's own kernels on shardline's matrices, in the interpreter."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.shard.ops.cuda_interpreter import interpreted_ops, strict_interpreter

# isort: split
from triton.runtime import Autotuner, driver, interpreter

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.ops.cuda import Hardware, TritonOps
from tests.card.node import simulated_node
from tests.shard.ops import checks
from tests.shard.ops.cuda_cases import F16

pytestmark = pytest.mark.long


@pytest.fixture
def launches(monkeypatch):
    """GemLite asks what the card is, and times its tiles. Here the first tile wins."""
    card = SimpleNamespace(name="NVIDIA A100", multi_processor_count=108, major=8, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    active = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="cuda"),
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 163 << 10}),
    )
    monkeypatch.setattr(driver, "_active", active)
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
    convert = interpreter._implicit_cvt  # which fails on a bool
    monkeypatch.setattr(
        interpreter, "_implicit_cvt", lambda value: convert(int(value) if type(value) is bool else value)
    )
    patch_language = interpreter._patch_lang_core

    def with_tensor_indices(language, scope):
        """In a compiled kernel, a loop's index is a tensor."""
        patch_language(language, scope)
        indices = language.range
        language.range = lambda *bounds, **_: map(convert, indices(*bounds))

    monkeypatch.setattr(interpreter, "_patch_lang_core", with_tensor_indices)
    with strict_interpreter() as launches:
        yield launches


def gemlite_ops():
    return interpreted_ops(F16, kernels=frozenset({"gemlite"}))


def test_products_of_every_size_and_lookups_agree_with_the_reference(launches):
    rows = [1, 3, 20, 64, 260]
    check = partial(checks.check_matrix, rows=rows, shape=(64, 1024), dtype=torch.uint8, groups=8, extras=True)
    checks.compare(gemlite_ops(), check)

    names = [name for name, *_ in launches]
    assert names == [
        "embed_kernel",
        *["gemv_INT_revsplitK_kernel"] * 2,
        "gemm_splitK_INT_kernel",
        "gemm_INT_kernel",
        "widen_kernel",
    ]


def test_blocks_with_offsets_or_mins_do_too(launches):
    checks.compare(gemlite_ops(), partial(checks.check_blocks, rows=[8], shape=(64, 1024), kinds=["q4_0", "q4_k"]))
    assert [name for name, *_ in launches].count("gemm_splitK_INT_kernel") == 2


def test_the_weights_are_held_once_and_a_reload_keeps_their_buffers(launches):
    ops = gemlite_ops()
    inputs = checks.Inputs(ops, seed=0)
    old, new = (inputs.weight(64, 1024, torch.uint8, groups=8, extras=False) for _ in range(2))
    matrix, x = ops.pack(old), inputs.activations(8, 1024)

    assert matrix.stored.data is matrix.vendor.words
    assert ops.pack(new, into=matrix) is matrix
    assert torch.equal(ops.linear(x, matrix), ops.linear(x, ops.pack(new)))


def test_several_shards_are_refused():
    settings = ShardSettings(model_path="", tokenizer_path="", cuda_kernels=["gemlite"], world_size=2)
    with pytest.raises(LaunchError, match="gemlite needs --num-shard 1"):
        Hardware(80, 108).using(settings)


def test_the_kernels_that_read_its_layout_compile():
    with simulated_node(kernels="compile") as node:
        ops = TritonOps(node.cards[0].device, F16)
        inputs = checks.Inputs(ops, seed=0)
        matrix = ops.pack(inputs.weight(64, 1024, torch.uint8, groups=8, extras=False))
        words = matrix.stored.data.view(torch.int32).T.contiguous()
        matrix = replace(matrix, stored=matrix.stored._replace(data=words))
        ops.embed(inputs.indices([3]), matrix)
        ops.linear(inputs.activations(300, 1024), matrix)
    assert node.cards[0].log.compiled == ["embed_kernel", "widen_kernel"]

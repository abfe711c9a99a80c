"""What surrounds the CPU kernels: choosing a library, threads and memory."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from shardline_common.process.cores import node_of_rank, numa_nodes, usable_cores
from shardline_shard.ops.cpu import CpuOps, KernelsMissing, build, instruction_sets, native
from shardline_shard.ops.cpu.fields import Record
from shardline_shard.ops.interface import Heads
from tests.shard.ops import cases


def test_the_best_instruction_set_is_the_default_and_another_can_be_forced(monkeypatch):
    monkeypatch.delenv("SHARDLINE_INSTRUCTION_SET", raising=False)
    assert CpuOps(torch.float32).instruction_set == instruction_sets()[0]
    monkeypatch.setenv("SHARDLINE_INSTRUCTION_SET", "portable")
    assert CpuOps(torch.float32).instruction_set == "portable"
    with pytest.raises(ValueError, match=r"'mmx' is unknown; choose one of .*portable"):
        CpuOps(torch.float32, instruction_set="mmx")


def test_without_a_compiler_the_build_complains_and_the_kernels_are_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    assert "CPU kernels was not built" in build.build(["best"], tmp_path)[0]

    monkeypatch.setattr(native, "HERE", tmp_path)
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)
    with pytest.raises(KernelsMissing):
        CpuOps(torch.float32)


def test_cxxflags_reach_the_compiler_and_fast_math_is_refused(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("SHARDLINE_CXXFLAGS", "-ffast-math")
    assert "CPU kernels was not built" in build.build(["best"], tmp_path)[0]
    assert "Take -ffast-math and -Ofast out of SHARDLINE_CXXFLAGS" in capfd.readouterr().err


def test_a_checkout_builds_for_this_processor_alone_and_again_only_after_a_change(monkeypatch, tmp_path):
    """With the kernels' sources replaced by an empty one."""
    (tmp_path / "kernels").mkdir()
    shutil.copy(build.HERE / "kernels/processor.cpp", tmp_path / "kernels")
    (tmp_path / "kernels/empty.cpp").touch()
    (tmp_path / "kernels" / build.COMMON_HEADER).touch()
    monkeypatch.setattr(build, "HERE", tmp_path)

    def libraries(*wanted):
        assert build.build(wanted, tmp_path) == []
        return {path.stem.removeprefix("libkernels_"): path.stat().st_mtime_ns for path in tmp_path.glob("*.so")}

    first = libraries("best")
    assert first.keys() == {"processor", instruction_sets()[0]}
    assert libraries("best", "portable").items() >= first.items()
    os.utime(tmp_path / "kernels/empty.cpp", (time.time() + 1,) * 2)
    rebuilt = libraries("best")
    assert rebuilt.keys() == first.keys() and not rebuilt.items() & first.items()


def test_wrong_tensors_are_refused_before_a_kernel_reads_them():
    ops = CpuOps(torch.float32)
    packed = ops.pack(cases.weight("plain", 8, 8))
    with pytest.raises(ValueError, match="shape"):
        ops.linear(torch.zeros(2, 7), packed)
    with pytest.raises(TypeError, match="bfloat16"):
        ops.linear(torch.zeros(2, 8, dtype=torch.bfloat16), packed)
    with pytest.raises(TypeError, match="int64"):
        ops.embed(torch.zeros(2, dtype=torch.int64), packed)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"columns": 8}, r"has no \['columns'\]"),
        ({"width": 8.0}, "Activate.width"),
        ({"x": torch.zeros(8, 2).T}, "Activate.x: expected dense rows"),
        ({"out": torch.zeros(2, 8, dtype=torch.int32)}, "Activate.out: expected torch.float32"),
        ({"activation": Record("Norm", bytes(16))}, "expected a record of Activation"),
    ],
)
def test_arguments_are_matched_to_the_compiled_struct_by_name_and_type(wrong, message):
    kernels, x, out = CpuOps(torch.float32).kernels, torch.randn(2, 8), torch.zeros(2, 8)
    relu = kernels.record("Activation", gated=False, function="relu", sharpness=1, limit=0, up_shift=0)
    fields = {"activation": relu, "x": x, "width": 8, "out": out, "rows": 2}  # not in the struct's order
    kernels.call("Activate", **fields)
    assert torch.equal(out, x.relu())
    with pytest.raises(TypeError, match=message):
        kernels.call("Activate", **fields | wrong)
    with pytest.raises(TypeError, match=r"needs \['gated'\]"):
        kernels.record("Activation", function="relu", sharpness=1, limit=0, up_shift=0)
    with pytest.raises(TypeError, match=r"expected one of .*'silu'"):
        kernels.record("Activation", function="swish", gated=False, sharpness=1, limit=0, up_shift=0)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/box/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/box\n4:cpu,cpuacct:/box",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            2,
        ),
        ({f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}, 4),
    ],
)
def test_threads_follow_the_cores_and_the_quota(monkeypatch, tmp_path, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected


def test_several_callers_and_far_more_threads_than_cores():
    ops = CpuOps(torch.float32, threads=4 * usable_cores())
    packed, inputs = ops.pack(cases.weight("plain", 512, 64)), torch.randn(3, 5, 64)
    expected = [ops.linear(x, packed) for x in inputs]

    def repeat(index):
        return all(torch.equal(ops.linear(inputs[index], packed), expected[index]) for _ in range(300))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(repeat, range(3)))


def test_an_unused_cache_takes_no_memory():
    ops, before = CpuOps(torch.bfloat16), psutil.Process().memory_info().rss
    cache = ops.allocate_cache(16384, Heads(8, 8, 128), torch.bfloat16)
    assert cache.memory.nbytes == 1 << 30
    assert psutil.Process().memory_info().rss - before < 32 << 20


def test_a_result_is_not_reused_while_a_view_of_it_lives():
    ops, norm = CpuOps(torch.float32), cases.norm(64)
    view = ops.norm(torch.randn(4, 64), norm)[1:, 3:]
    expected = view.clone()
    for _ in range(3):
        ops.norm(torch.randn(4, 64), norm)
    assert torch.equal(view, expected)


def test_graphs_share_a_few_buffers():
    ops, norm, x, addresses = CpuOps(torch.float32), cases.norm(64), torch.randn(4, 64), set()

    def layers():
        hidden = x
        for _ in range(20):
            hidden = ops.norm(hidden, norm)
            addresses.add(hidden.data_ptr())
        return hidden

    replays = [ops.capture(layers) for _ in range(3)]
    assert len(addresses) == 2
    assert torch.equal(replays[1](), layers())


def test_ranks_are_dealt_over_numa_nodes_only_where_that_comes_out_even(tmp_path):
    for cpu in range(8):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
    even, odd = nodes = numa_nodes(range(8), tmp_path)

    assert (even, odd) == ({0, 2, 4, 6}, {1, 3, 5, 7})
    assert [node_of_rank(nodes, rank, 4) for rank in range(4)] == [even, even, odd, odd]
    assert node_of_rank(nodes, 0, 1) is node_of_rank(nodes, 0, 3) is None
    assert node_of_rank(numa_nodes([0, 2], tmp_path), 0, 2) is None
    assert node_of_rank(numa_nodes([0, 1, 2], tmp_path), 0, 2) is None

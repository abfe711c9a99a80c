"""What sparse attention reads in a decode step, and how long it takes: one layer of DeepSeek V3.2's shape, in bfloat16.

    python -m benchmarks.sparse [--tokens 2048 8192 32768] [--threads N]

Reads are observed, not worked out. The kernel runs on a cache that has never been touched, and Linux then says which
of its pages were mapped in. The indexer's own keys, which are 22% of the latents' size, are all read.
"""

import argparse
import ctypes
import mmap
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.interface import Heads, Layout, Scores
from shardline_shard.ops.sparse import Entries, KeySet

HEADS = Heads(query=128, kv=1, width=576, latent=512)
INDEX_HEADS, INDEX_WIDTH, CHOSEN = 64, 128, 2048
DTYPE = torch.bfloat16
SCALE = 192**-0.5


def milliseconds(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def pages_read(ops: CpuOps, queries: Tensor, key_set: KeySet) -> set[int]:
    """Attend to an untouched copy of the cache, and return the numbers of the pages that are mapped in afterwards."""
    like = key_set.entries.memory
    mapping = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    mapping.madvise(mmap.MADV_NOHUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=like.dtype).view(like.shape)
    ops.attend_entries(queries, HEADS, SCALE, [replace(key_set, entries=replace(key_set.entries, memory=memory))])
    resident = np.zeros(-(-like.nbytes // mmap.PAGESIZE), np.uint8)
    address, size = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(like.nbytes)
    if ctypes.CDLL(None, use_errno=True).mincore(address, size, ctypes.c_void_p(resident.ctypes.data)):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return set(np.flatnonzero(resident & 1).tolist())


def pages_holding(keys: list[int]) -> set[int]:
    size = HEADS.width * DTYPE.itemsize
    return {(key * size + offset) // mmap.PAGESIZE for key in keys for offset in (0, size - 1)}


def measure(ops: CpuOps, tokens: int, repeats: int) -> str:
    blocks = -(-tokens // ops.block_size)
    tables = (torch.tensor(each, dtype=torch.int32) for each in ([0, 1], [tokens], [0], range(blocks)))
    row_starts, lengths, block_starts, block_ids = tables
    layout = Layout(row_starts, lengths, block_starts, block_ids, max_rows=1)
    latents = Entries(torch.randn(blocks, ops.block_size, HEADS.width, dtype=DTYPE), layout)
    index_keys = Entries(torch.randn(blocks, ops.block_size, INDEX_WIDTH, dtype=DTYPE), layout)
    queries = torch.randn(1, HEADS.query * HEADS.width)
    index_queries, weights = torch.randn(1, INDEX_HEADS * INDEX_WIDTH), torch.randn(1, INDEX_HEADS)
    dense_cache = ops.allocate_cache(blocks, HEADS, DTYPE)
    dense_cache.memory.view(DTYPE).copy_(latents.memory.flatten(1))

    def select() -> Tensor:
        return ops.select_entries(index_queries, weights, index_keys, CHOSEN, tokens)

    chosen = select()
    key_set = KeySet(latents, chosen=chosen)
    read, wanted = pages_read(ops, queries, key_set), pages_holding(chosen[chosen >= 0].tolist())
    pages = -(-latents.memory.nbytes // mmap.PAGESIZE)
    selecting = milliseconds(select, repeats)
    attending = milliseconds(lambda: ops.attend_entries(queries, HEADS, SCALE, [key_set]), repeats)
    dense = milliseconds(lambda: ops.attend(queries, HEADS, Scores(SCALE), layout, dense_cache), repeats)
    return (
        f"| {tokens:,} | {len(read):,} of {pages:,} | {len(read - wanted)} "
        f"| {selecting:.1f} ms | {attending:.1f} ms | {dense:.1f} ms |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192, 32768])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    ops = CpuOps(DTYPE, arguments.threads)
    print("| Context | Pages of latents read | Those without a chosen key | Indexer | Attention | Dense attention |")
    print("|--:|--:|--:|--:|--:|--:|")
    for tokens in arguments.tokens:
        print(measure(ops, tokens, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()

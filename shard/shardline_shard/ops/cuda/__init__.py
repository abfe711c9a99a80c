"""The GPU back end, in Triton. With `TRITON_INTERPRET=1` set before Triton is imported, it also runs on the CPU.

Three rules hold for every kernel:

- Its grid depends on shapes alone, so that a CUDA graph can replay it on other contents.
- Whatever changes from step to step is named in `do_not_specialize`. Triton would otherwise compile again while
  serving, when a count becomes 1 or a multiple of 16, or an index tensor's alignment changes.
- Every variant that is chosen by row count serves some power of two, since those are what the warm-up runs.
"""

from shardline_shard.ops.cuda.backend import TritonOps
from shardline_shard.ops.cuda.tiles import Hardware

__all__ = ["Hardware", "TritonOps"]

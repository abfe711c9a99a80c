"""Compares a back end with the reference, on the calls that a model makes of it. The start-up check drives this."""

from shardline_shard.ops.comparison.calls import Comparison, KernelFailure

__all__ = ["Comparison", "KernelFailure"]

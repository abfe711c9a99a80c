"""Intercepts a back end's ops, and repeats each distinct call with the reference."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.ops.comparison.arguments import copy_of, describe, signature, tensors_in
from shardline_shard.ops.comparison.errors import differs
from shardline_shard.ops.comparison.stand_ins import HostWeightOps, StandIns
from shardline_shard.ops.interface import Cache, Ops, Packed, Stack, Weight
from shardline_shard.ops.sparse import Entries

Arguments = dict[str, Any]

NOT_KERNELS = {"pack", "pack_experts", "block_views", "discard", "capture"}
"""Neither are the ops that allocate, and those that take a `group`."""
OWN_LAYOUT = ("cache", "rings", "states")
"""Arguments that a back end lays out as it likes. The reference gets twins of them, which see the same calls."""
WRITTEN = {"add_lora": "out", "store_entries": "entries", "adjust": "logits", "sample": "logits"}
"""The other arguments that ops write to."""
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class KernelFailure(Exception):
    """A kernel did not compile or run."""


class Comparison:
    """Load the model inside `watching_weights`, and then run steps inside `comparing`.

    A call is distinct by its `signature`, so of a model's equal layers only the first is compared.
    """

    def __init__(self, ops: Ops, adapter_slots: int = 0) -> None:
        self._ops, self._reference = ops, HostWeightOps(ops.device, ops.dtype)
        self._stand_ins = StandIns(adapter_slots)
        self.mismatches: dict[str, str] = {}
        """By op: its first wrong call."""
        self.compared: set[str] = set()
        self._seen: set[Hashable] = set()
        self._allocators: dict[Hashable, Callable[[], Cache]] = {}
        self._twins: dict[Hashable, Any] = {}
        self._wanted: dict[Hashable, Any] = {}
        """All three are by `_address`. The last has the memory that gets twins at the next `start_sequences`."""
        self._is_inside_op = self._has_met_nan = False

    @contextmanager
    def watching_weights(self) -> Iterator[None]:
        pack, pack_experts = self._ops.pack, self._ops.pack_experts

        def noting_pack(weight: Weight, into: Packed | None = None) -> Packed:
            packed = pack(weight, into)
            self._stand_ins.note(packed, weight)
            return packed

        def noting_pack_experts(weights: Iterable[Weight], into: Stack | None = None) -> Stack:
            listed = list(weights)
            stack = pack_experts(listed, into)
            self._stand_ins.note(stack, listed)
            return stack

        with self._watching_caches(), replacing(self._ops, {"pack": noting_pack, "pack_experts": noting_pack_experts}):
            yield

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Caches must be allocated inside. Graphs are not captured, so their padded steps are compared too."""
        wrappers: dict[str, Callable[..., Any]] = {"capture": lambda run: run}
        for name, parameters in kernel_ops().items():
            wrappers[name] = partial(self._call, name, getattr(self._ops, name), parameters)
        try:
            with self._watching_caches(), replacing(self._ops, wrappers):
                yield
        finally:
            self._stand_ins.clear()
            self._twins.clear()
            self._wanted.clear()

    def start_sequences(self) -> None:
        """Call when no sequence is running. A twin can begin only then, since it lacks all that came before."""
        for address, memory in self._wanted.items():
            if address not in self._twins:
                is_tensor = isinstance(memory, Tensor)
                self._twins[address] = memory.new_zeros(memory.shape) if is_tensor else self._allocators[address]()

    def _watching_caches(self) -> AbstractContextManager[None]:
        allocate = self._ops.allocate_cache

        def noting_allocate(*args: Any, **kwargs: Any) -> Cache:
            cache = allocate(*args, **kwargs)
            self._allocators[_address(cache)] = partial(self._reference.allocate_cache, *args, **kwargs)
            return cache

        return replacing(self._ops, {"allocate_cache": noting_allocate})

    def _call(self, name: str, op: Callable[..., Any], parameters: inspect.Signature, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside_op:
            return op(*args, **kwargs)
        arguments = dict(parameters.bind(*args, **kwargs).arguments)
        self._is_inside_op = True
        try:
            result = self._run_and_compare(name, op, arguments)
        except (LaunchError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Triton fails in many ways: without a C compiler, on an unknown card
            raise KernelFailure(f"`{name}` failed on {describe(arguments)}: {type(error).__name__}: {error}") from error
        finally:
            self._is_inside_op = False
        # Later NaNs only follow from the first.
        if not self._has_met_nan and any(bool(each.isnan().any()) for each in tensors_in(result)):
            self._has_met_nan = True
            self._report(name, "it gives NaN, as it also would for damaged weights", arguments)
        return result

    def _run_and_compare(self, name: str, op: Callable[..., Any], arguments: Arguments) -> Any:
        key = name, signature(arguments)
        is_new = key not in self._seen
        self._seen.add(key)
        memories = {parameter: arguments[parameter] for parameter in OWN_LAYOUT if parameter in arguments}
        if is_new and not memories and not self._has_met_nan:
            self._compare_aside(name, op, arguments)
        if is_new:
            self._wanted |= {_address(memory): memory for memory in memories.values()}
        twins = {parameter: self._twins.get(_address(memory)) for parameter, memory in memories.items()}
        if not twins or any(twin is None for twin in twins.values()) or self._has_met_nan:
            return _without_padding(op(**arguments), arguments)
        _tame_attention(arguments)
        expected = getattr(self._reference, name)(**arguments | twins)  # first, since `op` may overwrite its input
        result = _without_padding(op(**arguments), arguments)
        self._judge(name, result, _without_padding(expected, arguments), arguments | twins)
        return result

    def _compare_aside(self, name: str, op: Callable[..., Any], arguments: Arguments) -> None:
        """Make the call twice more, with stand-ins, and with no effect on the model's pass."""
        pairs = {parameter: self._stand_ins.pair(value) for parameter, value in arguments.items()}
        own = {parameter: pair.own for parameter, pair in pairs.items()}
        theirs = {parameter: pair.reference for parameter, pair in pairs.items()}
        if name == "experts":
            local = self._without_collectives(theirs)
            own, theirs = own | local, theirs | local
        expected = _outcome(name, getattr(self._reference, name), theirs)
        self._judge(name, _outcome(name, op, own), expected, theirs)

    def _without_collectives(self, arguments: Arguments) -> Arguments:
        """Whether a call is distinct may differ between ranks, so a compared call must not wait for the others."""
        down: list[Weight] = arguments["down"]
        local: Arguments = {}
        if arguments.get("gather") is not None:
            inputs = down[0].shape[1]
            local["gather"] = lambda own: own.repeat(1, -(-inputs // own.shape[1]))[:, :inputs].contiguous()
        if arguments.get("split") is not None and self._ops.reproducible:
            chosen = arguments["chosen"][:, : len(down)]
            distinct = chosen[:, :1] + torch.arange(chosen.shape[1], dtype=chosen.dtype, device=chosen.device)
            weights = arguments["weights"][:, : len(down)].contiguous()
            local |= {"split": None, "chosen": distinct % len(down), "weights": weights}
        return local

    def _judge(self, name: str, result: Any, expected: Any, arguments: Arguments) -> None:
        self.compared.add(name)
        has_fp8 = any(tensor.dtype in FP8_DTYPES for tensor in tensors_in(arguments))
        difference = differs(zip(tensors_in(result), tensors_in(expected), strict=True), has_fp8)
        if difference:
            self._report(name, difference, arguments)

    def _report(self, name: str, difference: str, arguments: Arguments) -> None:
        self.mismatches.setdefault(name, f"`{name}`: {difference}, on {describe(arguments)}")


def kernel_ops() -> dict[str, inspect.Signature]:
    """Return the parameters of each op that computes. A new member of `Ops` is compared with no change here."""
    found = {}
    for name, function in inspect.getmembers(Ops, inspect.isfunction):
        _, *parameters = inspect.signature(function).parameters.values()
        is_collective = any(parameter.name == "group" for parameter in parameters)
        if not (name.startswith(("_", "allocate_")) or name in NOT_KERNELS or is_collective):
            found[name] = inspect.Signature(parameters)
    return found


@contextmanager
def replacing(ops: Ops, methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Layers keep the `ops` that they were loaded with, and a proxy in its place would slow every later call."""
    attributes = vars(ops)
    before = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]
        attributes.update(before)


def _address(memory: Any) -> Hashable:
    """Layers make new views of their memory in each pass."""
    first = next(tensors_in(memory))
    return first.data_ptr(), first.shape


def _outcome(name: str, op: Callable[..., Any], arguments: Arguments) -> Any:
    """Return what is defined of an op's result, and a copy of any argument that it writes to."""
    if name == "score":
        logprobs, top_ids, top_logprobs = op(**arguments)
        return logprobs, top_ids.masked_fill(top_logprobs == -torch.inf, -1), top_logprobs
    if name not in WRITTEN:
        return op(**arguments)
    target = arguments[WRITTEN[name]]
    written = copy_of(target.memory if isinstance(target, Entries) else target)
    target = replace(target, memory=written) if isinstance(target, Entries) else written
    result = op(**arguments | {WRITTEN[name]: target})
    if name == "sample":  # It defines the distribution that it leaves, and not the logits.
        written = written.softmax(dim=1)
    return result, written


def _without_padding(result: Any, arguments: Arguments) -> Any:
    """Padding rows may come out as anything. As zeros they are equal, and the ops that follow are defined for them."""
    if "layout" in arguments and result is not None:
        result[int(arguments["layout"].row_starts[-1]) :] = 0
    return result


def _tame_attention(arguments: Arguments) -> None:
    """Overwrite queries, keys and values with noise, which gives scores of the order of 1.

    Some checkpoints have scores in the thousands. There a key that is rounded the other way changes the whole result.
    """
    for name in ("qkv", "keys"):
        if name in arguments:
            arguments[name].normal_()
    if "scores" in arguments:
        arguments["queries"].normal_(std=arguments["heads"].width ** -0.5 / arguments["scores"].scale)

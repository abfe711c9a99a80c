"""Moves blocks between the KV cache and the store, as the router says. Only a step touches the cache."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_common.identity import combined_digest
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.cache import Cache
from shardline_shard.execution.transfer import upload
from shardline_shard.offload.store import BlockStore
from shardline_shard.ops.device import has_queue, mark
from shardline_shard.ops.interface import Ops
from shardline_shard.parallel import Group

COPIERS = 4
LAYOUT_VERSION = 1
"""Raise it when a file's format or the order of bytes within a block changes. Older files are then never found."""


class Fetched(NamedTuple):
    """Blocks of one cache group that wait on the host for the step that loads them."""

    rows: dict[bytes, int]
    """The row of `blocks` for each key."""
    blocks: Tensor


class Offloader:
    """A group that has no layer on this rank, such as a draft model's, counts as having all its blocks stored."""

    def __init__(self, cache: Cache, ops: Ops, group: Group, store: BlockStore) -> None:
        self.store = store
        self._device = ops.device
        self._copiers = ThreadPoolExecutor(COPIERS, "offload-load")
        self._views: list[list[Tensor]] = []
        """For each cache group, its layers' memory as int32 `[blocks, width]`."""
        self._layouts: list[bytes] = []
        for cache_group in (each for pool in cache.pools for each in pool.groups):
            views = [view for spec in cache_group.specs for view in ops.block_views(cache.layers[spec].memory)]
            self._views.append([view.view(torch.int32) for view in views])
            # The fingerprint covers the values in a block. This covers which of them a rank holds, and in what order.
            shapes = [spec.shape for spec in cache_group.specs], [(view.dtype, view.shape[1]) for view in views]
            layers = [(len(each.specs), each.window) for pool in cache.pools for each in pool.groups]
            place = group.rank, group.size, group.pipeline.stage, group.pipeline.stages
            layout = (LAYOUT_VERSION, ops.name, ops.block_size, place, layers, shapes)
            self._layouts.append(hashlib.sha256(repr(layout).encode()).digest())
        self._widths = [sum(view.shape[1] for view in views) for views in self._views]
        self._fetched: dict[int, dict[int, Fetched]] = {}
        """By ticket and cache group."""

    def describe(self) -> pb.OffloadInfo:
        return pb.OffloadInfo(block_bytes=[4 * width for width in self._widths], batch_bytes=self.store.batch_bytes)

    def answer(self, request: pb.OffloadRequest) -> pb.OffloadResponse:
        """Runs beside the steps, and may wait for the disk."""
        keys = [key for key in request.keys if self._has_layers(key)]
        names = self._names(request.fingerprint, keys)
        if request.action == pb.OFFLOAD_ACTION_FIND:
            found = self.store.find(names)
        elif request.action == pb.OFFLOAD_ACTION_KEEP:
            found = self.store.keep(names)
        else:
            found = self._fetch(request.ticket, keys, names)
        outcomes = dict(zip(keys, found, strict=True))
        return pb.OffloadResponse(found=[outcomes.get(key, True) for key in request.keys])

    def save(self, copies: pb.BlockCopies) -> None:
        """Start copying blocks to the host. Later work on the device may overwrite them."""
        for group, block_of_key in self._by_group(copies).items():
            ids = upload(np.array(list(block_of_key.values())), self._device)
            gathered = torch.empty(len(ids), self._widths[group], dtype=torch.int32, device=self._device)
            for view, part in self._by_layer(group, gathered):
                part.copy_(view.index_select(0, ids))
            on_host = gathered.to("cpu", non_blocking=True)
            self.store.save(self._names(copies.fingerprint, list(block_of_key)), on_host.numpy(), mark(self._device))

    def load(self, copies: pb.BlockCopies) -> None:
        """Copy fetched blocks into the cache, and forget the rest of that fetch and of any earlier one."""
        for group, block_of_key in self._by_group(copies).items():
            fetched = self._fetched[copies.ticket][group]
            blocks = fetched.blocks.to(self._device, non_blocking=True)
            if len(block_of_key) < len(blocks):
                rows = [fetched.rows[key] for key in block_of_key]
                blocks = blocks.index_select(0, upload(np.array(rows), self._device))
            ids = upload(np.array(list(block_of_key.values())), self._device)
            self._scatter(ids, self._by_layer(group, blocks))
        for ticket in list(self._fetched):
            if ticket <= copies.ticket:
                del self._fetched[ticket]

    def _by_layer(self, group: int, blocks: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair each layer's memory with its columns of `blocks`."""
        views = self._views[group]
        return list(zip(views, blocks.split([view.shape[1] for view in views], dim=1), strict=True))

    def _scatter(self, ids: Tensor, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        @torch.inference_mode()
        def copy(layer: tuple[Tensor, Tensor]) -> None:
            view, part = layer
            view.index_copy_(0, ids, part)

        if has_queue(self._device):
            for layer in layers:
                copy(layer)
        else:  # After a restart the cache's pages are fresh, and faulting them in takes far longer than the copy.
            list(self._copiers.map(copy, layers))

    def _fetch(self, ticket: int, keys: Sequence[bytes], names: Sequence[str]) -> list[bool]:
        rows: dict[int, dict[bytes, int]] = defaultdict(dict)
        for key in keys:
            rows[key[0]][key] = len(rows[key[0]])
        buffers = {group: self._host_buffer(len(own), self._widths[group]) for group, own in rows.items()}
        found = self.store.fetch(names, [buffers[key[0]][rows[key[0]][key]].numpy() for key in keys])
        self._fetched[ticket] = {group: Fetched(rows[group], buffers[group]) for group in rows}
        return found

    def _host_buffer(self, rows: int, width: int) -> Tensor:
        if has_queue(self._device):
            return torch.empty(rows, width, dtype=torch.int32, pin_memory=True)
        return torch.from_numpy(np.empty((rows, width), np.int32))  # numpy asks for huge pages, and torch does not.

    def _has_layers(self, key: bytes) -> bool:
        group = key[0]
        return group < len(self._widths) and self._widths[group] > 0

    def _by_group(self, copies: pb.BlockCopies) -> dict[int, dict[bytes, int]]:
        groups: dict[int, dict[bytes, int]] = defaultdict(dict)
        for key, block in zip(copies.keys, copies.ids, strict=True):
            if self._has_layers(key):
                groups[key[0]][key] = block
        return groups

    def _names(self, fingerprint: str, keys: Sequence[bytes]) -> list[str]:
        weights = combined_digest(fingerprint)
        self.store.announce(weights)
        return [f"{weights}-{hashlib.sha256(self._layouts[key[0]] + key).hexdigest()}" for key in keys]

"""A GGUF file's tensors as transformers names and arranges them, with the changes of llama.cpp's converter undone.

A quantized matrix has a `weight` that is widened to float32 when it is read and its bytes as well, which
`formats/ggml.py` reads for most types. A stack of experts becomes a module for each.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from torch import Tensor

from shardline_common.gguf_files import BLOCK, ROTARY_TABLES, GgufTensor, read_gguf
from shardline_common.model_files import text_config
from shardline_common.process.errors import LaunchError
from shardline_shard.weights.files import LazyTensor, MappedFile, reading
from shardline_shard.weights.gguf.models import model_naming
from shardline_shard.weights.gguf.naming import GgufMapping, Join, Naming
from shardline_shard.weights.gguf.towers import NOT_OF_THE_TOWER, tower_naming

PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}


def index_gguf(paths: Sequence[Path], config: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """`paths` are the model's parts, and the files that `config` names as its tower's and its prediction head's."""
    text, files = text_config(config), {path.name: path for path in paths}
    tower, head = (files.pop(config.get(name, ""), None) for name in ("gguf_tower", "gguf_head"))
    naming = model_naming(text)

    def drafts(name: str) -> bool:
        """The launcher has refused a file with any other block after the last layer."""
        block = BLOCK.match(name)
        return block is not None and int(block[1]) >= text["num_hidden_layers"]

    tensors = read_gguf(list(files.values()))[1]
    if head is not None:  # Its other tensors are copies of the model's.
        tensors |= {name: tensor for name, tensor in read_gguf([head])[1].items() if drafts(name)}
    # What has no place in a prediction head is a copy of the embedding, or costs drafts at worst.
    unused = [*ROTARY_TABLES, *(name for name in filter(drafts, tensors) if not naming.find(name))]
    sources = _index({name: tensors[name] for name in tensors if name not in unused}, naming, text["model_type"])
    for name, values in text.get("gguf_constants", {}).items():
        sources[name] = LazyTensor.holding(torch.tensor(values))
    if tower is not None:
        seeing = {name: tensor for name, tensor in read_gguf([tower])[1].items() if not NOT_OF_THE_TOWER.match(name)}
        sources |= _index(seeing, tower_naming(config), f"the tower of {config['model_type']}")
    return sources


def widen(rows: Tensor, kind: str) -> Tensor:
    """Return the float32 weights that the bytes of some rows stand for."""
    return torch.from_numpy(dequantize(rows.numpy(), GGMLQuantizationType[kind]))


def _index(tensors: Mapping[str, GgufTensor], naming: Naming, model: str) -> dict[str, LazyTensor]:
    files = {}
    for path in {tensor.path for tensor in tensors.values()}:
        with reading(path):
            files[path] = MappedFile(path)
    sources: dict[str, LazyTensor] = {}
    stored_as: dict[str, str] = {}
    for name, tensor in tensors.items():
        found = naming.find(name)
        if not found:
            raise LaunchError(f"{tensor.path} has the tensor `{name}`, which is unknown in {model}.")
        rows = sum(len(place.rows) for _, place in found if place.rows is not None)
        if rows and rows != tensor.shape[0]:
            raise LaunchError(f"`{name}` in {tensor.path} has {tensor.shape[0]} rows, and its metadata implies {rows}.")
        for target, place in found:
            for own_name, matrix in _unstacked(name, target, tensor):
                if stored_as.setdefault(own_name, name) != name:
                    raise LaunchError(
                        f"{tensor.path} has both `{stored_as[own_name]}` and `{name}`, and {model} has a place for "
                        "only one of them."
                    )
                sources.update(_sources(own_name, files[tensor.path], matrix, place))
    for join in naming.joins:
        _join(sources, join, stored_as)
    return sources


def _unstacked(stored: str, name: str, stack: GgufTensor) -> Iterator[tuple[str, GgufTensor]]:
    """Yield each expert's matrices, or its bias; or any other tensor as it is."""
    if "{expert}" not in name:
        yield name, stack
        return
    if len(stack.shape) < 2:
        raise LaunchError(f"`{stored}` in {stack.path} has shape {list(stack.shape)}, and is no stack of experts.")
    count, outputs, *inputs = stack.shape
    halves = ("gate", "up") if "{half}" in name else ("",)
    part = replace(stack, shape=(outputs // len(halves), *inputs))
    for index, (expert, half) in enumerate(itertools.product(range(count), halves)):
        yield name.format(expert=expert, half=half), replace(part, offset=stack.offset + index * part.nbytes)


def _sources(name: str, file: MappedFile, tensor: GgufTensor, place: GgufMapping) -> Iterator[tuple[str, LazyTensor]]:
    if tensor.type in PLAIN_TYPES:
        floats = _in_order(file.source(tensor.offset, tensor.shape, PLAIN_TYPES[tensor.type]), place.rows)
    else:
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type]]
        shape = (*tensor.shape[:-1], tensor.shape[-1] // weights, size)
        blocks = _in_order(file.source(tensor.offset, shape, torch.uint8), place.rows)
        floats = blocks.then(lambda raw: widen(raw.flatten(-2), tensor.type))
        floats = replace(floats, shape=(*blocks.shape[:-2], tensor.shape[-1]), dtype=torch.float32)
        is_matrix = name.endswith(".weight") and len(tensor.shape) == 2
        if is_matrix and place.restore is None:
            module = name.removesuffix(".weight")
            yield f"{module}.blocks_{tensor.type}", blocks
            if place.columns is not None:
                yield f"{module}.input_places", LazyTensor.holding(place.columns)
    columns = place.columns
    if columns is not None:
        floats = floats.then(lambda matrix: matrix[:, columns])
    if place.transposed:
        floats = replace(floats.then(Tensor.t), shape=floats.shape[::-1])
    if place.restore is not None:
        floats = replace(floats.then(Tensor.float).then(place.restore), dtype=torch.float32)
    if place.shape is not None:
        unknown = math.prod(floats.shape) // abs(math.prod(place.shape))
        wanted = tuple(unknown if size == -1 else size for size in place.shape)
        floats = replace(floats.then(lambda each: each.reshape(wanted)), shape=wanted)
    yield name, floats


def _in_order(source: LazyTensor, rows: Tensor | None) -> LazyTensor:
    if rows is None:
        return source
    return replace(source.then(lambda tensor: tensor.index_select(0, rows)), shape=(len(rows), *source.shape[1:]))


def _join(sources: dict[str, LazyTensor], join: Join, stored_as: Mapping[str, str]) -> None:
    """Replace each whole set of parts by the tensor that they were cut from, in float32."""
    first = next(iter(join.parts))
    parts_by_prefix: dict[str, list[LazyTensor]] = {}

    @lru_cache(maxsize=1)  # A loader reads such a tensor once for each attention head.
    def combined(prefix: str) -> Tensor:
        return join.combine([part.view(None).float() for part in parts_by_prefix[prefix]]).reshape(join.shape)

    def view(prefix: str, index: int | None) -> Tensor:
        return LazyTensor.holding(combined(prefix)).view(index)

    for prefix in [name.removesuffix(first) for name in stored_as if name.endswith(f".{first}")]:
        if prefix + join.name in sources or not all(prefix + part in sources for part in join.parts):
            continue  # The parts are then refused as unused, or the whole as missing.
        for part, shape in join.parts.items():
            found = sources[prefix + part].shape
            if found != shape:
                stored = stored_as[prefix + part]
                raise LaunchError(f"`{stored}` has shape {list(found)}, and its file's metadata implies {list(shape)}.")
        parts_by_prefix[prefix] = [sources.pop(prefix + part) for part in join.parts]
        for part, kind in itertools.product(join.parts, GGMLQuantizationType):
            sources.pop(f"{prefix}{part.removesuffix('.weight')}.blocks_{kind.name}", None)
        sources[prefix + join.name] = LazyTensor(join.shape, torch.float32, partial(view, prefix))

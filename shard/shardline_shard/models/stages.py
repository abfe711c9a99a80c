"""Cuts a decoder's blocks into pipeline stages. No family has code for this.

The first stage also has the token embedding and the output head, because the last one sends its hidden states back.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from itertools import accumulate, pairwise

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.linear import Linear
from shardline_shard.layers.sparse_latent import SparseLatentAttention
from shardline_shard.layers.vocabulary import VocabParallelEmbedding
from shardline_shard.models.decoder import Decoder, InputEmbedding
from shardline_shard.models.interface import Model, Stage

Matrix = Linear | VocabParallelEmbedding


def cut_stages(model: Model, count: int) -> list[Stage]:
    """Cut so that the largest stage has the fewest parameters. `model` is a dry run's, on one shard."""
    refusal = f"--pipeline-parallel-size {count} cannot cut this {model.spec.model_type} model"
    if not isinstance(model, Decoder) or model.spec.is_encoder_decoder:
        raise LaunchError(f"{refusal}: only decoder-only models have stages.")
    if type(model.embed) is not InputEmbedding:
        raise LaunchError(f"{refusal}: each of its layers reads an embedding of its own.")
    starts = _possible_starts(model)
    if count > len(starts):
        raise LaunchError(f"{refusal}, which has room for at most {len(starts)} stages.")

    sizes = [count_parameters(matrices_in(block)) for block in model.blocks]
    sizes[0] += count_parameters([model.head])
    cuts = _even_cuts(sizes, starts, count)
    modules = [_modules(matrices_in(model.blocks[start:stop])) for start, stop in pairwise(cuts)]
    modules[0] |= _modules([model.embed.tokens, model.head])
    all_modules = frozenset().union(*modules)
    return [
        Stage(range(start, stop), is_last=stop == len(sizes), absent_modules=all_modules - own)
        for (start, stop), own in zip(pairwise(cuts), modules, strict=True)
    ]


def _possible_starts(model: Decoder) -> list[int]:
    """Return the blocks that can begin a stage. Only the residual passes a cut, and no keys or choices of keys."""
    mixers = [block.mixer for block in model.blocks]
    starts = []
    for index, mixer in enumerate(mixers):
        earlier_caches = {each.cache_spec for each in mixers[:index]}
        shares_cache = any(each.cache_spec in earlier_caches for each in mixers[index:])
        shares_indexer = isinstance(mixer, SparseLatentAttention) and mixer.indexer is None
        if not (shares_cache or shares_indexer):
            starts.append(index)
    return starts


def _even_cuts(sizes: list[int], starts: list[int], count: int) -> list[int]:
    """Return the start of each of `count` runs, and the end of the last."""
    before = list(accumulate(sizes, initial=0))
    # For each place where the runs so far can end: their sizes, the largest first, and the cuts that give those.
    best: dict[int, tuple[list[int], list[int]]] = {0: ([], [0])}
    for _ in range(count):
        longer = {}
        for stop in [*starts, len(sizes)]:
            choices = []
            for start, (runs, cuts) in best.items():
                if start < stop:
                    choices.append((sorted([*runs, before[stop] - before[start]], reverse=True), [*cuts, stop]))
            if choices:
                longer[stop] = min(choices)
        best = longer
    _, cuts = best[len(sizes)]
    return cuts


def matrices_in(layer: object) -> Iterator[Matrix]:
    """Yield the matrices of a layer, or of a list of layers. Layers are dataclasses."""
    if isinstance(layer, Matrix):
        yield layer
    elif isinstance(layer, list | tuple):
        for item in layer:
            yield from matrices_in(item)
    elif is_dataclass(layer):
        yield from matrices_in([getattr(layer, field.name) for field in fields(layer)])


def count_parameters(matrices: Iterable[Matrix]) -> int:
    """Count this rank's share."""
    total = 0
    for matrix in matrices:
        if isinstance(matrix, Linear):
            total += matrix.shape[0] * matrix.shape[1]
        else:
            total += len(matrix.tokens) * matrix.width
    return total


def _modules(matrices: Iterable[Matrix]) -> set[str]:
    modules: set[str] = set()
    for matrix in matrices:
        if isinstance(matrix, Linear):
            modules.update(part.module for part in matrix.parts)
        else:
            modules.add(matrix.module)
    return modules

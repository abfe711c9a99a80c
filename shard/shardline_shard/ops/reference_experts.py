"""The reference for mixtures of experts: a loop over the experts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shard.ops.interface import Activation, ExpertLora, Gather, LoraBank, Ops, Packed, Routing


def best(keys: Tensor, count: int) -> Tensor:
    return keys.sort(dim=1, descending=True, stable=True).indices[:, :count]


def route(logits: Tensor, routing: Routing, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    if routing.function == "softmax":
        scores = logits.softmax(dim=1)
    elif routing.function == "sigmoid":
        scores = logits.sigmoid()
    else:
        scores = functional.softplus(logits).sqrt()
    if routing.bias is not None:
        keys = scores + routing.bias
    elif routing.groups > 1:
        keys = scores
    else:
        keys = logits
    if routing.groups > 1:
        grouped = keys.unflatten(1, (routing.groups, -1))
        sums = grouped.sort(dim=2, descending=True).values[..., :2].sum(dim=2)
        kept = torch.zeros_like(sums, dtype=torch.bool).scatter_(1, best(sums, routing.kept_groups), True)
        keys = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    chosen = best(keys, routing.active)
    if routing.by_token is not None:
        chosen = routing.by_token[token_ids].long()
    weights = scores.gather(1, chosen)
    if routing.renormalize and routing.function == "softmax":
        weights = logits.gather(1, chosen).softmax(dim=1)
    elif routing.renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + routing.eps)
    if routing.scales is not None:
        weights = weights * routing.scales[chosen]
    return chosen.int(), weights * routing.scale


def mix_experts(
    ops: Ops,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Sequence[Packed],
    down: Sequence[Packed],
    activation: Activation,
    lora: ExpertLora | None = None,
    gather: Gather | None = None,
) -> Tensor:
    """`Ops.experts`, where `up` and `down` hold a matrix of `ops` for each expert."""

    def adapted(x: Tensor, matrix: Packed, banks: Sequence[LoraBank], slots: Tensor) -> Tensor:
        out = ops.linear(x, matrix)
        for columns, bank in zip(out.chunk(len(banks), dim=1), banks, strict=True):
            ops.add_lora(columns, x, bank, slots)
        return out

    def gathered(inner: Tensor) -> Tensor:
        return inner if gather is None else gather(inner)

    def run(expert: int, rows: Tensor) -> Tensor:
        if lora is None:
            return ops.linear(gathered(ops.linear(x[rows], up[expert], activation)), down[expert])
        slots = expert * (len(lora.down.ranks) // len(up)) + lora.slots[rows]
        inner = ops.activate(adapted(x[rows], up[expert], lora.up, slots), activation)
        return adapted(gathered(inner), down[expert], [lora.down], slots)

    return for_each_expert(run, len(up), x, chosen, weights)


def for_each_expert(
    run: Callable[[int, Tensor], Tensor], count: int, x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Add up what `run(expert, rows)` gives, once for each of the first `count` experts on all rows that chose it."""
    order = chosen.flatten().argsort(stable=True)
    sizes = chosen.flatten().bincount(minlength=count).tolist()
    groups = list(zip((order // chosen.shape[1]).split(sizes), weights.take(order).split(sizes), strict=True))[:count]
    updates = [(rows, run(expert, rows), weight) for expert, (rows, weight) in enumerate(groups) if len(rows)]
    width = updates[0][1].shape[1] if updates else x.shape[1]  # A rank may compute only some of the outputs.
    out = x.new_zeros(len(x), width, dtype=torch.float32)
    # A row adds up its experts in the order of their numbers, whichever rows are beside it.
    for rows, update, weight in updates:
        out.index_add_(0, rows, update * weight[:, None].float())
    return out.to(x.dtype)

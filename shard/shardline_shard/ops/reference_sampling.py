"""Choosing tokens in plain torch: the part of `reference` that works on logits."""

import torch
from torch import Tensor

from shardline_shard.ops.interface import LARGEST_LOGIT, Adjustments, SamplingRows


def adjust(logits: Tensor, adjustments: Adjustments) -> None:
    tokens = torch.arange(logits.shape[1], device=logits.device)
    drafted = sum((tokens == column[:, None]).float() for column in adjustments.drafts.T)

    def vectors(indices: Tensor, more: Tensor | int) -> Tensor:
        return torch.where(indices[:, None] >= 0, adjustments.table[indices.long()] + more, 0)

    def change(amounts: Tensor, changed: Tensor) -> None:
        logits.copy_(torch.where(amounts != 0, changed.clamp(-LARGEST_LOGIT, LARGEST_LOGIT), logits))

    penalty = adjustments.repetition[:, None]
    change(vectors(adjustments.seen, drafted), torch.where(logits < 0, logits * penalty, logits / penalty))
    counts = vectors(adjustments.counts, drafted)
    frequencies = counts.double() / adjustments.divisors[:, None]
    change(counts, logits - (adjustments.frequency[:, None] * frequencies + adjustments.presence[:, None]).float())
    biases = vectors(adjustments.biases, 0)
    change(biases, logits + biases)


def mix(bits: Tensor) -> Tensor:
    """Chris Wellons's `lowbias32` permutation of 32-bit words, here held in int64."""
    bits = bits & 0xFFFFFFFF
    bits = (bits ^ bits >> 16) * 0x7FEB352D & 0xFFFFFFFF
    bits = (bits ^ bits >> 15) * 0x846CA68B & 0xFFFFFFFF
    return bits ^ bits >> 16


def gumbel(keys: Tensor, vocabulary: int) -> Tensor:
    """Return the noise `[rows, vocabulary]` for `keys`, `[rows, 2]`. Every back end uses this hash."""
    first, second = keys.long().split(1, dim=1)
    bits = mix(mix(torch.arange(vocabulary, device=keys.device) ^ first) + second)
    # Small values win, and floats are dense there, so rare tokens get all 32 bits of resolution.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def keep_mass(logits: Tensor, badness: Tensor, mass: Tensor) -> Tensor:
    """Keep the least bad tokens until their probability reaches `mass`, and all that tie with the last."""
    ranked, order = badness.sort(dim=1)
    reached = logits.softmax(dim=1).gather(1, order).cumsum(dim=1)
    last = (reached < mass[:, None]).sum(dim=1, keepdim=True).clamp(max=logits.shape[1] - 1)
    enabled = ((mass > 0) & (mass < 1))[:, None]
    return logits.masked_fill(enabled & (badness > ranked.gather(1, last)), -torch.inf)


def apply_filters(logits: Tensor, choice: SamplingRows) -> Tensor:
    """Apply the temperature and then the filters to every row."""
    filters, vocabulary = choice.filters, logits.shape[1]
    # With the best logit at 0, no temperature is small enough to overflow it.
    logits = logits - logits.amax(dim=1, keepdim=True)
    logits = logits / choice.temperature.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
    top_k = torch.where(filters["top_k"] > 0, filters["top_k"], vocabulary).clamp(max=vocabulary).long()
    kth = logits.sort(dim=1, descending=True).values.gather(1, top_k[:, None] - 1)
    logits = logits.masked_fill(logits < kth, -torch.inf)
    logits = keep_mass(logits, -logits, filters["top_p"])
    logits = logits.masked_fill(logits < filters["min_p"].log()[:, None], -torch.inf)
    logprobs = logits.log_softmax(dim=1)
    entropy = -(logprobs * logprobs.exp()).nansum(dim=1, keepdim=True)
    return keep_mass(logits, (-logprobs - entropy).abs(), filters["typical_p"])


def sample(logits: Tensor, choice: SamplingRows) -> Tensor:
    vocabulary = logits.shape[1]
    if choice.allowed is not None:
        tokens = torch.arange(vocabulary, device=logits.device)
        logits.masked_fill_(choice.allowed[:, tokens // 32] >> (tokens % 32) & 1 == 0, -torch.inf)
    sampled = choice.temperature[:, None] > 0
    if not sampled.any():
        return logits.argmax(dim=1).int()
    logits.copy_(torch.where(sampled, apply_filters(logits, choice), logits))
    return (logits + gumbel(choice.keys, vocabulary) * sampled).argmax(dim=1).int()

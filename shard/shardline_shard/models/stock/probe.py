"""Finds out by trial how a model's cache can be fed, and how much memory it takes."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardline_shard.models.loader import Loader
from shardline_shard.models.pretrained.config import UnsupportedError
from shardline_shard.models.pretrained.probes import disagreement, probe_ids
from shardline_shard.models.stock.decoding import Decoding, Feeding, text_inputs
from shardline_shard.models.stock.images import Processor, blank_image, token_ids_of

logger = logging.getLogger(__name__)

MAX_IMAGES = 64
IMAGES_SHARE = 2**30
"""The most bytes that a sequence is charged for images, which limits how many it may have."""

Prompter = Callable[[Tensor], dict[str, Any]]
"""Makes the inputs of `generate` from some token ids."""


@dataclass(frozen=True, slots=True)
class Findings:
    feeding: Feeding
    vocab_size: int
    """Of the tokens that the model reads or writes."""
    token_bytes: int
    """A window or a compressed cache takes less."""
    sequence_bytes: int
    most_images: int = 0
    needs_image: bool = False


def choose_feeding(network: Any, prompt: Prompter, ids: Tensor, loader: Loader) -> Feeding:
    """Return the fastest way that gives what one pass without a cache does, while another sequence runs beside it."""
    cut = len(ids) // 3
    whole = Decoding(network, prompt(ids[:cut]), Feeding.AFRESH)
    first = whole.open(keep=cut)
    expected = whole.extend(ids[cut:], keep=len(first) + len(ids) - cut)
    if not expected.isfinite().all():
        raise UnsupportedError(f"its logits are not finite in {loader.ops.dtype}. Try another --dtype")
    if disagreement(first, expected[: len(first)], loader):
        if network.config.is_encoder_decoder:
            return Feeding.TOKENS  # as in `generate`, where no row has a later one to look at
        raise UnsupportedError("its attention is not causal")
    for feeding in (Feeding.CHUNKS, Feeding.TOKENS):
        try:
            own, other = (Decoding(network, prompt(start), feeding) for start in (ids[:cut], ids[-cut + 1 :]))
            own.open(keep=0)
            other.open(keep=0)
            found = [own.extend(piece, len(piece)) for piece in ids[cut:].tensor_split([1, cut, cut + 1])]
            if not disagreement(torch.cat(found), expected[len(first) :], loader):
                return feeding
        except Exception as error:  # the model's code is not ours, and fails in its own ways
            logger.debug("The model's cache cannot be fed as %s: %r", feeding.name, error)
    logger.warning("transformers' cache for this model gives wrong results, so each token computes its whole past")
    return Feeding.AFRESH


def measure(network: Any, prompt: Prompter, ids: Tensor, feeding: Feeding) -> tuple[int, int]:
    """Return the bytes that a token takes, be it of the source or not, and those that a sequence takes besides."""
    third = len(ids) // 3

    def sizes(prompt_length: int) -> tuple[int, int, int]:
        """Return the positions and the bytes after two pieces, and the bytes that the second one added."""
        decoding = Decoding(network, prompt(ids[:prompt_length]), feeding)
        decoding.open(keep=0)
        decoding.extend(ids[:1], keep=0)
        before = decoding.nbytes()
        decoding.extend(ids[:third], keep=0)
        return decoding.computed, decoding.nbytes(), decoding.nbytes() - before

    length, total, added = sizes(third)
    per_token = math.ceil(added / third)
    per_source_token = math.ceil((sizes(2 * third)[1] - total) / third) if network.config.is_encoder_decoder else 0
    return max(per_token, per_source_token), max(total - length * per_token - third * per_source_token, 0)


def examine(network: Any, processor: Processor | None, loader: Loader, max_positions: int | None) -> Findings:
    pictured = None if processor is None else processor.submit([blank_image()]).result()
    prompt: Prompter = partial(text_inputs, network)
    needs_image = False
    try:
        width = Decoding(network, prompt(torch.tensor([0, 1])), Feeding.AFRESH).open(keep=1).shape[1]
    except Exception:  # Some models have nothing to say without a picture.
        if pictured is None:
            raise
        prompt, needs_image = (lambda _: pictured), True
        width = Decoding(network, pictured, Feeding.AFRESH).open(keep=1).shape[1]
    config = network.config
    readable = getattr(config.get_text_config(decoder=not config.is_encoder_decoder), "vocab_size", None) or width
    ids = probe_ids(min(width, readable), max_positions)
    feeding = choose_feeding(network, prompt, ids, loader)
    token_bytes, sequence_bytes = measure(network, prompt, ids, feeding)
    if pictured is None:
        return Findings(feeding, max(width, readable), token_bytes, sequence_bytes)

    # A model that attends to images from the side keeps far more of one than its placeholders are charged for.
    _, with_image = measure(network, lambda _: pictured, ids, feeding)
    image_bytes = max(with_image - sequence_bytes, 0)
    most_images = max(min(IMAGES_SHARE // max(image_bytes, 1), MAX_IMAGES), 1)
    vocab_size = max(width, readable, max(token_ids_of(pictured)) + 1)
    return Findings(
        feeding, vocab_size, token_bytes, sequence_bytes + most_images * image_bytes, most_images, needs_image
    )

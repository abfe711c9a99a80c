"""Profiles a stock model at start-up: how its cache can be fed, and how much memory that takes."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline_shard.models.hf.config import UnsupportedError
from shardline_shard.models.hf.loading import probe_ids
from shardline_shard.models.hf.stock_decoding import Decoding, Feeding, text_inputs
from shardline_shard.models.hf.stock_processor import HfProcessor, sample_image, token_ids_of
from shardline_shard.models.loader import Loader

logger = logging.getLogger(__name__)

MAX_IMAGES = 64
MAX_IMAGE_CACHE_BYTES = 2**30
"""The most cache that one sequence's images may take. It limits how many a prompt may have."""
# The allowed error, relative to the logits' spread. Rounding to 16 bits gives a few percent, a wrong cache far more.
EXACT_TOLERANCE = 0.01
ROUNDED_TOLERANCE = 0.2

MakeInputs = Callable[[Tensor], dict[str, Any]]
"""Makes the inputs of `generate` from some token ids."""


@dataclass(frozen=True, slots=True)
class ModelProfile:
    feeding: Feeding
    vocab_size: int
    """Covers the tokens that the model reads and those that it writes."""
    token_bytes: int
    """The cache's size for each token. This overestimates a sliding window or a compressed cache."""
    sequence_bytes: int
    """What a sequence takes regardless of its length: recurrent states, and room for `max_images`."""
    max_images: int
    needs_image: bool
    """The model cannot run a prompt without one."""


class CacheSize(NamedTuple):
    token_bytes: int
    """The larger of what a token of the decoder and one of the source take."""
    sequence_bytes: int


def profile_model(
    network: Any, processor: HfProcessor | None, loader: Loader, max_positions: int | None
) -> ModelProfile:
    image_inputs: dict[str, Any] = {}
    if processor is not None:
        image_inputs = processor.submit([sample_image()]).result()

    def with_image(_: Tensor) -> dict[str, Any]:
        return image_inputs

    make_inputs: MakeInputs = partial(text_inputs, network)
    try:
        output_size = count_logits(network, make_inputs)
    except Exception:  # Some models, such as those for OCR, cannot run without an image.
        if processor is None:
            raise
        make_inputs = with_image
        output_size = count_logits(network, make_inputs)
    prompt_config = network.config.get_text_config(decoder=not network.config.is_encoder_decoder)
    input_size = getattr(prompt_config, "vocab_size", None) or output_size

    ids = probe_ids(min(output_size, input_size), max_positions)
    feeding = choose_feeding(network, make_inputs, ids, loader)
    token_bytes, sequence_bytes = measure_cache(network, make_inputs, ids, feeding)
    vocab_size, max_images = max(output_size, input_size), 0
    if processor is not None:
        # Cross-attention models cache more for each image than its placeholder tokens account for.
        image_bytes = max(measure_cache(network, with_image, ids, feeding).sequence_bytes - sequence_bytes, 0)
        images_that_fit = MAX_IMAGE_CACHE_BYTES // max(image_bytes, 1)
        max_images = max(min(images_that_fit, MAX_IMAGES), 1)
        sequence_bytes += max_images * image_bytes
        vocab_size = max(vocab_size, max(token_ids_of(image_inputs)) + 1)
    needs_image = make_inputs is with_image
    return ModelProfile(feeding, vocab_size, token_bytes, sequence_bytes, max_images, needs_image)


def count_logits(network: Any, make_inputs: MakeInputs) -> int:
    decoding = Decoding(network, make_inputs(torch.tensor([0, 1])), Feeding.NO_CACHE)
    return decoding.prefill(keep=1).shape[1]


def choose_feeding(network: Any, make_inputs: MakeInputs, ids: Tensor, loader: Loader) -> Feeding:
    """Return the fastest feeding whose logits match those of one pass without a cache."""
    cut = len(ids) // 3
    prompt, rest = ids[:cut], ids[cut:]
    uncached = Decoding(network, make_inputs(prompt), Feeding.NO_CACHE)
    prompt_logits = uncached.prefill(keep=cut)
    prompt_rows = len(prompt_logits)  # An encoder-decoder has only its start token.
    expected = uncached.extend(rest, keep=prompt_rows + len(rest))
    if not expected.isfinite().all():
        raise UnsupportedError(f"its logits are not finite in {loader.ops.dtype}. Try another --dtype")

    is_causal = logits_agree(prompt_logits, expected[:prompt_rows], loader)
    if not is_causal and network.config.is_encoder_decoder:
        return Feeding.TOKENS  # As in `generate`, a row then has no later one to attend to.
    if not is_causal:
        raise UnsupportedError("its attention is not causal")

    for feeding in (Feeding.CHUNKS, Feeding.TOKENS):
        try:
            # A second sequence runs in between, to expose any state that the model keeps outside its cache.
            decoding = Decoding(network, make_inputs(prompt), feeding)
            other = Decoding(network, make_inputs(ids[-cut + 1 :]), feeding)
            decoding.prefill(keep=0)
            other.prefill(keep=0)
            chunks = rest.tensor_split([1, cut, cut + 1])  # single tokens and longer chunks, in turns
            found = torch.cat([decoding.extend(chunk, keep=len(chunk)) for chunk in chunks])
            if logits_agree(found, expected[prompt_rows:], loader):
                return feeding
        except Exception as error:  # A model that cannot be fed this way may raise anything.
            logger.debug("The model's cache cannot be fed as %s: %r", feeding.name, error)
    logger.warning("transformers' cache for this model gives wrong results, so each token computes its whole past")
    return Feeding.NO_CACHE


def logits_agree(found: Tensor, expected: Tensor, loader: Loader) -> bool:
    """Whether rounding explains the difference between two runs of transformers' own code."""
    errors = (found - expected).std(dim=1) / expected.std(dim=1)
    if loader.ops.dtype == torch.float32 and not loader.format.name:
        return bool(errors.max() <= EXACT_TOLERANCE)
    # Rounding can send a single row to another expert, so a typical row decides.
    return bool(errors.quantile(0.6) <= ROUNDED_TOLERANCE)


def measure_cache(network: Any, make_inputs: MakeInputs, ids: Tensor, feeding: Feeding) -> CacheSize:
    """Measure how a sequence's memory grows with more tokens, and with a longer source."""
    step = len(ids) // 3

    def start(prompt_length: int) -> Decoding:
        decoding = Decoding(network, make_inputs(ids[:prompt_length]), feeding)
        decoding.prefill(keep=0)
        decoding.extend(ids[:1], keep=0)  # This frees what only the prefill needs.
        return decoding

    decoding = start(prompt_length=step)
    bytes_before = decoding.nbytes()
    decoding.extend(ids[:step], keep=0)
    total_bytes = decoding.nbytes()
    per_token = math.ceil((total_bytes - bytes_before) / step)

    per_source_token = 0
    if network.config.is_encoder_decoder:
        longer = start(prompt_length=2 * step)
        longer.extend(ids[:step], keep=0)
        per_source_token = math.ceil((longer.nbytes() - total_bytes) / step)
    fixed_bytes = total_bytes - decoding.computed * per_token - step * per_source_token
    return CacheSize(max(per_token, per_source_token), max(fixed_bytes, 0))

"""The stock lane: transformers' own forward pass and cache, one sequence at a time, for any model that it can run."""

import logging
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline_common.modalities import IMAGE
from shardline_shard.layers.batch import Batch, Memo
from shardline_shard.layers.cache import CacheKind, CacheSpec, LayerCaches
from shardline_shard.models.hf.config import IMAGE_TEXT_TO_TEXT, HfConfig
from shardline_shard.models.hf.loading import load_hf_model
from shardline_shard.models.hf.matrices import pack_matrices
from shardline_shard.models.hf.stock_decoding import Decoding, reset_generation_config, text_inputs
from shardline_shard.models.hf.stock_probe import ModelProfile, profile_model
from shardline_shard.models.hf.stock_processor import HfProcessor, load_hf_processor, token_ids_of
from shardline_shard.models.interface import Encoding, ExpandedPrompt, Model, ModelSpec, Source, SourceMedia
from shardline_shard.models.loader import Loader
from shardline_shard.models.time_slices import ClockSlicer, in_time_slices
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.traits import use_device

logger = logging.getLogger(__name__)

SLICE_SECONDS = 0.02
ROWS_PER_SECOND = 1000
"""Converts an encoder's time to the rows in which a step's budget is given, so that it gets a fraction of a second."""
MAX_RUNNING_ENCODERS = 2
"""Each holds its activations while it is paused."""
MAX_KEPT_LOGITS = 2**28
"""For the prompt logprobs of one prompt with images, which are all computed at once."""
INPUT_ONLY_LOGIT = -1e4
"""For a token that the model reads but cannot write, such as an image's placeholder. Logprobs must be finite."""


class CountingCache(CacheSpec):
    """A cache that only counts: its blocks hold nothing, and let the scheduler budget transformers' own cache."""

    private = True
    allows_int8 = False

    def __init__(self, kind: CacheKind, entry_bytes: int) -> None:
        """An entry is a sequence for `CacheKind.STATE`, and otherwise a token."""
        self.kind, self.entry_bytes = kind, entry_bytes

    @property
    def shape(self) -> Hashable:
        return CountingCache

    def block_bytes(self, ops: Ops, dtype: torch.dtype) -> int:
        if self.kind == CacheKind.STATE:
            return self.entry_bytes
        return self.entry_bytes * ops.block_size

    def allocate(self, ops: Ops, blocks: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(blocks, 0)


@dataclass(slots=True)
class StockSequence:
    """What a sequence keeps between steps, in its `Memo`."""

    decoding: Decoding
    prompt_logits: Tensor | None = None
    """`encode` runs a prompt with images whole. The logits of its last rows wait here until grants reach those rows."""

    def advance(self, token_ids: Tensor, length: int, keep: int) -> Tensor:
        """Return the logits of the last `keep` of `token_ids`, which bring the sequence to `length`."""
        new_rows = max(length - self.decoding.computed, 0)
        logits = []
        if self.prompt_logits is not None:
            ungranted_rows = max(self.decoding.computed - length, 0)
            stop = max(len(self.prompt_logits) - ungranted_rows, 0)
            kept_prompt_rows = max(keep - new_rows, 0)
            logits.append(self.prompt_logits[stop - kept_prompt_rows : stop])
            if ungranted_rows == 0:
                self.prompt_logits = None
        if new_rows > 0:
            logits.append(self.decoding.extend(token_ids[-new_rows:], min(keep, new_rows)))
        return torch.cat(logits)


class StockModel(Model):
    """Only transformers knows what follows the last layer, so the "hidden states" of this model are its logits."""

    def __init__(self, network: Any, processor: HfProcessor | None, profile: ModelProfile, spec: ModelSpec) -> None:
        self.spec, self._network, self._processor, self._profile = spec, network, processor, profile
        self._running_encoders = 0

    def expand(self, media: Sequence[SourceMedia]) -> ExpandedPrompt:
        if self._processor is None:
            raise ValueError("this model takes no images")
        max_images = self._profile.max_images
        if len(media) > max_images:
            raise ValueError(f"invalid image content: a prompt for this model may have {max_images} images at most")
        token_ids = token_ids_of(self._processor.submit(media).result())
        return ExpandedPrompt(token_ids, span=range(len(token_ids)))

    def encode(self, source: Source, cache: LayerCaches) -> Encoding:
        if self._profile.needs_image and not source.media:
            raise ValueError("this model needs an image in its prompt")
        while self._running_encoders == MAX_RUNNING_ENCODERS:
            yield 1
        self._running_encoders += 1
        try:
            inputs = yield from self._preprocess(source)
            prefill = partial(self._prefill, source.memo, inputs, self._logits_to_keep(source, inputs))
            with closing(in_time_slices(prefill, ClockSlicer(SLICE_SECONDS))) as slices:
                for seconds in slices:
                    yield seconds * ROWS_PER_SECOND
        finally:
            self._running_encoders -= 1
        return None

    def _preprocess(self, source: Source) -> Generator[float, None, dict[str, Any]]:
        """Return the inputs of `generate`. Steps go on while the processor works."""
        if not source.media or self._processor is None:
            return text_inputs(self._network, source.token_ids)
        processing = self._processor.submit(source.media)
        while not wait([processing], SLICE_SECONDS).done:
            yield SLICE_SECONDS * ROWS_PER_SECOND
        return processing.result()

    def _logits_to_keep(self, source: Source, inputs: dict[str, Any]) -> int:
        """Check a prompt with images, and return how many of its last rows need logits."""
        if self.spec.decoder_start_token_id is not None:
            return 1
        prompt = list(source.media[0].token_ids)  # In this lane, each image's span is the whole prompt.
        if token_ids_of(inputs) != prompt:
            raise ValueError("the prompt is not what the model's processor makes of its texts and images")
        if source.scored_from is None:
            return 1
        keep = max(len(prompt) - source.scored_from, 1)
        max_rows = MAX_KEPT_LOGITS // self.spec.vocab_size
        if keep > max_rows:
            raise ValueError(f"a prompt with images can have logprobs for {max_rows} tokens at most, and has {keep}")
        return keep

    def _prefill(self, memo: Memo, inputs: dict[str, Any], keep: int) -> None:
        """Run the encoders and the whole prompt. It may attend to its images both ways, so it cannot be chunked."""
        use_device(self._network.device)
        try:
            decoding = Decoding(self._network, inputs, self._profile.feeding)
            memo.kept = StockSequence(decoding, decoding.prefill(keep))
        except Exception as error:
            raise ValueError(describe_failure(error)) from error

    def inherit(self, memo: Memo, parent: Memo) -> None:
        decoding = parent.kept.decoding.fork()
        memo.kept = StockSequence(decoding, decoding.last_logits)  # for a child that begins at the parent's last row

    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        layout, vocab_size = batch.layouts[0], self.spec.vocab_size
        lengths, row_starts = layout.lengths.tolist(), layout.row_starts.tolist()
        output_starts = row_starts if batch.outputs is None else batch.outputs.row_starts.tolist()
        results = []
        for index, (memo, length) in enumerate(zip(batch.memos, lengths, strict=True)):
            token_ids = batch.token_ids[row_starts[index] : row_starts[index + 1]]
            keep = output_starts[index + 1] - output_starts[index]
            try:
                logits = self._advance(memo, token_ids, length, keep)
                results.append(functional.pad(logits, (0, vocab_size - logits.shape[1]), value=INPUT_ONLY_LOGIT))
            except Exception as error:
                memo.kept, memo.error = None, describe_failure(error)
                results.append(torch.zeros(keep, vocab_size, device=token_ids.device))
        return torch.cat(results)

    def _advance(self, memo: Memo, token_ids: Tensor, length: int, keep: int) -> Tensor:
        sequence: StockSequence | None = memo.kept
        if sequence is not None:
            return sequence.advance(token_ids, length, keep)
        decoding = Decoding(self._network, text_inputs(self._network, token_ids), self._profile.feeding)
        memo.kept = StockSequence(decoding)
        return decoding.prefill(keep)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.clone()


def describe_failure(error: Exception) -> str:
    """Log an exception from the model's code. It fails only one request, since each sequence has its own cache."""
    logger.warning("transformers failed on a request", exc_info=error)
    return f"transformers failed on this request: {type(error).__name__}: {error}"


def load(loader: Loader, hf_config: HfConfig) -> StockModel:
    auto_class = hf_config.fullest_auto_class
    model = load_hf_model(loader, hf_config, auto_class, choose_attention(hf_config))
    pack_matrices(model, loader)
    network = model.network
    decoder_start_token_id = reset_generation_config(network, loader.settings.model_path)
    processor = None
    if auto_class == IMAGE_TEXT_TO_TEXT:
        processor = load_hf_processor(loader.settings)
    profile = profile_model(network, processor, loader, hf_config.max_positions)

    caches = [CountingCache(CacheKind.FULL, profile.token_bytes)]
    if decoder_start_token_id is not None:
        caches.append(CountingCache(CacheKind.SOURCE, profile.token_bytes))
    if profile.sequence_bytes > profile.token_bytes:
        caches.append(CountingCache(CacheKind.STATE, profile.sequence_bytes))
    spec = ModelSpec(
        model_type=hf_config.config.model_type,
        vocab_size=profile.vocab_size,
        width=profile.vocab_size,
        max_positions=hf_config.max_positions,
        caches=caches,
        implementation="stock",
        capturable=False,
        decoder_start_token_id=decoder_start_token_id,
        modalities=() if processor is None else (IMAGE,),
        quantization=loader.format.name,
    )
    return StockModel(network, processor, profile, spec)


def choose_attention(hf_config: HfConfig) -> str | None:
    """Only eager attention applies a soft cap, and always builds the causal mask that bidirectional layers need."""
    text = hf_config.config.get_text_config(decoder=True)
    if getattr(text, "attn_logit_softcapping", None) or getattr(text, "use_bidirectional_attention", None) is True:
        return "eager"
    return None

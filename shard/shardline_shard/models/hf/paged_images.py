"""A wrapper's images in the paged lane.

The wrapper's own `forward` runs the tower and merges its output into the prompt. It is stopped where it calls its text
model, and the embeddings and positions that it passes become the sequence's `Embeddings`.
"""

import copy
import inspect
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import BatchFeature

from shardline_shard.layers.batch import Embeddings
from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.hf.internals import generation_positions
from shardline_shard.models.hf.paged_masks import refuse_built_mask
from shardline_shard.models.hf.stock import MAX_RUNNING_ENCODERS, ROWS_PER_SECOND, SLICE_SECONDS
from shardline_shard.models.hf.stock_processor import HfProcessor, token_ids_of
from shardline_shard.models.interface import Encoding, ExpandedPrompt, Source, SourceMedia
from shardline_shard.models.loader import Loader
from shardline_shard.models.time_slices import ClockSlicer, in_background, in_lockstep, in_time_slices
from shardline_shard.ops.traits import use_device

TEXT_MODEL_INPUTS = {"inputs_embeds", "position_ids", "attention_mask", "cache_position"}
"""Any other tensor, such as the states for cross-attention, would have to be kept for the sequence."""


class _TextModelCalled(BaseException):
    """Ends the wrapper's `forward`, past any `except Exception` in it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class WrapperImages:
    """Every rank runs the whole tower."""

    def __init__(self, loader: Loader, network: Any, text_model_name: str, processor: HfProcessor) -> None:
        self.processor = processor
        self._ops, self._group = loader.ops, loader.group
        self._running_encoders = 0
        # Steps use the network between the tower's time slices, so the tower gets modules of its own.
        self._wrapper = copy_modules(network)
        text_model = self._wrapper.get_submodule(text_model_name)
        self._text_signature = inspect.signature(type(text_model).forward)
        self._width = network.get_input_embeddings().weight.shape[1]
        text_model.forward = self._stop_at_text_model
        self._wrapper.get_input_embeddings().forward = self._mark_as_text

    def expand(self, media: Sequence[SourceMedia]) -> ExpandedPrompt:
        return self.locate(self.processor.submit(media).result())

    def locate(self, inputs: Mapping[str, Any]) -> ExpandedPrompt:
        """Find the images' span in the processor's output, without running the tower."""
        token_ids = token_ids_of(dict(inputs))
        span = range(len(token_ids))
        placeholders = self._placeholders(token_ids)
        if placeholders:
            span = range(placeholders[0], placeholders[-1] + 1)
        positions = generation_positions(self._wrapper, inputs)
        if positions.ndim < 3:
            return ExpandedPrompt(token_ids, span)
        rotary_positions = positions[1:, 0, : span.stop]  # The first axis only counts the tokens.
        return ExpandedPrompt(token_ids, span, extent=int(rotary_positions.max()) + 1 - span.start)

    def encode(self, source: Source) -> Encoding:
        while self._running_encoders == MAX_RUNNING_ENCODERS:
            yield 1
        self._running_encoders += 1
        results: list[Embeddings] = []
        try:
            yield from in_lockstep(self._group, self._encode(source, results))
        finally:
            self._running_encoders -= 1
        return results[0]

    def _encode(self, source: Source, results: list[Embeddings]) -> Generator[float, None, None]:
        inputs = yield from in_background(self.processor.submit(source.media).result)
        prompt, image = self.locate(inputs), source.media[0]
        if prompt.token_ids[prompt.span.start : prompt.span.stop] != list(image.token_ids):
            raise ValueError("the prompt is not what the model's processor makes of its texts and images")

        def run_tower() -> None:
            use_device(self._ops.device)
            made = self.embed(inputs, start=image.start)
            offsets = None if made.offsets is None else made.offsets.cpu()
            results.append(Embeddings(made.places, made.values.cpu(), offsets))

        with closing(in_time_slices(run_tower, ClockSlicer(SLICE_SECONDS))) as slices:
            for seconds in slices:
                yield seconds * ROWS_PER_SECOND

    def embed(self, inputs: Mapping[str, Any], start: int) -> Embeddings:
        """Return what replaces the embeddings of the images' span, which truncation may have moved to `start`.

        The rows of any text within the span are NaN.
        """
        prompt = self.locate(inputs)
        span, arguments = prompt.span, self._text_model_arguments(inputs)
        vectors = arguments["inputs_embeds"][0]
        if len(vectors) != len(prompt.token_ids):
            raise NotPagedError("its images do not take the places of tokens")
        is_image = ~vectors.isnan().any(dim=1)
        if not is_image.any() or not is_image[self._placeholders(prompt.token_ids)].all():
            raise NotPagedError("its images' embeddings are not numbers, or depend on those of tokens")
        if is_image[: span.start].any() or is_image[span.stop :].any():
            raise NotPagedError("it changes the embeddings of tokens other than its images' placeholders")
        values = vectors[span.start : span.stop].to(self._ops.activation_dtype, copy=True)
        places = torch.arange(start, start + len(span))
        return Embeddings(places, values, position_offsets(arguments.get("position_ids"), prompt))

    def _text_model_arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        on_device = BatchFeature(dict(inputs)).to(device=self._ops.device, dtype=self._ops.activation_dtype)
        try:
            self._wrapper(**on_device, use_cache=False)
        except _TextModelCalled as call:
            arguments = call.arguments
        else:
            raise NotPagedError("it does not call its text model")
        if arguments.get("inputs_embeds") is None:
            raise NotPagedError("it gives its text model no embeddings")
        for name, value in arguments.items():
            if name not in TEXT_MODEL_INPUTS and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
                raise NotPagedError(f"its text model takes `{name}` beside the embeddings of an image")
        for mask in tree_leaves(arguments.get("attention_mask")):
            refuse_built_mask(mask)
        return arguments

    def _placeholders(self, token_ids: list[int]) -> list[int]:
        image_token_id = getattr(self._wrapper.config, "image_token_id", None)
        return [position for position, token_id in enumerate(token_ids) if token_id == image_token_id]

    def _mark_as_text(self, ids: Tensor) -> Tensor:
        """The real embedding is a collective, which the tower's thread must not run. A step embeds these rows."""
        return torch.full((*ids.shape, self._width), torch.nan, dtype=self._ops.activation_dtype, device=ids.device)

    def _stop_at_text_model(self, *args: Any, **kwargs: Any) -> None:
        """Only named arguments count. The rest are what the wrapper passes on unread."""
        parameters = self._text_signature.parameters
        bound = self._text_signature.bind(None, *args, **kwargs).arguments
        named = {name: value for name, value in bound.items() if parameters[name].kind != inspect.Parameter.VAR_KEYWORD}
        raise _TextModelCalled(named)


def position_offsets(position_ids: Tensor | None, prompt: ExpandedPrompt) -> Tensor | None:
    """Under M-RoPE, return `[span, axes]`: each token's positions relative to its place in the prompt."""
    span, length = prompt.span, len(prompt.token_ids)
    offsets = torch.zeros(length, 1)
    if position_ids is not None:
        offsets = position_ids.reshape(-1, length).T - torch.arange(length, device=position_ids.device)[:, None]
    in_span = offsets[span.start : span.stop]
    shift_after = prompt.extent - len(span) if prompt.extent else 0
    is_regular = not offsets[: span.start].any() and (offsets[span.stop :] == shift_after).all()
    if not is_regular or (not prompt.extent and in_span.any()):
        raise NotPagedError("it numbers the positions around an image in a way of its own")
    if not prompt.extent:
        return None
    return in_span.int()


def merge_images(vectors: Tensor, positions: Tensor, images: Embeddings) -> tuple[Tensor, Tensor]:
    """Put a batch's images into its token embeddings, `[1, rows, width]`, and its positions, `[1, rows]`."""
    is_text = images.values.isnan().any(dim=1, keepdim=True)
    vectors[0, images.places] = torch.where(is_text, vectors[0, images.places], images.values)
    if images.offsets is not None:
        positions = positions.repeat(images.offsets.shape[1], 1, 1)
        positions[:, 0, images.places] += images.offsets.T
    return vectors, positions


def copy_modules(module: nn.Module) -> Any:
    """Return a copy of a tree of modules that shares all their tensors."""
    clone = copy.copy(module)
    clone._modules = {name: None if child is None else copy_modules(child) for name, child in module._modules.items()}
    return clone

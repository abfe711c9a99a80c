"""Runs one sequence as transformers' `generate` would, but a step at a time, so that our sampler chooses the tokens."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BatchFeature, GenerationConfig

from shardline_common.model_files import read_optional_json
from shardline_shard.models.hf.internals import forward_inputs, next_model_kwargs

START_KEYS = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
"""Where a decoder's start token is named, in order of preference."""


class Feeding(Enum):
    """How the tokens after the prompt's first chunk reach the model."""

    CHUNKS = auto()
    TOKENS = auto()
    """One token in each call. Some recurrent layers ignore their state in a longer one."""
    NO_CACHE = auto()
    """Each call computes the whole sequence again."""


class Decoding:
    """One sequence and its cache.

    `generate` prepares the masks, positions, cache and encoder outputs, and hands them to us in place of running its
    own loop. From then on, the model's own generation hooks update them.
    """

    def __init__(self, network: Any, inputs: Mapping[str, Any], feeding: Feeding) -> None:
        """Run the encoders, if any. `inputs` are those of `generate`, for one prompt."""
        self.computed = 0
        self._feeding = feeding
        self._outputs: Any = None
        inputs = BatchFeature(dict(inputs)).to(device=network.device, dtype=network.dtype)
        use_cache = feeding is not Feeding.NO_CACHE
        network.generate(**inputs, max_new_tokens=1, use_cache=use_cache, custom_generate=self._take_over)

    def _take_over(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        self._model, self._ids, self._model_kwargs = model, input_ids, model_kwargs
        return input_ids

    def prefill(self, keep: int) -> Tensor:
        """Run the prompt, or an encoder-decoder's start token. Return the logits of the last `keep` rows."""
        self.computed = self._ids.shape[1]
        return self._forward(new_tokens=None, keep=keep)

    def extend(self, token_ids: Sequence[int] | Tensor, keep: int) -> Tensor:
        """Run further tokens. Return the logits of the last `keep` rows."""
        count = len(token_ids)
        if count > 1 and self._feeding is Feeding.TOKENS:
            return self._extend_one_by_one(token_ids, keep)
        self._ids = torch.cat([self._ids, torch.as_tensor(token_ids).to(self._ids)[None]], dim=1)
        self._model_kwargs = next_model_kwargs(self._model, self._outputs, self._model_kwargs, count)
        self.computed += count
        if self._feeding is Feeding.NO_CACHE:
            return self._forward(new_tokens=None, keep=keep)
        self._model_kwargs.pop("mm_encoder_outputs", None)  # They are in the cache by now.
        return self._forward(new_tokens=count, keep=keep)

    def _extend_one_by_one(self, token_ids: Sequence[int] | Tensor, keep: int) -> Tensor:
        first_kept = len(token_ids) - keep
        logits = []
        for index in range(len(token_ids)):
            own_keep = 1 if index >= first_kept else 0
            logits.append(self.extend(token_ids[index : index + 1], own_keep))
        return torch.cat(logits)

    def _forward(self, new_tokens: int | None, keep: int) -> Tensor:
        """Run the last `new_tokens` tokens, or with None all of them."""
        is_first = self._outputs is None
        inputs = forward_inputs(self._model, self._ids, self._model_kwargs, new_tokens, is_first)
        if "logits_to_keep" in inputs:  # Set only now, since some models put their own number there.
            inputs["logits_to_keep"] = max(keep, 1)
        self._outputs = self._model(**inputs, return_dict=True)
        logits: Tensor = self._outputs.logits[0]
        # The outputs are kept for the next update. A copy of the last row lets the other logits be freed.
        self._outputs.logits = logits[None, -1:].clone()
        return logits[max(len(logits) - keep, 0) :].float()

    @property
    def last_logits(self) -> Tensor:
        """`[1, vocabulary]`: those of the last row that was run."""
        logits: Tensor = self._outputs.logits[0]
        return logits.float()

    def fork(self) -> "Decoding":
        """Return a copy that goes on by itself. It shares the encoded source, which no later token changes."""
        caches = [self._model_kwargs.get("past_key_values"), getattr(self._outputs, "past_key_values", None)]
        source = [self._model_kwargs.get("encoder_outputs")]
        source += [getattr(cache, "cross_attention_cache", None) for cache in caches]
        shared = [self._model, *tensors_within(source, seen=set())]
        return copy.deepcopy(self, memo={id(each): each for each in shared})

    def nbytes(self) -> int:
        """The size of all that the sequence keeps between steps."""
        bytes_by_address = {}
        for tensor in tensors_within([self._ids, self._model_kwargs, self._outputs], seen=set()):
            storage = tensor.untyped_storage()
            bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return sum(bytes_by_address.values())


def tensors_within(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Yield the tensors that can be reached from `value`, except the model's weights."""
    if id(value) in seen or isinstance(value, nn.Module | nn.Parameter | type):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_within(item, seen)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_within(item, seen)
    elif hasattr(value, "__dict__"):
        yield from tensors_within(vars(value), seen)


def text_inputs(network: Any, token_ids: Sequence[int] | Tensor) -> dict[str, Any]:
    """Return the inputs of `generate` for a prompt without images."""
    ids = torch.as_tensor(token_ids, dtype=torch.int64)[None]
    # Without a mask, `generate` would hide any padding tokens in the prompt.
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if network.config.model_type == "idefics":  # Its processor always gives an image, and masks it.
        edge = network.config.vision_config.image_size
        inputs["pixel_values"] = torch.zeros(1, 1, 3, edge, edge)
        inputs["image_attention_mask"] = torch.zeros_like(ids, dtype=torch.bool)[..., None]
    return inputs


def reset_generation_config(network: Any, model_path: str) -> int | None:
    """Drop the checkpoint's beams, penalties and cache type, which `generate` must not apply here.

    Return the decoder's start token, if the model is an encoder-decoder.
    """
    start = None
    if network.config.is_encoder_decoder:
        start = find_decoder_start(network.config, model_path)
    for module in network.modules():
        if getattr(module, "generation_config", None) is not None:
            module.generation_config = GenerationConfig(decoder_start_token_id=start)
    return start


def find_decoder_start(config: Any, model_path: str) -> int:
    generation_config = read_optional_json(Path(model_path, "generation_config.json"))
    for key in START_KEYS:
        for settings in (generation_config, vars(config), vars(config.get_text_config(decoder=True))):
            token_id: int | None = settings.get(key)
            if token_id is not None:
                return token_id
    return 0

"""One sequence in transformers' generation loop, turned inside out so that our sampler chooses the tokens."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BatchFeature, GenerationConfig

from shardline_common.model_files import read_optional_json

START_KEYS = ("decoder_start_token_id", "bos_token_id", "pad_token_id")


class Feeding(Enum):
    """How the tokens after the prompt's first chunk reach the model."""

    CHUNKS = auto()
    TOKENS = auto()
    """Some recurrent layers read their state only in a call of one token."""
    AFRESH = auto()
    """Without a cache."""


class Decoding:
    """`generate` prepares the masks, positions, cache and encoder outputs, and the model's own hooks update them."""

    def __init__(self, network: Any, inputs: Mapping[str, Any], feeding: Feeding) -> None:
        """Run the encoders, if any. `inputs` are those of `generate`, for one prompt."""
        self.computed = 0
        self._feeding = feeding
        self._outputs: Any = None
        inputs = BatchFeature(dict(inputs)).to(device=network.device, dtype=network.dtype)
        network.generate(
            **inputs, max_new_tokens=1, use_cache=feeding is not Feeding.AFRESH, custom_generate=self._take_over
        )

    def _take_over(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **state: Any,
    ) -> Tensor:
        self._model, self._ids, self._state = model, input_ids, state
        return input_ids

    def open(self, keep: int) -> Tensor:
        """Run the prompt, or an encoder-decoder's start token. Return the logits of the last `keep` rows."""
        self.computed = self._ids.shape[1]
        return self._run(None, keep)

    def extend(self, token_ids: Sequence[int] | Tensor, keep: int) -> Tensor:
        """The same, for tokens that follow."""
        count, model = len(token_ids), self._model
        if count > 1 and self._feeding is Feeding.TOKENS:
            starts = range(count)
            return torch.cat([self.extend(token_ids[at : at + 1], keep=int(at >= count - keep)) for at in starts])
        self._ids = torch.cat([self._ids, torch.as_tensor(token_ids).to(self._ids)[None]], dim=1)
        more = {"num_new_tokens": count} if count > 1 else {}
        self._state = model._update_model_kwargs_for_generation(
            self._outputs, self._state, is_encoder_decoder=model.config.is_encoder_decoder, **more
        )
        self.computed += count
        if self._feeding is Feeding.AFRESH:
            return self._run(None, keep)
        self._state.pop("mm_encoder_outputs", None)  # They are in the cache by now.
        return self._run(count, keep)

    def _run(self, rows: int | None, keep: int) -> Tensor:
        inputs = self._model.prepare_inputs_for_generation(
            self._ids, next_sequence_length=rows, is_first_iteration=self._outputs is None, **self._state
        )
        if "logits_to_keep" in inputs:  # Only now, since some models put their own number there.
            inputs["logits_to_keep"] = max(keep, 1)
        self._outputs = self._model(**inputs, return_dict=True)
        logits: Tensor = self._outputs.logits[0]
        self._outputs.logits = logits[None, -1:].clone()  # The next update needs the rest, and a view would keep all.
        return logits[max(len(logits) - keep, 0) :].float()

    def nbytes(self) -> int:
        """All that the sequence keeps between steps."""
        tensors = tensors_within([self._ids, self._state, self._outputs], set())
        storages = (tensor.untyped_storage() for tensor in tensors)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def tensors_within(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen or isinstance(value, nn.Module | nn.Parameter | type):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_within(item, seen)
    elif hasattr(value, "__dict__"):
        yield from tensors_within(vars(value), seen)


def text_inputs(network: Any, token_ids: Sequence[int] | Tensor) -> dict[str, Any]:
    """The mask is given, or `generate` would hide the prompt's padding tokens."""
    ids = torch.as_tensor(token_ids, dtype=torch.int64)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if network.config.model_type == "idefics":  # Its processor always gives an image, and masks it.
        edge = network.config.vision_config.image_size
        inputs["pixel_values"] = torch.zeros(1, 1, 3, edge, edge)
        inputs["image_attention_mask"] = torch.zeros_like(ids, dtype=torch.bool)[..., None]
    return inputs


def forget_generation_settings(network: Any, model_path: str) -> int | None:
    """A checkpoint's beams, penalties and kind of cache are not for this loop. Return the decoder's start token."""
    start = None
    if network.config.is_encoder_decoder:
        stored = read_optional_json(Path(model_path, "generation_config.json"))
        settings = (stored, vars(network.config), vars(network.config.get_text_config(decoder=True)))
        named = (each.get(key) for key in START_KEYS for each in settings)
        start = next((token for token in named if token is not None), 0)
    for module in network.modules():
        if getattr(module, "generation_config", None) is not None:
            module.generation_config = GenerationConfig(decoder_start_token_id=start)
    return start

"""The paged lane: transformers' modules for a decoder, on our attention, convolutions, scans and linears."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardline_common.modalities import IMAGE
from shardline_shard.layers.adapter_layers import HeadRows
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import LayerCaches
from shardline_shard.models.hf.config import IMAGE_TEXT_TO_TEXT, HfConfig, NotPagedError, UnsupportedError
from shardline_shard.models.hf.internals import is_stateful, uses_attention_interface
from shardline_shard.models.hf.loading import HfModel, load_hf_model, probe_ids
from shardline_shard.models.hf.paged_attention import use_paged_attention
from shardline_shard.models.hf.paged_check import check_logits, reference_logits
from shardline_shard.models.hf.paged_context import ForwardContext
from shardline_shard.models.hf.paged_images import WrapperImages, merge_images
from shardline_shard.models.hf.paged_matrices import shard_matrices
from shardline_shard.models.hf.paged_mixers import has_known_scan, use_paged_mixers
from shardline_shard.models.hf.paged_probe import CHECKED_ROWS, Probe, plain_batch, run_probe, short_windows
from shardline_shard.models.hf.stock_processor import HfProcessor, load_hf_processor, sample_image, token_ids_of
from shardline_shard.models.interface import Encoding, ExpandedPrompt, Model, ModelSpec, Source, SourceMedia
from shardline_shard.models.loader import Loader

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
RECURRENT_LAYERS = {"linear_attention", "mamba"}
KNOWN_LAYERS = ATTENTION_LAYERS | RECURRENT_LAYERS | {"conv", "hybrid", "hybrid_sliding", "moe", "mlp"}
"""Others, such as those with an indexer, may differ from these only in prompts that are longer than the check's."""
NO_ATTENTION_INTERFACE = "it does not attend through transformers' attention interface"
QUESTIONS = (" What is in this picture, and where was it taken?", " Describe it.")


def find_obstacle(hf_config: HfConfig) -> str | None:
    """Return why the config alone rules this lane out, as a clause."""
    auto_class = hf_config.paged_auto_class
    if auto_class is None:
        return "it has an encoder"
    layer_types = set(getattr(hf_config.config.get_text_config(), "layer_types", None) or ())
    if layer_types - KNOWN_LAYERS:
        return f"it has layers that our kernels lack: {', '.join(sorted(layer_types - KNOWN_LAYERS))}"
    skeleton = hf_config.skeleton(auto_class)
    if (layer_types & RECURRENT_LAYERS or is_stateful(skeleton)) and not has_known_scan(skeleton):
        return "its recurrent layers are neither the delta rule nor Mamba 2"
    text_model = skeleton
    if auto_class == IMAGE_TEXT_TO_TEXT:
        text_model = skeleton.get_submodule(innermost_model(skeleton, skeleton.get_input_embeddings()))
        takes_embeddings = {"inputs_embeds", "position_ids"} <= inspect.signature(text_model.forward).parameters.keys()
        if text_model is skeleton or not takes_embeddings:
            return "it has no text model that takes embeddings and positions"
    only_recurrent = layer_types and layer_types <= RECURRENT_LAYERS
    if not only_recurrent and not uses_attention_interface(text_model):
        return NO_ATTENTION_INTERFACE
    return None


def check_shards(config: Any, ranks: int) -> None:
    if ranks == 1:
        return
    if not config.base_model_tp_plan:
        raise UnsupportedError("transformers has no plan for sharding it. Use --num-shard 1")
    kv_heads = getattr(config, "num_key_value_heads", None)
    if not kv_heads:
        kv_heads = config.num_attention_heads
    if kv_heads % ranks:
        raise UnsupportedError(f"its {kv_heads} key-value heads do not divide among {ranks} shards. Change --num-shard")


def load(loader: Loader, hf_config: HfConfig) -> "PagedModel":
    """Raise `NotPagedError` unless the model computes on our layers what it computes on its own."""
    auto_class = hf_config.paged_auto_class
    assert auto_class is not None
    is_wrapper = auto_class == IMAGE_TEXT_TO_TEXT
    # Eager attention applies every feature, such as soft caps, so it is the one to compare with. A tower keeps its own.
    model = load_hf_model(loader, hf_config, auto_class, attention=None if is_wrapper else "eager")
    network = model.network
    if network.get_output_embeddings() is None:
        raise NotPagedError("it does not name its output head")
    text_name = innermost_model(network, network.get_input_embeddings()) if is_wrapper else ""
    text_model = network.get_submodule(text_name)
    text_model.set_attn_implementation("eager")

    processor = load_hf_processor(loader.settings) if hf_config.has_processor else None
    ids = probe_ids(network.get_input_embeddings().num_embeddings, hf_config.max_positions)
    prompts = [{"input_ids": ids[None]}]
    if processor is not None:
        prompts.append(processor.submit([sample_image(QUESTIONS[0])]).result())
    with short_windows(text_model.config.get_text_config(), loader.ops.block_size):
        expected = reference_logits(model, loader, prompts, CHECKED_ROWS)
    paged = PagedModel(loader, model, hf_config.max_positions, text_name, processor)
    with short_windows(text_model.config.get_text_config(), loader.ops.block_size):
        for inputs, logits in zip(prompts, expected, strict=True):
            check_logits(paged.probe(inputs), logits, loader)
    return paged


def innermost_model(network: Any, part: nn.Module) -> str:
    """Return the name of the smallest of transformers' models in `network` that contains `part`."""
    names = [
        name
        for name, module in network.named_modules()
        if isinstance(module, PreTrainedModel) and part in module.modules()
    ]
    return max(names, key=len, default="")


class PagedModel(Model):
    def __init__(
        self, loader: Loader, model: HfModel, max_positions: int | None, text_name: str, processor: HfProcessor | None
    ) -> None:
        """`text_name` names a wrapper's text model, and is empty for a plain decoder."""
        self._network = network = model.network
        self._ops = loader.ops
        self._context = ForwardContext(loader)
        self.vocabularies = shard_matrices(model, loader, self._context, text_name)
        use_paged_attention(network.get_submodule(text_name), self._context)
        use_paged_mixers(network.get_submodule(text_name), loader, self._context)
        self._images = None
        if processor is not None:
            self._images = WrapperImages(loader, network, text_name, processor)

        # Only a forward pass shows which layers keep a cache, and which heads they have on this rank.
        batch = plain_batch(loader.ops, [0], [range(1)])
        self._context.begin(batch, cache={})
        self._split = BodyAndHead(network, hf_inputs(batch))
        self._context.is_tracing = False
        if not self._context.specs:
            raise NotPagedError(NO_ATTENTION_INTERFACE)
        self._text_model = network.get_submodule(text_name) if text_name else None
        # Layers after the body see only the output rows, so the batch's adapter slots do not fit them.
        in_body = f"{self._split.body_name}."
        self.linears = [linear for linear in loader.linears if linear.parts[0].module.startswith(in_body)]
        self.spec = ModelSpec(
            model_type=network.config.model_type,
            vocab_size=self._split.vocab_size,
            width=self._split.width,
            max_positions=max_positions,
            caches=self._context.specs,
            implementation="paged",
            capturable=False,
            modalities=() if processor is None else (IMAGE,),
            quantization=loader.format.name,
        )

    def expand(self, media: Sequence[SourceMedia]) -> ExpandedPrompt:
        if self._images is None:
            raise ValueError("this model takes no images")
        return self._images.expand(media)

    def encode(self, source: Source, cache: LayerCaches) -> Encoding:
        if self._images is None:
            raise ValueError("this model takes no images")
        return (yield from self._images.encode(source))

    @torch.no_grad()
    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        self._context.begin(batch, cache)
        inputs = hf_inputs(batch)
        if self._text_model is None:
            hidden = self._split.run_body(**inputs)[0][0]
        else:
            # A wrapper embeds the tokens itself. Its text model is called past it, and past any stand-in for the head.
            vectors, positions = self._network.get_input_embeddings()(inputs.pop("input_ids")), inputs["position_ids"]
            if batch.embeddings is not None:
                vectors, positions = merge_images(vectors, positions, batch.embeddings)
            inputs |= {"inputs_embeds": vectors, "position_ids": positions}
            hidden = type(self._text_model).forward(self._text_model, **inputs)[0][0]
        states: Tensor = hidden.to(self._ops.activation_dtype).contiguous()
        if batch.outputs is None:
            return states
        return batch.outputs.select(states)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.adapted_logits(hidden, ())

    @torch.no_grad()
    def adapted_logits(self, hidden: Tensor, adapted: Sequence[HeadRows]) -> Tensor:
        self._context.adapted_head = adapted
        return self._split.logits(hidden).float().contiguous()

    def probe(self, inputs: dict[str, Any]) -> Tensor:
        """Return the last logits of a prompt, computed as in serving. `inputs` are those of transformers' model."""
        token_ids = token_ids_of(inputs)
        if self._images is None or inputs.keys() == {"input_ids"}:
            return run_probe(self, self._network, self._ops, Probe(ExpandedPrompt(token_ids, span=range(0))))
        if max(token_ids) >= self.spec.vocab_size:
            raise NotPagedError("its images' placeholders are outside the vocabulary of its output head")
        prompt = self._images.locate(inputs)
        images = self._images.embed(inputs, prompt.span.start)
        # The prefix cache shares an image between prompts that differ after it.
        other_inputs = self._images.processor.submit([sample_image(QUESTIONS[1])]).result()
        rows = min(len(prompt.span), len(self._images.locate(other_inputs).span))
        other_values = self._images.embed(other_inputs, prompt.span.start).values
        if not torch.allclose(images.values[:rows], other_values[:rows], atol=1e-5, equal_nan=True):
            raise NotPagedError("the embeddings of its images depend on the text after them")
        return run_probe(self, self._network, self._ops, Probe(prompt, images))


class BodyAndHead:
    """Runs a model's decoder stack and its output head separately, both by the model's own code.

    Families scale, cap and trim their logits in different ways, in the `forward` of the model with the head. So
    `logits` calls that `forward`, with the body replaced by a function that returns the given hidden states.
    """

    def __init__(self, network: Any, inputs: dict[str, Any]) -> None:
        """Run the model with the head once on `inputs`, to see which module is its body and what that returns."""
        owner_name = innermost_model(network, network.get_output_embeddings())
        self._with_head = network.get_submodule(owner_name)
        calls: list[tuple[str, Any, Any]] = []

        def recorder(name: str) -> Callable[..., None]:
            return lambda module, _, output: calls.append((name, module, output))

        hooks = []
        for name, module in self._with_head.named_modules(prefix=owner_name):
            if isinstance(module, PreTrainedModel) and module is not self._with_head:
                hooks.append(module.register_forward_hook(recorder(name)))
        self.vocab_size: int = self._with_head(**inputs).logits.shape[-1]
        for hook in hooks:
            hook.remove()
        if not calls:
            raise NotPagedError("its layers are not a model of their own, apart from its output head")
        self.body_name, body, output = calls[-1]  # The outermost returns last.
        self.width: int = output[0].shape[-1]
        self.run_body, self._output_type = body.forward, type(output)
        self._hidden: Tensor | None = None
        body.forward = self._return_hidden

    def logits(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden[None]
        unused_ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
        logits: Tensor = self._with_head(input_ids=unused_ids, use_cache=False).logits[0]
        self._hidden = None
        return logits

    def _return_hidden(self, *_: Any, **__: Any) -> Any:
        if self._output_type is tuple:
            return (self._hidden,)
        return self._output_type(last_hidden_state=self._hidden)


def hf_inputs(batch: Batch) -> dict[str, Any]:
    """To transformers, a batch is one long sequence. Without a padding mask, it would look for the sequences in it."""
    token_ids = batch.token_ids.long()[None]
    return {
        "input_ids": token_ids,
        "position_ids": batch.positions.long()[None],
        "attention_mask": torch.ones_like(token_ids),
        "use_cache": False,
    }

"""The paged lane: transformers' modules for a decoder with plain attention, on our paged attention and linears."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shardline_shard.layers.adapter_layers import HeadRows
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import LayerCache, LayerCaches
from shardline_shard.layers.linear import indices
from shardline_shard.models.hf.config import CAUSAL_LM, HfConfig, NotPagedError, UnsupportedError
from shardline_shard.models.hf.internals import is_stateful, uses_attention_interface
from shardline_shard.models.hf.loading import HfModel, load_hf_model, probe_ids
from shardline_shard.models.hf.paged_attention import ForwardContext, use_paged_attention
from shardline_shard.models.hf.paged_check import check_logits, reference_logits
from shardline_shard.models.hf.paged_matrices import shard_matrices
from shardline_shard.models.interface import Model, ModelSpec
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Layout, Ops

PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention"}
NO_ATTENTION_INTERFACE = "it does not attend through transformers' attention interface"


def find_obstacle(hf_config: HfConfig) -> str | None:
    """Return why the config alone rules this lane out, as a clause."""
    text = hf_config.config.get_text_config()
    if CAUSAL_LM not in hf_config.auto_classes:
        return "it has an encoder"
    other_layers = set(getattr(text, "layer_types", None) or ()) - PLAIN_LAYERS
    if other_layers:
        return f"it has layers other than plain attention: {', '.join(sorted(other_layers))}"
    if getattr(text, "kv_lora_rank", None):
        return "it uses latent attention"
    skeleton = hf_config.skeleton(CAUSAL_LM)
    if is_stateful(skeleton):
        return "it keeps a recurrent state"
    if not uses_attention_interface(skeleton):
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
    # Eager attention applies every feature, such as soft caps, so it is the one to compare with.
    model = load_hf_model(loader, hf_config, CAUSAL_LM, attention="eager")
    if model.network.get_output_embeddings() is None:
        raise NotPagedError("it does not name its output head")
    ids = probe_ids(model.network.get_input_embeddings().num_embeddings, hf_config.max_positions)
    expected = reference_logits(model, loader, ids)
    paged = PagedModel(loader, model, hf_config.max_positions)
    check_logits(paged.probe(ids), expected, loader)
    return paged


class PagedModel(Model):
    def __init__(self, loader: Loader, model: HfModel, max_positions: int | None) -> None:
        network = model.network
        self._ops = loader.ops
        self._context = ForwardContext(loader.ops)
        self.vocabularies = shard_matrices(model, loader, self._context)
        use_paged_attention(network, self._context)
        # Only a forward pass shows how many attention layers there are, and which heads they have on this rank.
        batch = probe_batch(loader.ops, torch.zeros(1, dtype=torch.int64), [range(1)])
        self._context.begin(batch, cache={})
        self._split = BodyAndHead(network, hf_inputs(batch))
        if not self._context.specs:
            raise NotPagedError(NO_ATTENTION_INTERFACE)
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
            quantization=loader.format.name,
        )

    @torch.no_grad()
    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        self._context.begin(batch, cache)
        hidden = self._split.hidden(hf_inputs(batch)).to(self._ops.activation_dtype).contiguous()
        if batch.outputs is None:
            return hidden
        return hidden.index_select(0, batch.outputs.rows)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.adapted_logits(hidden, ())

    @torch.no_grad()
    def adapted_logits(self, hidden: Tensor, adapted: Sequence[HeadRows]) -> Tensor:
        self._context.adapted_head = adapted
        return self._split.logits(hidden).float().contiguous()

    def probe(self, ids: Tensor) -> Tensor:
        """Return the logits of `ids`, computed as in serving: with a chunked prefill, and behind another sequence."""
        ops, cut = self._ops, len(ids) // 3
        blocks = 2 * math.ceil(len(ids) / ops.block_size)
        cache = {spec: LayerCache(spec.allocate(ops, blocks, ops.activation_dtype), 0) for spec in self.spec.caches}
        self.forward(probe_batch(ops, ids, [range(0), range(cut)]), cache)
        hidden = self.forward(probe_batch(ops, ids, [range(cut), range(cut, len(ids))]), cache)
        return self.logits(hidden).cpu()


class BodyAndHead:
    """Runs a model's decoder stack and its output head separately, both by the model's own code.

    Families scale, cap and trim their logits in different ways, in the `forward` of the model with the head. So
    `logits` calls that `forward`, with the body replaced by a function that returns the given hidden states.
    """

    def __init__(self, network: Any, inputs: dict[str, Any]) -> None:
        """Run the whole network once on `inputs`, to see which module is its body and what that returns."""
        calls: list[tuple[str, Any, Any]] = []

        def recorder(name: str) -> Callable[..., None]:
            return lambda module, _, output: calls.append((name, module, output))

        hooks = []
        for name, module in network.named_modules():
            if isinstance(module, PreTrainedModel) and module is not network:
                hooks.append(module.register_forward_hook(recorder(name)))
        self.vocab_size: int = network(**inputs).logits.shape[-1]
        for hook in hooks:
            hook.remove()
        if not calls:
            raise NotPagedError("its layers are not a model of their own, apart from its output head")
        self.body_name, body, output = calls[-1]  # The outermost returns last.
        self.width: int = output[0].shape[-1]
        self._network, self._run_body, self._output_type = network, body.forward, type(output)
        self._hidden: Tensor | None = None
        body.forward = self._return_hidden

    def hidden(self, inputs: dict[str, Any]) -> Tensor:
        """Return the body's last hidden states, `[rows, width]`."""
        states: Tensor = self._run_body(**inputs)[0][0]
        return states

    def logits(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden[None]
        unused_ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
        logits: Tensor = self._network(input_ids=unused_ids, use_cache=False).logits[0]
        self._hidden = None
        return logits

    def _return_hidden(self, *_: Any, **__: Any) -> Any:
        if self._output_type is tuple:
            return (self._hidden,)
        return self._output_type(last_hidden_state=self._hidden)


def hf_inputs(batch: Batch) -> dict[str, Any]:
    """To transformers, a batch is one long sequence."""
    return {"input_ids": batch.token_ids.long()[None], "position_ids": batch.positions.long()[None], "use_cache": False}


def probe_batch(ops: Ops, ids: Tensor, spans: list[range]) -> Batch:
    """Return a batch with one sequence for each span. Each has the tokens `ids`, and runs its span's positions."""
    blocks_each = math.ceil(len(ids) / ops.block_size)
    positions: list[int] = []
    slots: list[int] = []
    for sequence, span in enumerate(spans):
        first_slot = sequence * blocks_each * ops.block_size
        positions += span
        slots += [first_slot + position for position in span]
    layout = Layout(
        row_starts=indices(ops, accumulate(map(len, spans), initial=0)),
        lengths=indices(ops, [span.stop for span in spans]),
        block_starts=indices(ops, range(0, len(spans) * blocks_each, blocks_each)),
        blocks=indices(ops, range(len(spans) * blocks_each)),
        max_rows=len(positions),
    )
    return Batch(indices(ops, ids[positions].tolist()), indices(ops, positions), [layout], [indices(ops, slots)])

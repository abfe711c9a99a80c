"""Any other decoder with plain attention: transformers' own modules, on our paged attention and linears."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import LayerCache, LayerCaches
from shardline_shard.layers.linear import indices
from shardline_shard.layers.vocabulary import soft_cap
from shardline_shard.models.interface import Model, ModelSpec
from shardline_shard.models.loader import Loader
from shardline_shard.models.paged import stock
from shardline_shard.models.paged.attention import ForwardPass, use_paged_attention
from shardline_shard.models.paged.modules import replace_matrices
from shardline_shard.ops.interface import Layout

PROBE_LENGTH = 24
# Of logits, relative to their spread. In 16 bits, rounding alone makes a few percent; wrong attention makes far more.
EXACT_TOLERANCE = 0.01
ROUNDED_TOLERANCE = 0.2


class Fallback(Model):
    def __init__(self, loader: Loader, model: Any, max_positions: int | None) -> None:
        config = model.config.get_text_config()
        self.step = ForwardPass(loader.ops)
        self.head = replace_matrices(model, loader, self.step)
        use_paged_attention(model, self.step)
        self.body = model.base_model
        self.linears = loader.linears
        self.logit_scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.logit_cap = getattr(config, "final_logit_softcapping", None)
        # Only a run shows how often the model attends, and with which heads on this rank.
        hidden = self.forward(self._probe_batch(torch.zeros(1, dtype=torch.int64), [range(1)]), cache={})
        if not self.step.specs:
            raise stock.UnsupportedError("it does not attend through transformers' attention interface")
        self.spec = ModelSpec(
            model_type=model.config.model_type,
            vocab_size=self.head.size,
            width=hidden.shape[1],
            max_positions=max_positions,
            caches=self.step.specs,
            implementation="paged",
            capturable=False,
            quantization=loader.format.name,
        )

    @torch.no_grad()
    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        self.step.begin(batch, cache)
        ids, positions = batch.token_ids.long()[None], batch.positions.long()[None]
        hidden: Tensor = self.body(input_ids=ids, position_ids=positions, use_cache=False)[0][0]
        hidden = hidden.to(self.step.ops.activation_dtype).contiguous()
        return hidden if batch.outputs is None else hidden.index_select(0, batch.outputs.rows)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head.logits(hidden)
        return soft_cap(logits if self.logit_scale == 1 else logits.mul_(self.logit_scale), self.logit_cap)

    def probe(self, ids: Tensor) -> Tensor:
        """Return the logits of `ids`, computed as in serving: in two chunks, and behind another sequence."""
        ops, cut = self.step.ops, len(ids) // 3
        blocks = 2 * -(-len(ids) // ops.block_size)
        cache = {spec: LayerCache(spec.allocate(ops, blocks, ops.activation_dtype), 0) for spec in self.spec.caches}
        self.forward(self._probe_batch(ids, [range(0), range(cut)]), cache)
        hidden = self.forward(self._probe_batch(ids, [range(cut), range(cut, len(ids))]), cache)
        return self.logits(hidden).cpu()

    def _probe_batch(self, ids: Tensor, spans: list[range]) -> Batch:
        """Each span is some positions of its own copy of `ids`."""
        ops = self.step.ops
        each = -(-len(ids) // ops.block_size)
        positions = [position for span in spans for position in span]
        layout = Layout(
            row_starts=indices(ops, [sum(map(len, spans[:index])) for index in range(len(spans) + 1)]),
            lengths=indices(ops, [span.stop for span in spans]),
            block_starts=indices(ops, range(0, len(spans) * each, each)),
            blocks=indices(ops, range(len(spans) * each)),
            max_rows=len(positions),
        )
        slots = [index * each * ops.block_size + position for index, span in enumerate(spans) for position in span]
        return Batch(indices(ops, ids[positions].tolist()), indices(ops, positions), [layout], [indices(ops, slots)])


def check_logits(found: Tensor, expected: Tensor, *, exact: bool) -> None:
    errors = (found - expected).std(dim=1) / expected.std(dim=1)
    # Rounding can send a single row to another expert, so without exact arithmetic the typical row decides.
    error = float(errors.max() if exact else errors.quantile(0.6))
    if not error <= (EXACT_TOLERANCE if exact else ROUNDED_TOLERANCE):
        raise stock.UnsupportedError(f"on paged attention its logits differ from transformers' own by {error:.0%}")


def choose_lane(settings: ShardSettings, config: Mapping[str, Any]) -> str:
    try:
        stock.read_config(settings, config)
    except stock.UnsupportedError as error:
        raise LaunchError(f"Cannot serve this {config['model_type']} model: {error}.") from error
    return "paged"


def load(loader: Loader) -> Model:
    """Load the model, and serve it only if it computes what the stock model does."""
    advice = ""
    try:
        config, max_positions = stock.read_config(loader.settings, loader.checkpoint.config)
        original = stock.load(loader, config, max_positions)
        vocabulary = original.get_input_embeddings().num_embeddings
        length = min(PROBE_LENGTH, max_positions or PROBE_LENGTH)
        ids = torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            expected = original(input_ids=ids[None], use_cache=False).logits[0].float()
        advice = " It may run on one shard: try --num-shard 1." if loader.group.size > 1 else ""
        model = Fallback(loader, original, max_positions)
        exact = loader.ops.dtype == torch.float32 and not loader.format.name
        check_logits(model.probe(ids), expected, exact=exact)
    except (LaunchError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the model's code is not ours, and fails in its own ways
        reason = str(error) if isinstance(error, stock.UnsupportedError) else f"{type(error).__name__}: {error}"
        model_type = loader.checkpoint.config["model_type"]
        raise LaunchError(f"Cannot serve this {model_type} model: {reason.rstrip('.')}.{advice}") from error
    return model

"""A multi-token-prediction (MTP) head: an extra layer that some checkpoints carry for drafting."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import CacheKind, LayerCaches
from shardline_shard.layers.linear import Part
from shardline_shard.models.decoder import Block, Decoder
from shardline_shard.models.experts import whole
from shardline_shard.models.families.llama import Llama
from shardline_shard.models.interface import Model
from shardline_shard.models.streams import StreamBlock, StreamOutput
from shardline_shard.ops.interface import Norm


@dataclass(frozen=True, slots=True)
class HeadModules:
    """The names of a head's modules in the checkpoint."""

    token_norm: str
    state_norm: str
    join: str
    layer: str
    final_norm: str


def find_head(family: Llama) -> HeadModules | None:
    """Qwen keeps the head beside the model. DeepSeek and GLM keep it as a layer after the last."""
    after = f"{family.prefix}.layers.{family.config['num_hidden_layers']}"
    layouts = (
        HeadModules("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm"),
        HeadModules(f"{after}.enorm", f"{after}.hnorm", f"{after}.eh_proj", after, f"{after}.shared_head.norm"),
    )
    for layout in layouts:
        if f"{layout.state_norm}.weight" in family.loader.checkpoint:
            return layout
    return None


class PredictionHead(Model):
    """Row `p` reads the target's final hidden state at position `p` and token `p + 1`, and predicts token `p + 2`.

    The batch has the tokens, and `set_states` gives the hidden states. For a further draft, the head's own output is
    the next hidden state.
    """

    def __init__(self, family: Llama, target: Decoder, block: Block, state_width: int) -> None:
        self.ops, self.block = family.loader.ops, block
        self.tokens, self.head = target.embed.tokens, target.head
        if self.head.group.size > 1:  # Rank 0 drafts alone, so it needs both matrices unsharded.
            self.tokens, self.head = family.vocabularies()
        self.spec = replace(target.spec, caches=block.cache_specs, capturable=True, modalities=())
        self._state_width, self._states = state_width, torch.empty(0)

    def reserve(self, rows: int) -> None:
        """Allocate the input buffer for hidden states. Captured graphs read it, so call this before any capture."""
        self._states = torch.zeros(rows, self._state_width, dtype=self.ops.activation_dtype, device=self.ops.device)

    def no_states(self) -> Tensor:
        return self._states[:0]

    def set_states(self, states: Tensor) -> None:
        self._states[: len(states)] = states

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)


class FamilyWithHead(Llama, ABC):
    """A family whose head is not a `LayerHead`."""

    @abstractmethod
    def has_head(self) -> bool: ...

    @abstractmethod
    def prediction_head(self, target: Decoder) -> PredictionHead: ...


def has_head(family: Llama) -> bool:
    if isinstance(family, FamilyWithHead):
        return family.has_head()
    return find_head(family) is not None


def load_head(family: Llama, target: Decoder) -> PredictionHead:
    if isinstance(family, FamilyWithHead):
        return family.prediction_head(target)
    modules = find_head(family)
    if modules is None:
        raise LaunchError("the checkpoint has no multi-token-prediction head.")
    return LayerHead(family, modules, target)


class LayerHead(PredictionHead):
    """One projection joins the token and the hidden state, and one ordinary layer follows."""

    def __init__(self, family: Llama, modules: HeadModules, target: Decoder) -> None:
        loader, width = family.loader, family.width
        self.token_norm, self.state_norm = family.norm(modules.token_norm), family.norm(modules.state_norm)
        # The checkpoint has one projection of `[token | state]`. Its two halves are applied apart, and summed.
        shape, outputs = (width, 2 * width), [range(width)]
        self.from_token = loader.linear([Part(modules.join, shape, outputs, range(width))])
        self.from_state = loader.linear([Part(modules.join, shape, outputs, range(width, 2 * width))])
        # The head's layer is built like the target's last layer with full attention.
        kinds = [block.mixer.cache_spec.kind for block in target.blocks]
        full_layers = [index for index, kind in enumerate(kinds) if kind == CacheKind.FULL]
        if not full_layers:
            raise LaunchError("the model has no layer with full attention.")
        super().__init__(family, target, family.block(modules.layer, full_layers[-1]), width)
        self.final_norm = family.norm(modules.final_norm)

    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        ops, block, outputs = self.ops, self.block, batch.outputs
        tokens = ops.norm(self.tokens.embed(batch.token_ids), self.token_norm)
        states = ops.norm(self._states[: len(tokens)], self.state_norm)
        x, residual = ops.add_norm(self.from_token(tokens), self.from_state(states), block.mixer_norm)
        update = block.mixer(x, batch, cache[block.mixer.cache_spec], outputs)
        if len(update) == 0:
            return update
        if outputs is not None:
            residual = outputs.select(residual)
        hidden, _ = block.feed_forward(ops, update, residual, None, self.final_norm)
        return hidden


class StreamHead(PredictionHead):
    """Reads the target's residual streams, adds the next token to each, and ends in an output connection of its own.

    `norms` and `projections` have the token's first, and then the streams'.
    """

    block: StreamBlock

    def __init__(
        self,
        family: Llama,
        target: Decoder,
        block: StreamBlock,
        output: StreamOutput,
        norms: tuple[Norm, Norm],
        projections: tuple[str, str],
    ) -> None:
        self.token_norm, self.state_norm = norms
        super().__init__(family, target, block, state_width=len(self.state_norm.weight))
        loader, width = family.loader, family.width
        self.from_token, self.from_state = (loader.linear([whole(module, width, width)]) for module in projections)
        self.output, self.streams = output, self._state_width // width

    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        ops, rows, count = self.ops, len(batch.token_ids), self.streams
        tokens = self.from_token(ops.norm(self.tokens.embed(batch.token_ids), self.token_norm))
        states = ops.norm_streams(self._states[:rows], self.state_norm, count)
        states = self.from_state(states.view(rows * count, -1)).view(rows, -1)
        return self.block.run(ops, ops.write_streams(states, tokens, count), batch, cache, batch.outputs)

    def final_states(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        return self.output(self.ops, hidden, adapters)

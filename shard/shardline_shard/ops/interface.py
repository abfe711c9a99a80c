"""The operations that models are made of. A back end implements them; `reference.py` defines what is correct.

Activations are `[rows, width]` in `Ops.activation_dtype`, with sequences end to end and unpadded. The last
dimension is dense, but an input may be a slice of columns of a wider tensor. Index tensors are int32. A row's
result depends on no other row, except through the cache. An op returns new tensors unless it says otherwise.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from shardline_shard.ops.codebook import BLOCK, Codebook
from shardline_shard.ops.recurrence import Convolution, Recurrence, StateLayout
from shardline_shard.ops.sparse import SparseOps
from shardline_shard.ops.streams import StreamOps
from shardline_shard.parallel import Group

GateFunction = Literal["sigmoid", "silu", "gelu", "gelu_tanh"] | None
Packed: TypeAlias = Any
"""A back end's own form of a `Weight`. Only the back end that made it looks inside."""
Stack: TypeAlias = Any
"""A back end's own form of several `Weight`s of one shape: a mixture's experts, or one for each attention head."""
Cache: TypeAlias = Any
"""A back end's own form of one layer's keys and values."""
Gather = Callable[[Tensor], Tensor]
"""Takes this rank's columns of some activations, and returns all ranks' side by side."""
FP4 = torch.float4_e2m1fn_x2


@dataclass(frozen=True, slots=True)
class Unsharded:
    """The matrix of which a `Weight` is some rows.

    A back end must choose whatever affects a result's bits from this, so that every shard count chooses alike.
    """

    outputs: int
    read: Callable[[], Iterator["Weight"]]
    """Yields all its rows, some at a time and in any order."""


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix `[outputs, inputs]` on the host, as a checkpoint gives it. Every weight format maps to this one.

    When quantized, an element stands for `(value - zero) * (scale * super_scale) - min * super_min`. Each of those
    tables is `[outputs, groups]`, and cuts the inputs into as many equal groups as it has columns. One that is None
    changes nothing.
    """

    values: Tensor
    """float32, float16 or bfloat16; or, with scales: int8, float8_e4m3fn, or two 4-bit values in a byte, the even
    input's in the low half. Those are unsigned integers in uint8, and floats in `FP4`."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    """float32, or the narrower type in which a block format keeps them."""
    zeros: Tensor | None = None
    """float32"""
    order: Tensor | None = None
    """int32 `[inputs]`: column `i` multiplies `x[:, order[i]]`, as in GPTQ's activation order."""
    bits: int = 8
    """How many bits int8 values need, and a back end keeps. With `mins` they are not negative."""
    mins: Tensor | None = None
    """In the type and shape of `scales`."""
    super_scales: Tensor | None = None
    """float16 or float32. The groups are whole groups of `scales`."""
    super_mins: Tensor | None = None
    """In the type and shape of `super_scales`."""
    codebook: Codebook | None = None
    """Explains `values`, which are then uint8 `[outputs, blocks, bytes]`, with float16 `scales` and `mins`."""
    unsharded: Unsharded | None = None
    """Set for a reproducible back end, if this rank has only some rows of the matrix."""

    @property
    def shape(self) -> tuple[int, int]:
        outputs, stored = self.values.shape[:2]
        if self.codebook is not None:
            return outputs, BLOCK * stored
        if self.values.dtype in (torch.uint8, FP4):  # two values in each byte
            return outputs, 2 * stored
        return outputs, stored

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that have a row for each output, by the name of their field."""
        held = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "order"}
        return {name: tensor for name, tensor in held.items() if isinstance(tensor, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """Apply `change` to each of `tensors`. It sees `FP4` as bytes, since torch has few operations for that type."""
        changed: dict[str, Any] = {}
        for name, tensor in self.tensors().items():
            if tensor.dtype == FP4:
                changed[name] = change(tensor.view(torch.uint8)).view(FP4)
            else:
                changed[name] = change(tensor)
        return replace(self, **changed)


@dataclass(frozen=True, slots=True)
class Activation:
    function: Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
    gated: bool = False
    """Map `[gate | up]`, each half of the columns, to `function(gate) * up`."""
    sharpness: float = 1.0
    """Of SiLU, which is `x * sigmoid(sharpness * x)`."""
    limit: float | None = None
    """Gate by `function(min(gate, limit)) * (clamp(up, -limit, limit) + up_shift)`."""
    up_shift: float = 1.0
    """1 in gpt-oss, and 0 in DeepSeek V4."""


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    """float32 `[width]`."""
    eps: float
    centered: bool = False
    """Subtract the mean first, which makes RMS norm a layer norm."""
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Heads:
    """This rank's attention heads. Query head `h` reads key-value head `h // (query // kv)`."""

    query: int
    kv: int
    width: int
    latent: int = 0
    """Nonzero for MLA, where all queries share one key, and that key's last `latent` columns are also the value."""

    @property
    def value_width(self) -> int:
        return self.latent or self.width


def cached_bytes(width: int, dtype: torch.dtype) -> int:
    """What one head of a key or of a value takes in a cache. In int8, it has a 16-bit scale."""
    scale_bytes = 2 if dtype == torch.int8 else 0
    return width * dtype.itemsize + scale_bytes


@dataclass(frozen=True, slots=True)
class Rotation:
    """What is applied to each query and key head before attention: QK-norm, then RoPE."""

    table: Tensor | None = None
    """float32 `[positions, 2 * n]`: n cosines, then n sines. Columns `j` and `n + j` of a head rotate as a pair,
    and those from `2 * n` on are not rotated."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    """Values may be normed, but are never rotated."""
    query_scales: Tensor | None = None
    """float32 `[positions]`: multiplies the queries last."""
    cache_scales: Tensor | None = None
    """float32 `[2]`, only for an fp8 cache: it holds the keys divided by the first, and the values by the second."""


@dataclass(frozen=True, slots=True)
class Scores:
    """How a query scores a key: the scaled product, the soft cap, the biases, then the masks."""

    scale: float
    causal: bool = True
    window: int | None = None
    """A causal query sees this many keys, its own included."""
    soft_cap: float | None = None
    alibi: Tensor | None = None
    """float32 `[query heads]`: adds `slope * (key position - query position)`."""
    distance_bias: Tensor | None = None
    """float32 `[query heads, 2 * d + 1]`: adds entry `d + clamp(key position - query position, -d, d)`."""
    sinks: Tensor | None = None
    """float32 `[query heads]`: attention sinks. Each is one more logit in the softmax, with a value of 0."""
    cache_scales: Tensor | None = None
    """Those of the `Rotation` that stored the keys and values."""


@dataclass(frozen=True, slots=True)
class Layout:
    """Which rows belong to which sequence, and where its keys and values are.

    A sequence may have no rows. Rows from `row_starts[-1]` on are padding, and their results mean nothing.
    Of a sequence's `n` rows, row `i` has position `length - n + i`.
    """

    row_starts: Tensor
    """`[sequences + 1]`"""
    lengths: Tensor
    """`[sequences]`: keys in the cache, this step's included."""
    block_starts: Tensor
    """`[sequences]`: position `p` of sequence `s` is in block `blocks[block_starts[s] + p // block_size]`."""
    blocks: Tensor
    max_rows: int
    """An upper bound on the rows of one sequence."""


@dataclass(frozen=True, slots=True)
class LoraBank:
    """Every adapter slot's low-rank update of one matrix, in `Ops.dtype`. Slot 0 is the base model, of rank 0."""

    down: Tensor
    """`[slots, max rank, inputs]`"""
    up: Tensor
    """`[slots, max rank, outputs]`"""
    ranks: Tensor
    """int32 `[slots]`: how many leading rows of `down[slot]` and `up[slot]` count."""
    scales: Tensor
    """float32 `[slots]`"""
    affine: Tensor | None = None
    """`[slots, 2, outputs]`: a gain less one, and a shift. DoRA and trained biases need them."""
    has_affine: Tensor | None = None
    """int32 `[slots]`: 1 where `affine[slot]` counts, and else 0. It never does at rank 0."""


@dataclass(frozen=True, slots=True)
class Routing:
    """How a row's logits, one for each expert, choose and weigh its experts."""

    active: int
    function: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    """Makes scores of the logits. A chosen expert's weight starts as its score."""
    renormalize: bool = True
    """Divide the weights by their sum, to which `eps` is added unless they are a softmax."""
    eps: float = 1e-20
    scale: float = 1.0
    scales: Tensor | None = None
    """float32 `[experts]`. The weights are multiplied by these and by `scale` at the end."""
    bias: Tensor | None = None
    """float32 `[experts]`: added to the scores for choosing, but not for weighing."""
    groups: int = 1
    kept_groups: int = 1
    """Of `groups` equal runs of experts, only these can be chosen from: those whose best two have the highest sum."""
    by_token: Tensor | None = None
    """int32 `[vocabulary, active]`, for hash routing: each token's experts. The logits then only weigh them."""


@dataclass(frozen=True, slots=True)
class ExpertLora:
    """Adapters of experts. A stack's bank has all slots of its first matrix, then those of the next, and so on."""

    up: Sequence[LoraBank]
    """One for all columns, or one for each half."""
    down: LoraBank
    slots: Tensor
    """`[rows]`"""


@dataclass(frozen=True, slots=True)
class ExpertSplit:
    """Expert parallelism: a rank's stacks hold only some of the experts, each whole."""

    group: Group
    shares: tuple[range, ...]
    """For each rank, the experts that it has. They are consecutive."""
    columns: range
    """The columns of the output that this rank returns on a reproducible back end."""

    @property
    def own(self) -> range:
        return self.shares[self.group.rank]

    def own_numbers(self, chosen: Tensor) -> Tensor:
        """Return each expert's place in this rank's stacks, and `len(own)` for those of other ranks."""
        numbers = chosen - self.own.start
        return numbers.masked_fill((numbers < 0) | (numbers >= len(self.own)), len(self.own))


LARGEST_LOGIT = 1e30
"""Extreme penalties stop here, so that differences of logits stay finite."""


@dataclass(frozen=True, slots=True)
class Adjustments:
    """Each row's penalties and biases, which apply in this order. All are `[rows]`, except where noted."""

    table: Tensor
    """float32 `[vectors, vocabulary]`. `seen`, `counts` and `biases` are int32 indices of its vectors, or -1."""
    drafts: Tensor
    """int32 `[rows, most]`, padded with -1: tokens that count once more than `seen` and `counts` say."""
    seen: Tensor
    repetition: Tensor
    """Divides the logit of a token that was seen, or multiplies it if it is negative."""
    counts: Tensor
    frequency: Tensor
    divisors: Tensor
    presence: Tensor
    """A token that was counted loses `frequency * (count / divisor) + presence`, worked out in float64."""
    biases: Tensor


FILTERS = ("top_k", "top_p", "min_p", "typical_p")
"""In the order in which they apply. Each has this name in `pb.Sampling` and in the kernels."""


@dataclass(frozen=True, slots=True)
class SamplingRows:
    """How each row picks its token. All are `[rows]`, except where noted."""

    temperature: Tensor
    """float32. 0 takes the best token, and ignores the filters and the noise."""
    filters: dict[str, Tensor]
    """float32, for each of FILTERS; 0 is off."""
    keys: Tensor
    """int32 `[rows, 2]`: the bits that select the row's noise; see `reference_sampling.gumbel`."""
    allowed: Tensor | None = None
    """int32 `[rows, ceil(vocabulary / 32)]`: token `t` may be chosen if bit `t % 32` of word `t // 32` is set."""


class Ops(SparseOps, StreamOps, Protocol):
    name: str
    instruction_set: str
    device: torch.device
    dtype: torch.dtype
    """The type of unquantized weights."""
    activation_dtype: torch.dtype
    block_size: int
    """Tokens in a cache block. Slot `s` is position `s % block_size` of block `s // block_size`."""
    reproducible: bool
    """Whether an output's bits depend neither on the other rows of a step nor on the other outputs of its matrix."""

    def pack(self, weight: Weight, into: Packed | None = None) -> Packed:
        """Convert a weight to the back end's layout. No reference to `weight` is kept if it was copied.

        `into` is an earlier result, which the caller gives up. If the weight packs to the same layout, it overwrites
        those buffers and `into` itself is returned, so captured steps read the new values.
        """

    def linear(self, x: Tensor, weight: Packed, activation: Activation | None = None) -> Tensor:
        """`x @ weight.T + bias`. With an activation, the same bits as `activate` on that.

        `weight` may be a list of matrices, whose outputs lie end to end.
        """

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def add(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
        """`x + y`, or with `gate`, `[rows, 1]`, `x + y * sigmoid(gate)`."""

    def pack_experts(self, weights: Iterable[Weight], into: Stack | None = None) -> Stack:
        """`pack` for matrices of one shape."""

    def route(self, logits: Tensor, routing: Routing, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's experts and their float32 weights, both `[rows, active]`.

        Best first, and the lower number first among equals. A row gets distinct experts whatever it holds.
        With `routing.by_token`, it gets those of its entry in `token_ids`, in their order.
        """

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        up: Stack | tuple[Stack, Stack],
        down: Stack,
        activation: Activation,
        lora: ExpertLora | None = None,
        gather: Gather | None = None,
        split: ExpertSplit | None = None,
    ) -> Tensor:
        """Return each row's weighted sum of `down[e](activation(up[e](row)))` over its experts `e`.

        `up` may be two stacks, of the gates and of the up projections, which then need not have one format.
        With `gather`, `up` makes only this rank's columns of the activations, and `down` reads all of them.

        With `split`, a reproducible back end exchanges the experts' outputs among the ranks, and sums `split.columns`
        in the order of one rank. Any other returns the sum over this rank's experts, for an all-reduce.
        """

    def linear_by_head(
        self, x: Tensor, stack: Stack, lora: LoraBank | None = None, slots: Tensor | None = None
    ) -> Tensor:
        """Split each row into heads, and multiply head `h` by matrix `h`. The bank is as in `ExpertLora`.

        If a head is wider than its matrix's inputs, its leading columns are copied in front of the product.
        """

    def gate(self, x: Tensor, gate: Tensor, function: GateFunction) -> Tensor:
        """`x * function(gate)`, or with None `x * gate`. `gate` may be one row, broadcast with stride 0."""

    def allocate_lora(self, slots: int, rank: int, widths: Sequence[int]) -> list[Tensor]:
        """Make room for the halves of `LoraBank`s: `[slots, rank, width]` for each width, in the order of their use.

        On the host, slots and ranks that are never written take no memory.
        """

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        """Add `scale * (x[r] @ down.T @ up)` of adapter `slots[r]` to each row of `out`, in place.

        If the slot has an affine map, the row then becomes `out + out * affine[slot, 0] + affine[slot, 1]`.
        """

    def embed(
        self, ids: Tensor, weight: Packed, scale: float = 1.0, add: Tensor | None = None, share: range | None = None
    ) -> Tensor:
        """`weight[ids] * scale + add`. An id outside the matrix selects zeros.

        With `share`, the matrix begins at id `share.start`. Ids outside `share` are other ranks', and their results
        are zeros, without `add`.
        """

    def gather(self, x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        """Return every rank's `x` side by side, where rank `r` has `widths[r]` columns. This is a collective."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum."""

    def allocate_cache(self, blocks: int, heads: Heads, dtype: torch.dtype) -> Cache:
        """Make room for one layer. On the host, no page is touched before a slot in it is written.

        Slots past a sequence's length may hold anything, NaN included, and must not affect `attend`.
        """

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: Cache
    ) -> Tensor:
        """Split rows of `[queries | keys | values]`, write keys and values to their slots, and return the queries.

        `heads.query` may be 0, to store only, and `heads.kv` may be, to store nothing. `qkv` may be overwritten.
        """

    def store_latents(
        self, keys: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: Cache
    ) -> None:
        """Fill a latent cache. `key_norm` is for the latent columns; the rest rotate. `keys` may be overwritten."""

    def attend(self, queries: Tensor, heads: Heads, scores: Scores, layout: Layout, cache: Cache) -> Tensor:
        """Map `[rows, query heads * width]` to `[rows, query heads * value width]`."""

    def allocate_states(self, blocks: int, width: int) -> Tensor:
        """Make room for one recurrent layer: float32 `[blocks, width]`, untouched on the host until it is written."""

    def block_views(self, cache: Cache | Tensor) -> list[Tensor]:
        """Return the memory of a cache or of states as `[blocks, n]` tensors. Copying a row of each copies a block."""

    def discard(self, cache: Cache | Tensor, blocks: range) -> None:
        """Let the host have back the memory of some blocks of a cache or of states. They may then hold anything."""

    def convolve(self, x: Tensor, convolution: Convolution, layout: StateLayout, rings: Tensor) -> Tensor:
        """Map `[rows, channels]` to the same shape. A row of `rings` has the inputs of the taps and of any drafts."""

    def scan(
        self, x: Tensor, gates: Tensor, rule: Recurrence, layout: StateLayout, rings: Tensor, states: Tensor
    ) -> Tensor:
        """Map `[rows, rule.inputs]` and `[rows, rule.gates]` to `[rows, heads * value_width]`.

        `rings` and `states` are columns of one `allocate_states`, with room for the drafts and for `rule.state_size`.
        """

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        """Apply penalties and biases to float32 logits, in place. A logit that changes stays within LARGEST_LOGIT."""

    def sample(self, logits: Tensor, choice: SamplingRows) -> Tensor:
        """Pick a token for each row of float32 logits: int32 `[rows]`. The lower id wins a tie.

        `logits` is overwritten by the distribution that was sampled: its softmax is that distribution, and
        removed tokens are -inf. Every row must allow a token whose logit is finite.
        """

    def score(self, logits: Tensor, ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logprobs of `ids`, `[rows]`, and the `top_n` best ids and their logprobs, `[rows, top_n]`.

        Best first, and the lower id first among equals. A token has the same logprob in both places. Where fewer
        than `top_n` tokens are possible, the remaining logprobs are -inf and their ids mean nothing.
        """

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `run` as a graph, and return a function that replays it on the same memory, without Python.

        `run` calls only these ops, makes views, and on a GPU calls torch without synchronising. Its inputs are
        tensors that outlive the graph and whose contents change between replays. A replay's result is valid
        until the next replay of any graph.
        """

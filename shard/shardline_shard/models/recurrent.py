"""Builds this rank's share of a recurrent mixer from a checkpoint's modules. Ranks split the heads, as in attention."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.linear import Part
from shardline_shard.layers.recurrent import Recurrent, RecurrentState, ShortConvolution
from shardline_shard.models.loader import Loader, shifted
from shardline_shard.ops.interface import Norm
from shardline_shard.ops.recurrence import Convolution, Recurrence
from shardline_shard.parallel import HeadShare, split_heads

DEFAULT_DRAFTS = 7
"""Lower than for attention, because every state must buffer the inputs of that many draft tokens."""


def columns(heads: range, width: int, offset: int = 0) -> range:
    return range(offset + heads.start * width, offset + heads.stop * width)


def read_rows(loader: Loader, name: str, spans: Sequence[range]) -> Tensor:
    tensor = loader.checkpoint.read(name)
    return loader.place(torch.cat([tensor[span.start : span.stop] for span in spans]))


def load_convolution(loader: Loader, module: str, channels: Sequence[range], *, silu: bool) -> Convolution:
    taps = read_rows(loader, f"{module}.weight", channels).flatten(1).T.contiguous()
    bias = None
    if f"{module}.bias" in loader.checkpoint:
        bias = read_rows(loader, f"{module}.bias", channels)
    return Convolution(taps, bias, silu)


def require_silu(config: Mapping[str, Any], key: str) -> None:
    if config.get(key, "silu") not in ("silu", "swish"):
        raise LaunchError(f"`{key}` is {config[key]}, but the convolutions of recurrent layers support only silu.")


def state_for(loader: Loader, convolution: Convolution, rule: Recurrence | None) -> RecurrentState:
    drafts = loader.settings.speculate or DEFAULT_DRAFTS  # Predicted outputs are drafted under --speculate 0 too.
    return RecurrentState(convolution, rule, drafts)


def load_short_convolution(loader: Loader, module: str, width: int) -> ShortConvolution:
    share = loader.split_inner(width)
    thirds = [shifted(share, third * width) for third in range(3)]
    projection = loader.linear([Part(f"{module}.in_proj", (3 * width, width), thirds, range(width))])
    convolution = load_convolution(loader, f"{module}.conv", [share], silu=False)
    out = loader.linear([Part(f"{module}.out_proj", (width, width), [range(width)], share)])
    return ShortConvolution(
        loader.ops, loader.group, projection, convolution, out, state_for(loader, convolution, None)
    )


def load_delta_net(loader: Loader, module: str, config: Mapping[str, Any]) -> Recurrent:
    require_silu(config, "hidden_act")
    width = config["hidden_size"]
    key_width, value_width = config["linear_key_head_dim"], config["linear_value_head_dim"]
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    share = split_heads(heads, key_heads, loader.group.size)[loader.group.rank]
    keys, values = key_heads * key_width, heads * value_width
    own_keys, own_values = columns(share.kv, key_width), columns(share.query, value_width)
    channels = [own_keys, shifted(own_keys, keys), shifted(own_values, 2 * keys)]

    def part(name: str, outputs: int, spans: Sequence[range], exact: bool = False) -> Part:
        return Part(f"{module}.{name}", (outputs, width), spans, range(width), exact=exact)

    if f"{module}.in_proj_ba.weight" in loader.checkpoint:
        spans, gate_spans = qwen3_next_rows(share, heads // key_heads, key_width, value_width)
        projection = [part("in_proj_qkvz", 2 * keys + 2 * values, spans)]
        gates = [part("in_proj_ba", 2 * heads, gate_spans, exact=True)]
    else:
        projection = [part("in_proj_qkv", 2 * keys + values, channels), part("in_proj_z", values, [own_values])]
        gates = [part(name, heads, [share.query], exact=True) for name in ("in_proj_a", "in_proj_b")]

    rates, step_bias = (read_rows(loader, f"{module}.{name}", [share.query]) for name in ("A_log", "dt_bias"))
    rule = Recurrence(len(share.kv), len(share.query), key_width, value_width, rates.exp(), step_bias, skip=None)
    convolution = load_convolution(loader, f"{module}.conv1d", channels, silu=True)
    return Recurrent(
        ops=loader.ops,
        group=loader.group,
        projection=loader.linear(projection),
        gates=loader.linear(gates),
        convolution=convolution,
        rule=rule,
        norm=loader.norm(f"{module}.norm", config["rms_norm_eps"]),
        gain=None,
        columns=slice(None),
        out=loader.linear([Part(f"{module}.out_proj", (width, values), [range(width)], own_values)]),
        cache_spec=state_for(loader, convolution, rule),
    )


def qwen3_next_rows(share: HeadShare, group: int, key_width: int, value_width: int) -> tuple[list[range], list[range]]:
    """Return this rank's rows of `in_proj_qkvz` as `[q | k | v | z]`, and of `in_proj_ba` as `[a | b]`.

    Both matrices are stored by key head. Each key head has its q and k, then the v and z (or the b and a) of its
    `group` value heads.
    """
    v_offset = 2 * key_width
    z_offset = v_offset + group * value_width
    stride = z_offset + group * value_width
    q = [shifted(range(key_width), key_head * stride) for key_head in share.kv]
    k = [shifted(rows, key_width) for rows in q]
    v, z, a, b = [], [], [], []
    for head in share.query:
        key_head, index = divmod(head, group)
        rows = shifted(range(value_width), key_head * stride + index * value_width)
        v.append(shifted(rows, v_offset))
        z.append(shifted(rows, z_offset))
        gate_row = shifted(range(1), 2 * group * key_head + index)
        b.append(gate_row)
        a.append(shifted(gate_row, group))
    return q + k + v + z, a + b


def load_mamba2(loader: Loader, module: str, config: Mapping[str, Any]) -> Recurrent:
    """Mamba-2's C is the query, B the key and x the value. Its groups are key heads."""
    require_silu(config, "mamba_hidden_act")
    width, key_width, value_width = config["hidden_size"], config["ssm_state_size"], config["mamba_head_dim"]
    groups, heads = config["n_groups"], config["mamba_num_heads"]
    share = split_heads(heads, groups, loader.group.size)[loader.group.rank]
    own_heads = columns(share.kv, heads // groups)  # a group has one norm, so a rank runs all its heads
    keys, values = groups * key_width, heads * value_width
    own_keys, own_values = columns(share.kv, key_width), columns(own_heads, value_width)
    channels = [shifted(own_keys, values + keys), shifted(own_keys, values), own_values]

    def in_proj(spans: Sequence[range], exact: bool = False) -> Part:
        """Its rows are `[z | x | B | C | dt]`."""
        return Part(f"{module}.in_proj", (2 * values + 2 * keys + heads, width), spans, range(width), exact=exact)

    rates, step_bias, skip = (read_rows(loader, f"{module}.{name}", [own_heads]) for name in ("A_log", "dt_bias", "D"))
    limits = config["time_step_limit"]
    rule = Recurrence(len(share.kv), len(own_heads), key_width, value_width, rates.exp(), step_bias, skip, limits)
    convolution = load_convolution(loader, f"{module}.conv1d", channels, silu=True)
    out_columns = columns(share.query, value_width)
    return Recurrent(
        ops=loader.ops,
        group=loader.group,
        projection=loader.linear([in_proj([*(shifted(span, values) for span in channels), own_values])]),
        gates=loader.linear([in_proj([shifted(own_heads, 2 * values + 2 * keys)], exact=True)]),
        convolution=convolution,
        rule=rule,
        norm=Norm(loader.place(torch.ones(values // groups)), config["layer_norm_epsilon"]),
        gain=read_rows(loader, f"{module}.norm.weight", [own_values])[None].to(loader.ops.activation_dtype),
        columns=slice(out_columns.start - own_values.start, out_columns.stop - own_values.start),
        out=loader.linear([Part(f"{module}.out_proj", (width, values), [range(width)], out_columns)]),
        cache_spec=state_for(loader, convolution, rule),
    )

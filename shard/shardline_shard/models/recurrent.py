"""Builds this rank's share of a recurrent mixer from a checkpoint's modules. Ranks split the heads, as in attention."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.linear import OutputProjection, Part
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


def read_rates(loader: Loader, module: str, heads: range) -> Tensor:
    """All heads' are computed, since torch may round an element differently at another place in a tensor."""
    rates = loader.place(loader.checkpoint.read(f"{module}.A_log")).exp()
    return rates[heads.start : heads.stop].clone()


def load_convolution(loader: Loader, module: str, channels: Sequence[range], *, silu: bool) -> Convolution:
    taps = read_rows(loader, f"{module}.weight", channels).flatten(1).T.contiguous()
    bias = None
    if f"{module}.bias" in loader.checkpoint:
        bias = read_rows(loader, f"{module}.bias", channels)
    return Convolution(taps, bias, silu)


def require_silu(config: Mapping[str, Any], key: str) -> None:
    if config.get(key, "silu") not in ("silu", "swish"):
        raise LaunchError(f"`{key}` is {config[key]}, but the convolutions of recurrent layers support only silu.")


def state_for(loader: Loader, convolution: Convolution | None, rule: Recurrence | None) -> RecurrentState:
    drafts = loader.settings.speculate or DEFAULT_DRAFTS  # Predicted outputs are drafted under --speculate 0 too.
    return RecurrentState(convolution, rule, drafts)


def load_out_proj(loader: Loader, module: str, shape: tuple[int, int], shares: Sequence[range]) -> OutputProjection:
    part = Part(f"{module}.out_proj", shape, [range(shape[0])], shares[loader.group.rank])
    return loader.output_projection(part, shares)


def load_short_convolution(loader: Loader, module: str, width: int) -> ShortConvolution:
    shares = loader.shares(width)
    share = shares[loader.group.rank]
    thirds = [shifted(share, third * width) for third in range(3)]
    projection = loader.linear([Part(f"{module}.in_proj", (3 * width, width), thirds, range(width))])
    convolution = load_convolution(loader, f"{module}.conv", [share], silu=False)
    out = load_out_proj(loader, module, (width, width), shares)
    return ShortConvolution(loader.ops, projection, convolution, out, state_for(loader, convolution, None))


def load_delta_net(loader: Loader, module: str, config: Mapping[str, Any]) -> Recurrent:
    require_silu(config, "hidden_act")
    width = config["hidden_size"]
    key_width, value_width = config["linear_key_head_dim"], config["linear_value_head_dim"]
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    shares = split_heads(heads, key_heads, loader.group.size)
    share = shares[loader.group.rank]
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

    rates, step_bias = read_rates(loader, module, share.query), read_rows(loader, f"{module}.dt_bias", [share.query])
    rule = Recurrence(len(share.kv), len(share.query), key_width, value_width, rates, step_bias, skip=None)
    convolution = load_convolution(loader, f"{module}.conv1d", channels, silu=True)
    return Recurrent(
        ops=loader.ops,
        projection=loader.linear(projection),
        gates=loader.linear(gates),
        convolution=convolution,
        rule=rule,
        norm=loader.norm(f"{module}.norm", config["rms_norm_eps"]),
        gain=None,
        columns=slice(None),
        out=load_out_proj(loader, module, (width, values), [columns(each.query, value_width) for each in shares]),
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
    shares = split_heads(heads, groups, loader.group.size)
    share = shares[loader.group.rank]
    own_heads = columns(share.kv, heads // groups)  # a group has one norm, so a rank runs all its heads
    keys, values = groups * key_width, heads * value_width
    own_keys, own_values = columns(share.kv, key_width), columns(own_heads, value_width)
    channels = [shifted(own_keys, values + keys), shifted(own_keys, values), own_values]

    # The rows of `in_proj` are `[z | x | B | C | dt]`, and `dt` becomes a matrix of its own.
    dt_rows = shifted(range(heads), 2 * values + 2 * keys)
    spans, shape = [*(shifted(span, values) for span in channels), own_values], (dt_rows.stop, width)
    projection = Part(f"{module}.in_proj", shape, spans, range(width), unsharded_outputs=[range(dt_rows.start)])
    gates = replace(projection, outputs=[shifted(own_heads, dt_rows.start)], unsharded_outputs=[dt_rows], exact=True)

    rates = read_rates(loader, module, own_heads)
    step_bias, skip = (read_rows(loader, f"{module}.{name}", [own_heads]) for name in ("dt_bias", "D"))
    limits = config["time_step_limit"]
    rule = Recurrence(len(share.kv), len(own_heads), key_width, value_width, rates, step_bias, skip, limits)
    convolution = load_convolution(loader, f"{module}.conv1d", channels, silu=True)
    out_shares = [columns(each.query, value_width) for each in shares]
    out_columns = out_shares[loader.group.rank]
    return Recurrent(
        ops=loader.ops,
        projection=loader.linear([projection]),
        gates=loader.linear([gates]),
        convolution=convolution,
        rule=rule,
        norm=Norm(loader.place(torch.ones(values // groups)), config["layer_norm_epsilon"]),
        gain=read_rows(loader, f"{module}.norm.weight", [own_values])[None].to(loader.ops.activation_dtype),
        columns=slice(out_columns.start - own_values.start, out_columns.stop - own_values.start),
        out=load_out_proj(loader, module, (width, values), out_shares),
        cache_spec=state_for(loader, convolution, rule),
    )

"""Our convolution and scan, in place of the functions by which transformers' recurrent layers mix tokens.

Every family has its own copy of these functions, under the same names. All else in a layer, such as its projections,
gates and norms, stays the family's code.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from shardline_shard.layers.recurrent import RecurrentState
from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.hf.internals import (
    CONVOLUTION,
    DELTA_RULES,
    MAMBA2_SCAN,
    called_functions,
    replace_functions,
)
from shardline_shard.models.hf.paged_context import ForwardContext
from shardline_shard.models.loader import Loader
from shardline_shard.models.recurrent import state_for
from shardline_shard.ops.recurrence import Convolution, Recurrence


def has_known_scan(network: Any) -> bool:
    scans = {MAMBA2_SCAN, *DELTA_RULES}
    return any(scans & called_functions(module) for module in network.modules())


def use_paged_mixers(model: Any, loader: Loader, context: ForwardContext) -> None:
    mixers = Mixers(loader, context)
    functions: dict[str, Callable[..., Any]] = {CONVOLUTION: mixers.convolve, MAMBA2_SCAN: mixers.mamba2}
    functions |= dict.fromkeys(DELTA_RULES, mixers.delta_rule)
    for module in model.modules():
        if functions.keys() & called_functions(module):
            replace_functions(module, functions)


class Mixers:
    """The methods have the signatures of the functions that they replace. Each call has a state of its own."""

    def __init__(self, loader: Loader, context: ForwardContext) -> None:
        self._loader, self._context, self._ops = loader, context, loader.ops
        self._convolution_of = cache(read_convolution)
        self._mamba2_rule_of = cache(read_mamba2_rule)

    def convolve(
        self, conv1d: Any, hidden_states: Tensor, cache: Any, layer_idx: int, activation: str | None = None, **_: Any
    ) -> Tensor:
        """`hidden_states` and the result are `[1, channels, rows]`."""
        convolution = self._convolution_of(conv1d, silu=activation in ("silu", "swish"))
        _states, _scan_rings, rings = self._next_state(convolution, None)
        assert self._context.batch.states is not None
        rows = self._as_rows(hidden_states.transpose(1, 2))
        mixed = self._ops.convolve(rows, convolution, self._context.batch.states, rings)
        if activation is not None and not convolution.silu:
            mixed = ACT2FN[activation](mixed)
        return mixed.T[None].to(hidden_states.dtype)

    def mamba2(
        self, module: Any, hidden_states: Tensor, keys: Tensor, queries: Tensor, dt: Tensor, cache: Any, **_: Any
    ) -> Tensor:
        """Mamba 2's B is the key and its C the query. All tensors are `[1, rows, columns]`."""
        mixed = self._scan(self._mamba2_rule_of(module), [queries, keys, hidden_states], self._as_rows(dt))
        return mixed[None].to(hidden_states.dtype)

    def delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Tensors are `[1, rows, heads, width]`. `beta` lacks the width, and so does `g` if a head has one decay."""
        if not use_qk_l2norm_in_kernel:
            raise NotPagedError("its delta rule does not normalize its queries and keys")
        key_heads, key_width = key.shape[2:]
        heads, value_width = value.shape[2:]
        decays = g.shape[2:].numel() // heads
        rule = Recurrence(key_heads, heads, key_width, value_width, None, None, skip=None, given_decays=decays)
        gates = torch.cat([g[0].flatten(1).float(), beta[0].float()], dim=1)
        mixed = self._scan(rule, [query, key, value], gates)
        return mixed.view(value.shape).to(query.dtype), None

    def _scan(self, rule: Recurrence, inputs: list[Tensor], gates: Tensor) -> Tensor:
        states, scan_rings, _rings = self._next_state(None, rule)
        assert self._context.batch.states is not None
        rows = self._as_rows(torch.cat([part.flatten(2) for part in inputs], dim=2))
        return self._ops.scan(rows, gates, rule, self._context.batch.states, scan_rings, states)

    def _next_state(self, convolution: Convolution | None, rule: Recurrence | None) -> list[Tensor]:
        spec, layer_cache = self._context.next_cache(lambda: state_for(self._loader, convolution, rule))
        assert isinstance(spec, RecurrentState)
        return spec.split(layer_cache)

    def _as_rows(self, states: Tensor) -> Tensor:
        """Map `[1, rows, columns]` to what the kernels take."""
        if states.shape[:2] != (1, len(self._context.batch.token_ids)):
            raise NotPagedError("a recurrent layer of it does not have one row for each token")
        return states[0].to(self._ops.activation_dtype).contiguous()


def read_convolution(conv1d: Any, silu: bool) -> Convolution:
    taps = conv1d.weight.flatten(1).T.float().contiguous()
    bias = None if conv1d.bias is None else conv1d.bias.float()
    return Convolution(taps, bias, silu)


def read_mamba2_rule(module: Any) -> Recurrence:
    least_step, most_step = module.time_step_limit
    return Recurrence(
        key_heads=module.n_groups,
        heads=module.num_heads,
        key_width=module.ssm_state_size,
        value_width=module.head_dim,
        rates=module.A_log.float().exp(),
        step_bias=module.dt_bias.float(),
        skip=module.D.float(),
        step_limits=(least_step, most_step),
    )

"""Prompts of recurrent layers through flash-linear-attention's kernels, in the interpreter."""

import inspect

import pytest
import torch

from tests.shard.ops.cuda_interpreter import interpreted_ops, strict_interpreter

# isort: split
from shardline_shard.ops.cuda import fla
from shardline_shard.ops.recurrence import Recurrence, StateLayout
from tests.shard.ops import checks
from tests.shard.ops.cuda_cases import F16
from tests.shard.ops.recurrent_checks import StepRows, check_recurrence

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def launches():
    with strict_interpreter() as launches:
        yield launches


def count(launches, kernel):
    return sum(name == kernel for name, *_ in launches)


def test_outputs_and_the_state_are_those_of_transformers(launches):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    ops, rows, width = interpreted_ops(F16), 150, 32
    inputs = checks.Inputs(ops, seed=0)
    rule = Recurrence(1, 1, width, width, rates=None, step_bias=None, skip=None, given_decays=1)
    x = inputs.activations(rows, rule.inputs)
    gates = torch.cat([-inputs.floats(rows, 1).abs() / 50, inputs.floats(rows, 1).sigmoid()], dim=1)
    memory = inputs.floats(1, rule.state_size + rule.inputs + rule.gates, scale=0.3)
    states, rings = memory.tensor_split([rule.state_size], dim=1)
    expected, final = inspect.unwrap(torch_chunk_gated_delta_rule)(
        *x.float().view(1, rows, 3, width).split(1, dim=2),
        g=gates[None, :, :1],
        beta=gates[None, :, 1:],
        initial_state=states.view(1, 1, width, width).clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    layout = StateLayout(*map(inputs.indices, ([0, rows], [9 + rows], [0], [9], [9 + rows])))

    out = ops.scan(x, gates, rule, layout, rings, states)

    assert count(launches, "chunk_fwd_kernel_o") == 1
    torch.testing.assert_close(out.float(), expected.view(rows, width), rtol=0, atol=1e-3)
    torch.testing.assert_close(states.view(final.shape), final, rtol=0, atol=3e-3)


def test_a_sequence_with_drafts_to_replay_is_walked(launches):
    steps = ((StepRows(1, 2, 2),), (StepRows(64, 0, 0),), (StepRows(1, 0, 0),))
    checks.compare(interpreted_ops(F16), lambda inputs: check_recurrence(inputs, (1, 1, 16, 8), True, 0, steps))
    assert count(launches, "plan_kernel") == 1


@pytest.mark.parametrize("use", [{"reproducible": True}, {"capability": 75}, {"installed": False}], ids=str)
def test_rows_are_walked_where_chunks_cannot_be_had(launches, monkeypatch, use):
    use = dict(use)
    if not use.pop("installed", True):
        monkeypatch.setattr(fla, "load_stages", lambda: None)
    steps = ((StepRows(64, 0, 0),),)
    check_recurrence(checks.Inputs(interpreted_ops(F16, **use), seed=0), (1, 1, 16, 8), False, 0, steps)
    assert (count(launches, "scan_kernel"), count(launches, "plan_kernel")) == (1, 0)

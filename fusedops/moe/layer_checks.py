"""The argument checks and FLOP counts that the forms of the MoE layer share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedops.activation.reference import GATES
from fusedops.gemm.formats.base import PackedWeight
from fusedops.moe.call import MoeCall, MoeGrads
from fusedops.moe.configs import MAX_EXPERTS, MAX_ROWS
from fusedops.runtime.checks import (
    FLOATS,
    INDICES,
    check_choice,
    check_dtype,
    check_range,
    check_shape,
)


def check_layer_shapes(x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall) -> None:
    """The checks that hold for quantized experts too. Of the weights, it reads only the shapes."""
    check_shape("x", x, T=None, H=None)
    num_tokens, hidden = x.shape
    check_shape("w_down", w_down, E=None, H=hidden, I=None)
    num_experts, _, width = w_down.shape
    check_range("w_down's last dimension I", width, 1)
    check_shape("w_gate_up", w_gate_up, E=num_experts, twice_I=2 * width, H=hidden)
    check_dtype("x", x, FLOATS)
    check_range("the number of experts", num_experts, 0, MAX_EXPERTS)
    check_shape("ids", call.ids, T=num_tokens, k=None)
    check_dtype("ids", call.ids, INDICES)
    check_range("ids' last dimension k", call.ids.shape[1], 0, MAX_EXPERTS)
    check_range("the number of assignments T k", call.ids.numel(), 0, MAX_ROWS)
    check_shape("weights", call.weights, T=num_tokens, k=call.ids.shape[1])
    check_dtype("weights", call.weights, FLOATS)
    check_choice("activation", call.activation, GATES)
    if call.gate_up_bias is not None:
        check_shape("gate_up_bias", call.gate_up_bias, E=num_experts, twice_I=2 * width)
        check_dtype("gate_up_bias", call.gate_up_bias, FLOATS)
    if call.down_bias is not None:
        check_shape("down_bias", call.down_bias, E=num_experts, H=hidden)
        check_dtype("down_bias", call.down_bias, FLOATS)


def check_float_layer(x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall) -> None:
    check_layer_shapes(x, w_gate_up, w_down, call)
    check_dtype("w_gate_up", w_gate_up, (x.dtype,))
    check_dtype("w_down", w_down, (x.dtype,))


def projection_flops(w_down: Tensor | PackedWeight, call: MoeCall) -> int:
    """The FLOPs of one of an expert's three projections, with no assignment skipped."""
    _, hidden, width = w_down.shape
    return 2 * call.ids.numel() * hidden * width


def backward_flops(w_down: Tensor | PackedWeight, call: MoeCall, needed: Sequence[bool]) -> int:
    needs = MoeGrads(*needed[: len(MoeGrads._fields)])
    return (1 + 2 * needs.x + 2 * needs.w_gate_up + needs.w_down) * projection_flops(w_down, call)

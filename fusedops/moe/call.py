"""The arguments and results of the MoE ops, by name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Router(NamedTuple):
    """`route`'s options."""

    top_k: int
    scoring: str
    renormalize: bool
    bias: Tensor | None
    num_groups: int
    top_groups: int
    scale: float


class MoeCall(NamedTuple):
    """`fused_moe`'s arguments, except for x and the experts' weights, which may be quantized."""

    weights: Tensor  # [T, k], the routing weights
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    ids: Tensor  # [T, k]
    activation: str
    interleaved: bool


class ExpertLora(NamedTuple):
    """The factors A [E, r, K] and B [E, N, r] of each projection's adapter, if it has one."""

    gate_up_a: Tensor | None
    gate_up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None


NO_LORA = ExpertLora(None, None, None, None)


class ActBits(NamedTuple):
    """The width of each quantized GEMM's activations."""

    gate_up_bits: int
    down_bits: int


class SortedAssignments(NamedTuple):
    """An assignment is one token's choice of one expert, and its row is its place once sorted."""

    offsets: Tensor  # [E], the row at which each expert ends
    assignment_of_row: Tensor  # [T k], unset past the last offset
    row_of_assignment: Tensor  # [T k], -1 for a skipped assignment


class MoeResult(NamedTuple):
    """The layer's output, and what backward needs."""

    y: Tensor
    pre_activation: Tensor  # [T k, 2I] by row, or empty if it was not asked for
    offsets: Tensor
    assignment_of_row: Tensor
    row_of_assignment: Tensor

    @property
    def assignments(self) -> SortedAssignments:
        return SortedAssignments(self.offsets, self.assignment_of_row, self.row_of_assignment)


class MoeGrads(NamedTuple):
    """Backward's results, which are empty where they aren't needed. It also names `needed`."""

    x: Any
    w_gate_up: Any
    w_down: Any
    weights: Any
    gate_up_bias: Any
    down_bias: Any


class LoraGrads(NamedTuple):
    """`MoeGrads`, and then the gradients of `ExpertLora`."""

    x: Any
    w_gate_up: Any
    w_down: Any
    weights: Any
    gate_up_bias: Any
    down_bias: Any
    gate_up_a: Any = False
    gate_up_b: Any = False
    down_a: Any = False
    down_b: Any = False

    def without_lora(self) -> MoeGrads:
        return MoeGrads(*self[: len(MoeGrads._fields)])


def empty_result(x: Tensor, w_gate_up: Any, call: MoeCall, for_backward: bool) -> MoeResult:
    (num_experts, gate_up_size, _), assignments = w_gate_up.shape, call.ids.numel()
    indices = (
        x.new_empty(size, dtype=torch.int32) for size in (num_experts, assignments, assignments)
    )
    pre_activation = x.new_empty(assignments if for_backward else 0, gate_up_size)
    return MoeResult(x.new_empty(x.shape), pre_activation, *indices)


def empty_lora_grads(
    x: Tensor, w_gate_up: Any, w_down: Any, call: MoeCall, lora: ExpertLora, needed: Sequence[bool]
) -> LoraGrads:
    inputs = x, w_gate_up, w_down, call.weights, call.gate_up_bias, call.down_bias, *lora
    return LoraGrads._make(
        tensor.new_empty(tensor.shape) if tensor is not None and is_needed else x.new_empty(0)
        for tensor, is_needed in zip(inputs, LoraGrads(*needed), strict=True)
    )


def empty_grads(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, needed: Sequence[bool]
) -> MoeGrads:
    return empty_lora_grads(x, w_gate_up, w_down, call, NO_LORA, needed).without_lora()


def is_transposed(w: Tensor) -> bool:
    """Whether [E, N, K] is stored N-major. Its gradient must be too, or autograd would copy it."""
    return w.stride(1) == 1 and w.stride(2) != 1

"""The expert layer as four launches: sort, gate and up, down, combine."""

from torch import Tensor

from fusedops.moe.kernels.combine import combine
from fusedops.moe.kernels.gate_up import gate_up
from fusedops.moe.kernels.grouped_gemm import grouped_gemm
from fusedops.moe.kernels.sort import sort_slots


def fused_moe(x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    if ids.numel() == 0 or w_down.numel() == 0:
        return x.new_zeros(x.shape)
    slots = sort_slots(ids, num_experts=w_down.shape[0])
    hidden = gate_up(x, w_gate_up, slots, top_k=ids.shape[1])
    expert_out = grouped_gemm(hidden, w_down, slots.offsets, zero_tail=False)
    return combine(expert_out, slots.row_of_slot, weights)

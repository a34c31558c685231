"""The MoE family's ops, gathered from the modules that define them."""

from fusedops.moe.grouped_ops import grouped_gemm
from fusedops.moe.layer_ops import fused_moe
from fusedops.moe.parallel.ops import ExpertCommunicator, expert_parallel_moe
from fusedops.moe.route_ops import route

__all__ = ["ExpertCommunicator", "expert_parallel_moe", "fused_moe", "grouped_gemm", "route"]

"""What the expert family offers. Each module named here holds one op and its backward."""

from fusedops.moe.grouped_ops import grouped_gemm
from fusedops.moe.layer_ops import fused_moe
from fusedops.moe.route_ops import route

__all__ = ["fused_moe", "grouped_gemm", "route"]

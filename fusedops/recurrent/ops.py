"""The public functions of linear attention."""

from fusedops.recurrent.conv_ops import causal_conv1d, causal_conv1d_decode
from fusedops.recurrent.delta_ops import gated_delta_rule, gated_delta_rule_decode
from fusedops.recurrent.norm_ops import gated_rms_norm

__all__ = [
    "causal_conv1d",
    "causal_conv1d_decode",
    "gated_delta_rule",
    "gated_delta_rule_decode",
    "gated_rms_norm",
]

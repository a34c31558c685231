"""The GEMM family's ops, gathered from the modules that define them."""

from fusedops.gemm.activation_ops import norm_quantize, quantize_activation, swiglu_quantize
from fusedops.gemm.gated_ops import gated_linear
from fusedops.gemm.int4 import Int4Weight, pack_int4
from fusedops.gemm.int4_stored import KEYS as STATE_KEYS
from fusedops.gemm.int4_stored import Parts, from_state, nibbles_to_codes, read_layout
from fusedops.gemm.linear_ops import quantized_linear, w4a4_linear
from fusedops.gemm.tensors import QuantizedActivation, QuantizedWeight
from fusedops.gemm.weight_ops import quantize_weight

__all__ = [
    "STATE_KEYS",
    "Int4Weight",
    "Parts",
    "QuantizedActivation",
    "QuantizedWeight",
    "from_state",
    "gated_linear",
    "nibbles_to_codes",
    "norm_quantize",
    "pack_int4",
    "quantize_activation",
    "quantize_weight",
    "quantized_linear",
    "read_layout",
    "swiglu_quantize",
    "w4a4_linear",
]

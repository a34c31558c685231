"""What the 4-bit family offers. Each module named here holds one group of ops."""

from fusedops.gemm.activation_ops import norm_quantize, quantize_activation, swiglu_quantize
from fusedops.gemm.linear_ops import w4a4_linear
from fusedops.gemm.stored import KEYS as STATE_KEYS
from fusedops.gemm.stored import Parts, from_state, nibbles_to_codes, read_layout
from fusedops.gemm.tensors import Int4Weight, QuantizedActivation
from fusedops.gemm.weight_ops import quantize_weight

QuantizedWeight, pack_int4, quantized_linear = Int4Weight, Int4Weight._from_parts, w4a4_linear

__all__ = [
    "STATE_KEYS",
    "Int4Weight",
    "Parts",
    "QuantizedActivation",
    "QuantizedWeight",
    "from_state",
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

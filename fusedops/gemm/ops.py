"""The GEMM family's ops, gathered from the modules that define them."""

from fusedops.gemm.activation_ops import norm_quantize, quantize_activation, swiglu_quantize
from fusedops.gemm.fp8 import fp8_weight
from fusedops.gemm.gated_ops import gated_linear
from fusedops.gemm.int4 import Int4Weight, pack_int4
from fusedops.gemm.int4_stored import KEYS as STATE_KEYS
from fusedops.gemm.int4_stored import Parts, from_state, nibbles_to_codes, read_layout
from fusedops.gemm.joining import can_concatenate, concatenate_weights, select_rows, stack_weights
from fusedops.gemm.linear_ops import quantized_linear, w4a4_linear
from fusedops.gemm.mxfp4 import mxfp4_weight
from fusedops.gemm.nvfp4 import nvfp4_parts, nvfp4_weight
from fusedops.gemm.packing import pack_nibbles, unpack_nibbles
from fusedops.gemm.smoothing import smoothing_scales
from fusedops.gemm.tensors import (
    QuantizedActivation,
    QuantizedWeight,
    has_tensor_cores,
    supported_act_bits,
    with_act_bits,
)
from fusedops.gemm.uint4 import uint4_weight
from fusedops.gemm.weight_ops import quantize_weight

__all__ = [
    "STATE_KEYS",
    "Int4Weight",
    "Parts",
    "QuantizedActivation",
    "QuantizedWeight",
    "can_concatenate",
    "concatenate_weights",
    "fp8_weight",
    "from_state",
    "gated_linear",
    "has_tensor_cores",
    "mxfp4_weight",
    "nibbles_to_codes",
    "norm_quantize",
    "nvfp4_parts",
    "nvfp4_weight",
    "pack_int4",
    "pack_nibbles",
    "quantize_activation",
    "quantize_weight",
    "quantized_linear",
    "read_layout",
    "select_rows",
    "smoothing_scales",
    "stack_weights",
    "supported_act_bits",
    "swiglu_quantize",
    "uint4_weight",
    "unpack_nibbles",
    "w4a4_linear",
    "with_act_bits",
]

"""The GEMM family's ops, gathered from the modules that define them."""

from fusedops.gemm.activation_ops import norm_quantize, quantize_activation, swiglu_quantize
from fusedops.gemm.formats.fp8 import fp8_weight
from fusedops.gemm.formats.frozen import FrozenWeight, weight_from_state
from fusedops.gemm.formats.int4 import Int4Weight, pack_int4
from fusedops.gemm.formats.int4_stored import KEYS as STATE_KEYS
from fusedops.gemm.formats.int4_stored import Parts, from_state, read_layout
from fusedops.gemm.formats.joining import (
    can_concatenate,
    concatenate_weights,
    select_rows,
    stack_weights,
)
from fusedops.gemm.formats.mxfp4 import mxfp4_weight
from fusedops.gemm.formats.nvfp4 import nvfp4_parts, nvfp4_weight
from fusedops.gemm.formats.packing import pack_nibbles, unpack_nibbles
from fusedops.gemm.formats.tensors import (
    QuantizedActivation,
    QuantizedWeight,
    supported_act_bits,
    with_act_bits,
)
from fusedops.gemm.formats.uint4 import uint4_weight
from fusedops.gemm.gated_ops import gated_linear
from fusedops.gemm.linear_ops import has_tensor_cores, quantized_linear, w4a4_linear
from fusedops.gemm.quantize.smoothing import smoothing_scales
from fusedops.gemm.quantize.weights import quantize_weight

__all__ = [
    "STATE_KEYS",
    "FrozenWeight",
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
    "weight_from_state",
    "with_act_bits",
]

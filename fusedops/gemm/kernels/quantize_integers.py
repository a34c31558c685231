"""Smooths, rotates and quantizes activations, one token per program, reading each value once."""


import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.formats.base import PackedInput
from fusedops.gemm.formats.int4 import QuantParams
from fusedops.gemm.kernels.quantize_row import Spec, launch_quantizer, quantize_row, row_features
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.tiles import pdl_wait


@triton.jit
def quantize_activation_kernel(
    outputs: tl.tuple, smoothing: tl.tensor, spec: Spec, x: tl.tuple,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    pointer, row_stride = x
    features = row_features(spec)
    row = pointer + tl.program_id(0).to(tl.int64) * row_stride
    values = tl.load(row + features, features < spec.FEATURES, other=0.0)
    quantize_row(values, outputs, smoothing, spec)


def quantize_activation(x: Tensor, params: QuantParams) -> PackedInput:
    return launch_quantizer(quantize_activation_kernel, x, x.shape[-1], params, (as_matrix(x),))

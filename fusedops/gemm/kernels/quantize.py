"""Smooths, rotates and rounds activations, a token a program, reading each value once."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.kernels.rounding import Spec, launch_quantizer, quantize_row, row_features
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.tiles import join_chain


@triton.jit
def quantize_activation_kernel(
    outputs: tl.tuple, smoothing: tl.tensor, spec: Spec, x: tl.tuple,
    CHAINED: tl.constexpr,
) -> None:
    join_chain(CHAINED)
    pointer, row_stride = x
    features = row_features(spec)
    row = pointer + tl.program_id(0).to(tl.int64) * row_stride
    values = tl.load(row + features, features < spec.FEATURES, other=0.0)
    quantize_row(values, outputs, smoothing, spec)


def quantize_activation(x: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    return launch_quantizer(quantize_activation_kernel, x, x.shape[-1], options, as_matrix(x))

"""Smooths, rotates and quantizes activations for an int4 weight, one token per program.

It runs alone, or in one pass with the add + RMSNorm or the SwiGLU before it, whose result then
never reaches memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import gated
from fusedops.gemm.formats.base import PackedInput
from fusedops.gemm.formats.int4 import QuantParams
from fusedops.gemm.kernels.quantize_row import Spec, launch_quantizer, quantize_row, row_features
from fusedops.runtime.arguments import as_matrix, strided
from fusedops.runtime.tiles import load_vector, pdl_wait


@triton.jit
def quantize_activation_kernel(
    outputs: tl.tuple, smoothing: tl.tensor, spec: Spec, x: tl.tuple, USE_PDL: tl.constexpr
) -> None:
    pdl_wait(USE_PDL)
    pointer, row_stride = x
    features = row_features(spec)
    row = pointer + tl.program_id(0).to(tl.int64) * row_stride
    values = tl.load(row + features, features < spec.FEATURES, other=0.0)
    quantize_row(values, outputs, smoothing, spec)


def quantize_activation(x: Tensor, params: QuantParams) -> PackedInput:
    return launch_quantizer(quantize_activation_kernel, x, x.shape[-1], params, (as_matrix(x),))


@triton.jit
def norm_quantize_kernel(
    outputs: tl.tuple, smoothing: tl.tensor, spec: Spec, x: tl.tuple, residual: tl.tuple | None,
    weight: tl.tuple, new_residual: tl.tensor, eps: tl.tensor, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token, features = tl.program_id(0).to(tl.int64), row_features(spec)
    mask = features < spec.FEATURES
    norm_weight = load_vector(weight, features, mask)
    x_ptr, x_stride = x
    values = tl.load(x_ptr + token * x_stride + features, mask, other=0.0).to(tl.float32)
    if residual is not None:
        residual_ptr, residual_stride = residual
        added = tl.load(residual_ptr + token * residual_stride + features, mask, other=0.0)
        summed = (values + added.to(tl.float32)).to(added.dtype)
        tl.store(new_residual + token * spec.FEATURES + features, summed, mask)
        values = summed.to(tl.float32)
    mean_square = tl.sum(tl.sum(values * values, axis=1)) / spec.FEATURES
    # Rounded as the norm's own output would be, so that fusing changes no code.
    normed = (values * tl.rsqrt(mean_square + eps) * norm_weight).to(x_ptr.dtype.element_ty)
    quantize_row(normed, outputs, smoothing, spec)


def norm_quantize(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, params: QuantParams
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    new_residual = x.new_empty(0) if residual is None else residual.new_empty(x.shape)
    added = None if residual is None else as_matrix(residual)
    inputs = as_matrix(x), added, strided(weight), new_residual, eps
    return *launch_quantizer(norm_quantize_kernel, x, x.shape[-1], params, inputs), new_residual


@triton.jit
def swiglu_quantize_kernel(
    outputs: tl.tuple, smoothing: tl.tensor, spec: Spec, gate_up: tl.tuple, USE_PDL: tl.constexpr
) -> None:
    pdl_wait(USE_PDL)
    pointer, row_stride = gate_up
    features = row_features(spec)
    gates = pointer + tl.program_id(0).to(tl.int64) * row_stride + features
    gate = tl.load(gates, features < spec.FEATURES, other=0.0)
    up = tl.load(gates + spec.FEATURES, features < spec.FEATURES, other=0.0)
    hidden, _, _ = gated(gate.to(tl.float32), up.to(tl.float32), "silu")
    # Rounded as SwiGLU's own output would be, so that fusing changes no code.
    quantize_row(hidden.to(gate.dtype), outputs, smoothing, spec)


def swiglu_quantize(gate_up: Tensor, params: QuantParams) -> PackedInput:
    features, inputs = gate_up.shape[-1] // 2, (as_matrix(gate_up),)
    return launch_quantizer(swiglu_quantize_kernel, gate_up, features, params, inputs)

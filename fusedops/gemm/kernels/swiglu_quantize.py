"""SwiGLU and the quantizer in one pass."""


import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import gated
from fusedops.gemm.formats.base import PackedInput
from fusedops.gemm.formats.int4 import QuantParams
from fusedops.gemm.kernels.quantize_row import Spec, launch_quantizer, quantize_row, row_features
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.tiles import pdl_wait


@triton.jit
def swiglu_quantize_kernel(
    outputs: tl.tuple, smoothing: tl.tensor, spec: Spec, gate_up: tl.tuple,
    USE_PDL: tl.constexpr,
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

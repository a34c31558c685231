"""Add, RMSNorm and the quantizer in one pass: the normed activations never reach memory."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.kernels.rounding import Spec, launch_quantizer, quantize_row, row_features
from fusedops.runtime.arguments import as_matrix, strided
from fusedops.runtime.tiles import join_chain, load_vector


@triton.jit
def norm_quantize_kernel(
    outputs: tl.tuple, smoothing: tl.tensor, spec: Spec, x: tl.tuple, residual: tl.tuple | None,
    weight: tl.tuple, new_residual: tl.tensor, eps: tl.tensor,
    CHAINED: tl.constexpr,
) -> None:
    join_chain(CHAINED)
    token, features = tl.program_id(0).to(tl.int64), row_features(spec)
    mask = features < spec.FEATURES
    gain = load_vector(weight, features, mask)
    values = tl.load(x[0] + token * x[1] + features, mask, other=0.0).to(tl.float32)
    if residual is not None:
        added = tl.load(residual[0] + token * residual[1] + features, mask, other=0.0)
        total = (values + added.to(tl.float32)).to(added.dtype)
        tl.store(new_residual + token * spec.FEATURES + features, total, mask)
        values = total.to(tl.float32)
    mean_square = tl.sum(tl.sum(values * values, axis=1)) / spec.FEATURES
    # Rounded as the norm's own output would be, so that fusing changes no code.
    normed = (values * tl.rsqrt(mean_square + eps) * gain).to(x[0].dtype.element_ty)
    quantize_row(normed, outputs, smoothing, spec)


def norm_quantize(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *options: Any
) -> tuple[Tensor, ...]:
    total = x.new_empty(0) if residual is None else residual.new_empty(x.shape)
    added = None if residual is None else as_matrix(residual)
    args = as_matrix(x), added, strided(weight), total, eps
    return *launch_quantizer(norm_quantize_kernel, x, x.shape[-1], options, *args), total

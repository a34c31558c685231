"""Device code that every kernel with an RMSNorm shares."""

import triton
import triton.language as tl


@triton.jit
def rstd(squares: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The reciprocal of each row's root mean square, as [rows, 1]."""
    return tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / SIZE + eps)

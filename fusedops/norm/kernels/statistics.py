"""Device code for whichever kernel normalises."""

import triton
import triton.language as tl


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Of each row, as a column."""
    return tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / SIZE + eps)

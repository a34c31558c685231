"""Device code for the activations of the convolution and the gated norm."""

import triton
import triton.language as tl

from fusedops.activation.kernels.gating import sigmoid


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """The activation and its slope, precise enough to round to `dtype`."""
    if NAME is None:
        y, slope = x, 1.0
    else:
        cdf = sigmoid(x, dtype != tl.float32)
        if NAME == "silu":
            y, slope = x * cdf, cdf * (1.0 + x * (1.0 - cdf))
        else:
            y, slope = cdf, cdf * (1.0 - cdf)
    return y, slope

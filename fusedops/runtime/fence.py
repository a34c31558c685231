"""The kernel with which `pdl.constant_weights` begins."""

import triton
import triton.language as tl


@triton.jit
def fence_kernel(like: tl.tensor) -> None:
    """Launched without PDL, it keeps later kernels from starting before earlier ones are done."""

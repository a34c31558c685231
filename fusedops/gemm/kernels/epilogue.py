"""Device code that ends a dense GEMM's tile: split-K's reduction, and then the epilogue."""

import triton
import triton.language as tl

from fusedops.runtime.tiles import arrives_last, load_vector


@triton.jit
def epilogue(
    acc: tl.tensor, x_scales: tl.tensor | None, w_scales: tl.tensor, bias: tl.tuple | None,
    y: tl.tensor, offs_m: tl.tensor, offs_n: tl.tensor, M: tl.tensor, N: tl.constexpr,
) -> None:
    """Apply the row scales and the bias, and store. `offs_m` and `offs_n` broadcast to `acc`."""
    mask_m, mask_n = offs_m < M, offs_n < N
    result = acc.to(tl.float32) * tl.load(w_scales + offs_n, mask_n, other=0.0)
    if x_scales is not None:
        result *= tl.load(x_scales + offs_m, mask_m, other=0.0)
    if bias is not None:
        result += load_vector(bias, offs_n, mask_n)
    tl.store(y + offs_m.to(tl.int64) * N + offs_n, result, mask_n & mask_m)


@triton.jit
def add_splits(
    partials: tl.tensor, mask: tl.tensor, N: tl.constexpr, SPLIT_K: tl.constexpr
) -> tl.tensor:
    """Split-K's reduction, in a fixed order, so that it doesn't matter which split came last."""
    AT_ONCE: tl.constexpr = min(SPLIT_K, 128 // mask.shape[1])
    total = tl.zeros(mask.shape, partials.dtype.element_ty)  # [BLOCK_N, BLOCK_M]
    # With a constant bound every split would be loaded at once, and tall tiles would spill.
    for first in range(0, tl.num_programs(1), AT_ONCE):
        for step in tl.static_range(AT_ONCE):
            split = first + step
            total += tl.load(partials + split * N, mask & (split < SPLIT_K), other=0)
    return total


@triton.jit
def finish_tile(
    acc: tl.tensor, x_scales: tl.tensor | None, w_scales: tl.tensor, bias: tl.tuple | None,
    y: tl.tensor, offs_m: tl.tensor, offs_n: tl.tensor, M: tl.tensor, partials: tl.tensor | None,
    counters: tl.tensor | None, N: tl.constexpr, SPLIT_K: tl.constexpr,
) -> None:
    """`acc` is [BLOCK_N, BLOCK_M]. Of a tile's splits, the last to arrive adds them and stores."""
    offs_m, offs_n = offs_m[None, :], offs_n[:, None]
    if SPLIT_K == 1:
        epilogue(acc, x_scales, w_scales, bias, y, offs_m, offs_n, M, N)
    else:
        partials += offs_m.to(tl.int64) * (SPLIT_K * N) + offs_n
        mask = (offs_m < M) & (offs_n < N)
        tl.store(partials + tl.program_id(1) * N, acc, mask)
        if arrives_last(counters + tl.program_id(0), SPLIT_K):
            total = add_splits(partials, mask, N, SPLIT_K)
            epilogue(total, x_scales, w_scales, bias, y, offs_m, offs_n, M, N)

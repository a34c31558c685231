"""The FP8 main loop of Hopper's persistent GEMM, after DeepGEMM's.

A warp group has half of the tile's tokens and all of its channels. The tensor cores' own
accumulator is narrow, so it multiplies one group of 64 tokens by 128 channels, waits, and adds the
product in fp32 while the other warp group has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fusedops.gemm.kernels.sm90_stages import Spec, Stages, scale_row
from fusedops.runtime.rings import buffer_of, release, wait_until_full
from fusedops.runtime.tile_scheduler import Tile

_ACC = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_ALL_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def either_bits(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def add_scaled(
    total: gl.tensor, pending: gl.base_value, x_scales: gl.tensor,
    w_scales: gl.shared_memory_descriptor,
) -> gl.tuple:
    """Wait for a group's product, and add it. Returns the total, and the product's registers.

    In a weight with blocks, 128 channels share a scale, and a result takes one FFMA. A weight holds
    a scale for every channel, and may have been cut or joined anywhere, so the scales are compared
    here, while wgmma runs.
    """
    first = w_scales.slice(0, 1)
    bits = w_scales.load(_ALL_IN_EACH_WARP).to(gl.int32, bitcast=True)
    differences = bits ^ first.load(_ALL_IN_EACH_WARP).to(gl.int32, bitcast=True)
    is_block = gl.reduce(differences, 0, either_bits) == 0
    factors = x_scales * first.load(gl.SliceLayout(1, _ACC))
    product, factors = warpgroup_mma_wait(0, deps=(pending, factors))
    if is_block:
        total = gl.fma(product, factors[:, None], total)
    else:
        columns = w_scales.load(gl.SliceLayout(0, _ACC))[None, :]
        total = gl.fma(product * x_scales[:, None], columns, total)
    return total, product


@gluon.jit
def add_group(
    totals: gl.tuple, product: gl.tensor, x_scales: gl.tensor | None, stages: Stages,
    step: gl.tensor, never: gl.tensor, GROUP: gl.constexpr, HALF: gl.constexpr, spec: Spec,
) -> gl.tuple:
    """Add one group of a K block to each 128 channels' total."""
    FIRST_K: gl.constexpr = GROUP * spec.GROUP_SIZE
    x_tile = buffer_of(stages.x, step).slice(HALF * 64, 64).slice(FIRST_K, spec.GROUP_SIZE, 1)
    sums: gl.tuple = ()
    for side in gl.static_range(len(totals)):
        w_tile = buffer_of(stages.w, step).slice(128 * side, 128).slice(FIRST_K, spec.GROUP_SIZE, 1)
        pending = warpgroup_mma(
            x_tile, w_tile.permute((1, 0)), product, use_acc=never, is_async=True
        )
        if x_scales is None:
            product = warpgroup_mma_wait(0, deps=(pending,))
            total = totals[side] + product
        else:
            w_scales = scale_row(stages, step, GROUP, spec).slice(128 * side, 128)
            total, product = add_scaled(totals[side], pending, x_scales, w_scales)
        sums += (total,)
    return sums, product


@gluon.jit
def fp8_mainloop(
    stages: Stages, first_step: gl.tensor, first_k_block: gl.tensor,
    x_group_scales: gl.tensor | None, tile: Tile, HALF: gl.constexpr, spec: Spec,
) -> gl.tuple:
    """One job's accumulators, a [64, 128] for each 128 channels, before the row scales."""
    GROUPS: gl.constexpr = 128 // spec.GROUP_SIZE  # in a K block
    product = gl.zeros([64, 128], gl.float32, _ACC)
    totals = (product, product) if spec.BLOCK_N == 256 else (product,)
    # With a constant False, ptxas gives each product new registers, and spills.
    never = tile.end_row < 0
    if x_group_scales is not None:
        rows = tile.first_row + HALF * 64 + gl.arange(0, 64, gl.SliceLayout(1, _ACC))
        rows = gl.minimum(rows, tile.end_row - 1).to(gl.int64)
        pointers = x_group_scales + (rows * spec.K_BLOCKS * spec.SPLIT_K + first_k_block) * GROUPS
        next_scales = gl.load(pointers)
    for k_block in range(spec.K_BLOCKS):
        step = first_step + k_block
        wait_until_full(stages.x, step)
        for group in gl.static_range(GROUPS):
            if x_group_scales is None:
                totals, product = add_group(
                    totals, product, None, stages, step, never, group, HALF, spec
                )
            else:
                x_scales = next_scales
                following = gl.minimum(k_block * GROUPS + group + 1, spec.K_BLOCKS * GROUPS - 1)
                next_scales = gl.load(pointers + following)
                totals, product = add_group(
                    totals, product, x_scales, stages, step, never, group, HALF, spec
                )
        release(spec.EMPTY, step)
    return totals

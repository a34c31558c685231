"""The large-M GEMM with integer scales, in Gluon: it unpacks the next weights while wgmma runs.

Triton waits for each int8 wgmma as soon as it has issued it. Here one is always in flight, also
while TMA refills a stage. A stage holds one K block, which is multiplied in two halves.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fusedops.gemm.configs import config_for
from fusedops.gemm.formats.base import PackedInput, PackedWeight
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.epilogue import epilogue
from fusedops.gemm.kernels.int8_mainloop import scale_codes
from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.gluon_names import sync_warps, tma_load
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import swizzle_tile

_STAGES = gl.constexpr(5)  # of 40 KiB each


@gluon.jit
def fill_stage(
    sources: gl.tuple, ring: gl.tuple, k_block: gl.tensor, K_BLOCKS: gl.constexpr
) -> None:
    """Start the loads of one K block, if there is such a block."""
    x, codes, first_m, first_n = sources
    x_tiles, code_tiles, is_full = ring
    stage, exists = k_block % _STAGES, k_block < K_BLOCKS
    barrier = is_full.index(stage)
    mbarrier.expect(barrier, x.block_type.nbytes + codes.block_type.nbytes, pred=exists)
    tma_load(x, [first_m, 128 * k_block], barrier, x_tiles.index(stage), pred=exists)
    tma_load(codes, [first_n, 16 * k_block], barrier, code_tiles.index(stage), pred=exists)


@gluon.jit
def unpack_half(
    words: gl.tensor, scale_words: gl.tensor, GROUP_SIZE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """int8 [BLOCK_N, 64], from the low nibbles of `words` and the low byte of `scale_words`."""
    scales = (scale_words & 255)[:, None]
    if GROUP_SIZE == 32:
        groups = gl.arange(0, 16, gl.SliceLayout(0, words.type.layout))[None, :] // 8
        scales = (scales >> 4 * groups & 15) + 1
    return gl.convert_layout(scale_codes(words, scales), LAYOUT, assert_trivial=True)


@gluon.jit(do_not_specialize=["M"])
def w4a4_hopper_kernel(
    y: gl.tensor, x: tma.tensor_descriptor, codes: tma.tensor_descriptor, x_scales: gl.tensor,
    w_scales: gl.tensor, group_scales: gl.tensor, bias: gl.tuple | None, M: gl.tensor,
    N: gl.constexpr, K_BLOCKS: gl.constexpr, GROUP_SIZE: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, GROUP_M: gl.constexpr,
) -> None:
    """The weights are the left operand, and each warp group has 64 of their rows."""
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 32])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, ACC, 4)
    # A thread holds the words whose bytes it needs in WEIGHTS.
    WORDS: gl.constexpr = gl.DistributedLinearLayout(
        [[8, 0], [0, 4], [0, 8]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0], [64, 0]], [], [BLOCK_N, 16],
    )
    NUM_PID_N: gl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pid_m, pid_n = swizzle_tile(gl.program_id(0), gl.cdiv(M, BLOCK_M), NUM_PID_N, GROUP_M)
    x_tiles = gl.allocate_shared_memory(gl.int8, [_STAGES, BLOCK_M, 128], x.layout)
    code_tiles = gl.allocate_shared_memory(gl.int32, [_STAGES, BLOCK_N, 16], codes.layout)
    is_full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(is_full.index(stage), count=1)
    hopper.fence_async_shared()
    sources, ring = (x, codes, pid_m * BLOCK_M, pid_n * BLOCK_N), (x_tiles, code_tiles, is_full)
    for k_block in range(_STAGES - 1):
        fill_stage(sources, ring, k_block, K_BLOCKS)

    w_rows = pid_n * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, WORDS))
    scale_ptrs = group_scales + gl.minimum(w_rows, N - 1)
    next_scales = gl.load(scale_ptrs)  # [BLOCK_N]
    acc = hopper.warpgroup_mma_init(gl.zeros((BLOCK_N, BLOCK_M), gl.int32, ACC))
    for k_block in range(K_BLOCKS):
        scale_words = next_scales >> (k_block % 2 * 16)
        next_scales = gl.load(scale_ptrs + gl.minimum(k_block + 1, K_BLOCKS - 1) // 2 * N)
        mbarrier.wait(is_full.index(k_block % _STAGES), k_block // _STAGES % 2)
        words = code_tiles.index(k_block % _STAGES).load(WORDS)  # [BLOCK_N, 16]
        x_tile = x_tiles.index(k_block % _STAGES)  # [BLOCK_M, 128]

        low = unpack_half(words, scale_words, GROUP_SIZE, WEIGHTS)
        acc = hopper.warpgroup_mma(low, x_tile.slice(0, 64, 1).permute((1, 0)), acc, is_async=True)
        # The words pass through the wait, so that `high` isn't overwritten while wgmma reads it.
        acc, words = hopper.warpgroup_mma_wait(1, deps=(acc, words))
        high = unpack_half(words >> 4, scale_words >> 8, GROUP_SIZE, WEIGHTS)
        acc = hopper.warpgroup_mma(
            high, x_tile.slice(64, 64, 1).permute((1, 0)), acc, is_async=True
        )
        sync_warps()  # both warp groups have finished the previous K block
        fill_stage(sources, ring, k_block + _STAGES - 1, K_BLOCKS)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(acc,)))
    acc = hopper.warpgroup_mma_wait(0, deps=(acc,))
    for stage in gl.static_range(_STAGES):
        mbarrier.invalidate(is_full.index(stage))

    OUT: gl.constexpr = gl.BlockedLayout([8, 1], [16, 2], [1, 8], [0, 1])  # as y lies in memory
    offs_m = pid_m * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(0, OUT))[None, :]
    offs_n = pid_n * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, OUT))[:, None]
    epilogue(gl.convert_layout(acc, OUT), x_scales, w_scales, bias, y, offs_m, offs_n, M, N)


def hopper_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, act_bits: int, dtype: torch.dtype,
    source: Tensor | None,
) -> Tensor:
    m, n, k = x.row_scales.numel(), w.shape[0], x.values.shape[-1]
    y = x.values.new_empty(*x.row_scales.shape, n, dtype=dtype)
    config = config_for(m, w, device_facts(y))
    launch(
        w4a4_hopper_kernel,
        (ceil_div(m, config.block_m) * ceil_div(n, config.block_n),),
        y, _descriptor(x.values.view(m, k), [config.block_m, K_BLOCK], gl.int8),
        _descriptor(w.codes, [config.block_n, K_BLOCK // 8], gl.int32),
        x.row_scales, w.row_scales, w.group_scales, strided_or_none(bias), m,
        N=n, K_BLOCKS=k // K_BLOCK, GROUP_SIZE=w.group_size or K_BLOCK,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, GROUP_M=config.group_m,
        **gemm_options(config), enable_fp_fusion=False,
    )
    return y


def _descriptor(matrix: Tensor, block: list[int], dtype: gl.dtype) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout.get_default_for(block, dtype)
    return TensorDescriptor(matrix, list(matrix.shape), list(matrix.stride()), block, layout)

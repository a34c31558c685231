"""The W4A4 GEMM on the int4 tensor cores of sm_80, 86 and 89, for APEX4's recipes.

Triton has no 4-bit dot. But `mma.sync` lays out 64 nibbles of K in the registers that hold 32 bytes
of it, so this kernel is an int8 dot over packed bytes, whose one mnemonic is then swapped in the
PTX. Its results equal the int8 kernel's to the bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.configs import s4_config_for
from fusedops.gemm.formats.base import PackedInput, PackedWeight
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.epilogue import epilogue
from fusedops.gemm.kernels.int8_mainloop import (
    Quantized,
    input_operand,
    weight_operand,
    words_as_bytes,
)
from fusedops.runtime.arguments import strided_or_none
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import swizzle_tile

_S8_TO_S4 = (r"m16n8k32(\.row\.col(?:\.satfinite)?\.s32)\.s8\.s8", r"m16n8k64\1.s4.s4")
_PACK_K_BLOCKS = 64
_LOW_NIBBLES = tl.constexpr(0x0F0F0F0F)
_NIBBLE_SIGNS = tl.constexpr(0x88888888 - 2**32)


@triton.jit(do_not_specialize=["num_k_blocks"])
def pack_nibbles_kernel(
    values: tl.tensor, packed: tl.tensor, num_k_blocks: tl.tensor, K_BLOCKS: tl.constexpr
) -> None:
    """Pack int8 codes as a weight's are: a K block's byte j holds features j and 64 + j."""
    k_blocks = tl.program_id(0).to(tl.int64) * K_BLOCKS + tl.arange(0, K_BLOCKS)[:, None]
    words, mask = tl.arange(0, 16)[None, :], k_blocks < num_k_blocks
    low_ptrs = values.to(tl.pointer_type(tl.int32)) + 32 * k_blocks + words  # [K_BLOCKS, 16]
    low, high = tl.load(low_ptrs, mask), tl.load(low_ptrs + 16, mask)
    pairs = (low & _LOW_NIBBLES) | ((high & _LOW_NIBBLES) << 4)
    tl.store(packed.to(tl.pointer_type(tl.int32)) + 16 * k_blocks + words, pairs, mask)


@triton.jit(do_not_specialize=["M"])
def w4a4_s4_kernel(
    x: Quantized, w: Quantized, bias: tl.tuple | None, y: tl.tensor, M: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """With float scales, a group is a K block."""
    NUM_PID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pid_m, pid_n = swizzle_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), NUM_PID_N, GROUP_M)
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    # Rows past the end repeat the first, so that the loop needs no mask. They are never stored.
    x_rows, w_rows = tl.where(offs_m < M, offs_m, 0).to(tl.int64), offs_n
    if N % BLOCK_N != 0:
        w_rows = tl.where(offs_n < N, offs_n, 0)
    x_ptrs = x.data + x_rows[:, None] * (K // 2) + tl.arange(0, 64)[None, :]
    code_ptrs = w.data + w_rows[:, None].to(tl.int64) * (K // 8) + tl.arange(0, 16)[None, :]

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.int32 if x.group_scales is None else tl.float32)
    for k_block in tl.range(0, K // 128, num_stages=STAGES):
        # Flipping its top bit turns code + 8 into a signed nibble.
        w_tile = words_as_bytes(tl.load(code_ptrs + 16 * k_block) ^ _NIBBLE_SIGNS)  # [BLOCK_N, 64]
        x_tile = tl.load(x_ptrs + 64 * k_block)  # [BLOCK_M, 64]
        if x.group_scales is None:
            acc = tl.dot(w_tile, tl.trans(x_tile), acc, out_dtype=tl.int32)
        else:
            scaled = tl.dot(w_tile, tl.trans(x_tile), out_dtype=tl.int32).to(tl.float32)
            scaled *= tl.load(x.group_scales + x_rows[None, :] * (K // 128) + k_block)
            acc = tl.fma(scaled, tl.load(w.group_scales + k_block * N + w_rows[:, None]), acc)
    epilogue(acc, x.row_scales, w.row_scales, bias, y, offs_m[None, :], offs_n[:, None], M, N)


def s4_gemm(
    x: PackedInput, w: PackedWeight, bias: Tensor | None, act_bits: int, dtype: torch.dtype,
    source: Tensor | None,
) -> Tensor:
    m, n, k = x.row_scales.numel(), w.shape[0], x.values.shape[-1]
    y = x.values.new_empty(*x.row_scales.shape, n, dtype=dtype)
    config, packed = s4_config_for(w, device_facts(y)), x.values.new_empty(m, k // 2)
    launch(
        pack_nibbles_kernel,
        (ceil_div(m * k // K_BLOCK, _PACK_K_BLOCKS),),
        x.values, packed, m * k // K_BLOCK, K_BLOCKS=_PACK_K_BLOCKS,
    )
    launch(
        w4a4_s4_kernel,
        (ceil_div(m, config.block_m) * ceil_div(n, config.block_n),),
        input_operand(x)._replace(data=packed), weight_operand(w), strided_or_none(bias), y, m,
        N=n, K=k, BLOCK_M=config.block_m, BLOCK_N=config.block_n, GROUP_M=8,
        STAGES=config.num_stages, **gemm_options(config), rewrite_ptx=_S8_TO_S4,
        enable_fp_fusion=False,  # as in the int8 kernel
    )
    return y

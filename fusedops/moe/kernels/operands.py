"""A grouped GEMM in the form that the kernels take it.

Each expert computes y [M, N] = x [M, K] @ w [N, K].T, over its own range of the sorted rows.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from fusedops.gemm.formats.base import INT8_MMA, PackedWeight
from fusedops.gemm.formats.packing import K_BLOCK
from fusedops.gemm.kernels.grouped import grouped_operands
from fusedops.moe.configs import GroupedConfig, choose_block_experts, grouped_config
from fusedops.runtime.arguments import as_matrix, constants, suits_tma
from fusedops.runtime.launch import device_facts
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tuning import Tunable

UNQUANTIZED = tl.constexpr("unquantized")


class Spec(NamedTuple):
    """The compile-time constants. Never assign it in a kernel: that makes tensors of them."""

    EXPERTS: tl.constexpr
    N: tl.constexpr
    K: tl.constexpr
    FORMAT: tl.constexpr  # UNQUANTIZED, or a weight format's name
    # Of a quantized weight: its groups, its main loop, K before padding, and how it decodes.
    GROUP_SIZE: tl.constexpr
    LOOP: tl.constexpr
    FEATURES: tl.constexpr
    USE_PTX: tl.constexpr
    # Of an unquantized weight. As constants they become offsets inside the load instructions.
    STRIDE_N: tl.constexpr
    STRIDE_K: tl.constexpr
    PRECISION: tl.constexpr
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    BLOCK_EXPERTS: tl.constexpr
    NUM_PID_N: tl.constexpr
    GROUP_M: tl.constexpr
    STAGES: tl.constexpr
    TMA: tl.constexpr
    TMA_STORE: tl.constexpr
    PERSISTENT: tl.constexpr


class Operands(NamedTuple):
    """x and the experts' weights as `mainloop.gemm_tile` takes them, and their tiling."""

    x: Any  # the pointer and the row stride, or a quantized loop's operand
    w: Any  # the pointer and the expert stride, or a quantized loop's operand
    spec: Spec
    config: GroupedConfig

    def count_tiles(self, num_rows: int) -> int:
        """Enough tiles however the rows fall to the experts. The spare ones are skipped."""
        num_pid_m = ceil_div(num_rows, self.config.block_m) + max(self.spec.EXPERTS.value - 1, 0)
        return min(num_rows, num_pid_m) * self.spec.NUM_PID_N.value

    def grid(self, num_rows: int) -> tuple[int]:
        num_tiles = self.count_tiles(num_rows)
        resident = device_facts(self.w[0]).num_sms * self.config.programs_per_sm
        return (min(num_tiles, resident) if self.config.persistent else num_tiles,)


def float_operands(
    x: Tensor, w: Tensor, max_rows: int, tunable: Tunable[GroupedConfig] = grouped_config,
    is_gathered: bool = False, has_halves: bool = False, has_lora: bool = False,
) -> Operands:
    """Operands for unquantized weights, with pointers in place of TMA where that can't take them.

    With `has_halves`, a tile takes columns from each half of N.
    """
    num_experts, n, k = w.shape
    key = max_rows, n, k, w.element_size(), device_facts(w)
    config, (x_rows, x_stride) = tunable(*key), as_matrix(x)
    fits_tma = suits_tma(w) or (suits_tma(w.mT) and not has_halves)
    # In a short tile these weights reach wgmma through registers, which ptxas reuses too early.
    fits_tma &= not (has_halves and config.block_m < 64 and key[-1].has_wgmma)
    if config.tma and not (fits_tma and (is_gathered or suits_tma(x_rows))):
        config = replace(tunable.fall_back(*key), tma=False, persistent=False)
    if has_lora:
        # A persistent loop keeps its buffers through the epilogue, and leaves none for the factors.
        config = replace(config, persistent=False)
    spec = _spec(
        config, EXPERTS=num_experts, N=n, K=k, FORMAT=UNQUANTIZED.value, GROUP_SIZE=0,
        STRIDE_N=w.stride(1), STRIDE_K=w.stride(2), PRECISION=dot_precision(w.dtype),
    )
    return Operands((x_rows, x_stride), (w, w.stride(0)), spec, config)


def quantized_operands(x: Tensor, w: PackedWeight, act_bits: int, max_rows: int) -> Operands:
    """Operands for quantized weights. If `x` must be quantized or rotated, that is a launch."""
    grouped = grouped_operands(x, w, act_bits, max_rows)
    dense, (num_experts, n, features) = grouped.config, w.shape
    block_k = 256 if grouped.loop == INT8_MMA else dense.block_k
    config = GroupedConfig(dense.block_m, dense.block_n, block_k, dense.num_warps, dense.num_stages)
    spec = _spec(
        config, EXPERTS=num_experts, N=n, K=w.columns, FORMAT=w.format,
        GROUP_SIZE=w.group_size or K_BLOCK, STRIDE_N=0, STRIDE_K=0, PRECISION="ieee",
        LOOP=grouped.loop, FEATURES=features, USE_PTX=device_facts(x).runs_ptx,
    )
    return Operands(grouped.x, grouped.w, spec, config)


def _spec(
    config: GroupedConfig, EXPERTS: int, N: int, LOOP: str = "", FEATURES: int = 0,
    USE_PTX: bool = False, **problem: int | str,
) -> Spec:
    return constants(
        Spec, **problem, EXPERTS=EXPERTS, N=N, LOOP=LOOP, FEATURES=FEATURES, USE_PTX=USE_PTX,
        STAGES=config.num_stages,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        BLOCK_EXPERTS=choose_block_experts(EXPERTS), NUM_PID_N=ceil_div(N, config.block_n),
        GROUP_M=config.group_m, TMA=config.tma, PERSISTENT=config.persistent,
        # Rows of N, and of the activation's N / 2, must be in whole 16 bytes.
        TMA_STORE=config.tma and config.persistent and N % 16 == 0,
    )

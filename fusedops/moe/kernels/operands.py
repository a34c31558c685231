"""A grouped GEMM in the form that the kernels take it, and device code that finds its tiles.

Each expert computes y [M, N] = x [M, K] @ w [N, K].T, over its own run of the sorted rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.gemm.formats import FORMATS, PackedWeight
from fusedops.moe.configs import GroupedConfig, grouped_config
from fusedops.runtime.arguments import as_matrix, constants, suits_tma
from fusedops.runtime.launch import device_facts
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_clamped, swizzle_tile, uniform
from fusedops.runtime.tuning import Tunable

UNQUANTIZED = tl.constexpr("unquantized")


class Spec(NamedTuple):
    """The compile-time constants. Never assign it in a kernel: that makes tensors of them."""

    EXPERTS: tl.constexpr
    N: tl.constexpr
    K: tl.constexpr
    FORMAT: tl.constexpr  # UNQUANTIZED, or a weight format's name
    GROUP_SIZE: tl.constexpr  # of a quantized weight
    # Of an unquantized weight. As constants they become offsets inside the load instructions.
    STRIDE_N: tl.constexpr
    STRIDE_K: tl.constexpr
    PRECISION: tl.constexpr
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    GROUP_M: tl.constexpr
    TMA: tl.constexpr
    PERSISTENT: tl.constexpr


class Operands(NamedTuple):
    """x and the experts' weights as `mainloop.gemm_tile` takes them, and their tiling."""

    x: Any  # the pointer and the row stride, or a `Quantized`
    w: Any  # the pointer and the expert stride, or a `Quantized`
    spec: Spec
    config: GroupedConfig

    def count_tiles(self, num_rows: int, num_groups: int) -> int:
        """Enough tiles however the rows fall into groups. The spare ones are skipped."""
        num_pid_m = min(num_rows, num_rows // self.config.block_m + num_groups)
        return num_pid_m * ceil_div(self.spec.N.value, self.config.block_n)

    def grid(self, num_tiles: int) -> tuple[int]:
        limit = device_facts(self.w[0]).num_sms if self.config.persistent else num_tiles
        return (min(num_tiles, limit),)


def float_operands(
    x: Tensor, w: Tensor, max_rows: int, tunable: Tunable[GroupedConfig] = grouped_config,
    is_gathered: bool = False, has_bias: bool = False,
) -> Operands:
    """Operands for unquantized weights. If a tuned config can't take them, they get the rule's."""
    num_experts, n, k = w.shape
    key = max_rows, n, k, w.element_size(), device_facts(w)
    config, (x_rows, x_stride) = tunable(*key), as_matrix(x)
    if config.tma:
        fits = suits_tma(w) or (suits_tma(w.mT) and not is_gathered)
        fits &= is_gathered or suits_tma(x_rows)
        if config.warp_specialize:
            fits &= w.is_contiguous() and not is_gathered and not has_bias
        if not fits:
            config = tunable.fall_back(*key)
    spec = _spec(
        config, EXPERTS=num_experts, N=n, K=k, FORMAT=UNQUANTIZED.value, GROUP_SIZE=0,
        STRIDE_N=w.stride(1), STRIDE_K=w.stride(2), PRECISION=dot_precision(w.dtype),
    )
    return Operands((x_rows, x_stride), (w, w.stride(0)), spec, config)


def quantized_operands(x: Tensor, w: PackedWeight, act_bits: int, max_rows: int) -> Operands:
    """Quantize `x`, in a launch of its own, and pair it with the weights."""
    grouped = FORMATS[w.format].grouped(x, w, act_bits, max_rows)
    dense, (num_experts, n, _) = grouped.config, w.shape
    config = GroupedConfig(dense.block_m, dense.block_n, 256, dense.num_warps, dense.num_stages)
    spec = _spec(
        config, EXPERTS=num_experts, N=n, K=grouped.padded_k, FORMAT=w.format,
        GROUP_SIZE=grouped.group_size, STRIDE_N=0, STRIDE_K=0, PRECISION="ieee",
    )
    return Operands(grouped.x, grouped.w, spec, config)


def _spec(config: GroupedConfig, **problem: int | str) -> Spec:
    return constants(
        Spec, **problem, BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        GROUP_M=config.group_m, TMA=config.tma, PERSISTENT=config.persistent,
    )


@triton.jit
def tiles_per_program(num_tiles: tl.tensor, spec: Spec) -> tl.tensor:
    """How many tiles this program takes. A constant 1 compiles to no loop."""
    count = 1
    if spec.PERSISTENT:
        count = tl.cdiv(num_tiles - tl.program_id(0), tl.num_programs(0))
    return count


@triton.jit
def find_tile(
    offsets: tl.tuple, num_rows: tl.tensor, turn: tl.tensor, num_tiles: tl.tensor, spec: Spec
) -> tl.tuple:
    """This program's `turn`-th tile: its expert, first row, its expert's end row, and first column.

    The rows past the last offset are expert E. A spare tile's first row is past its end.
    """
    NUM_PID_N: tl.constexpr = (spec.N + spec.BLOCK_N - 1) // spec.BLOCK_N
    index = tl.program_id(0) + turn * tl.num_programs(0)
    pid_m, pid_n = swizzle_tile(index, num_tiles // NUM_PID_N, NUM_PID_N, spec.GROUP_M)
    groups = tl.arange(0, triton.next_power_of_2(spec.EXPERTS + 1))
    starts = load_clamped(offsets, groups - 1, (groups > 0) & (groups <= spec.EXPERTS), 0, num_rows)
    ends = load_clamped(offsets, groups, groups < spec.EXPERTS, starts, num_rows)
    ends = tl.where(groups == spec.EXPERTS, num_rows, ends)
    tile_counts = tl.cdiv(ends - starts, spec.BLOCK_M)
    tile_in_group = pid_m - (tl.cumsum(tile_counts) - tile_counts)
    is_mine = (tile_in_group >= 0) & (tile_in_group < tile_counts)
    expert = tl.sum(tl.where(is_mine, groups, 0))
    first_row = tl.sum(tl.where(is_mine, starts + tile_in_group * spec.BLOCK_M, 0))
    end_row = tl.sum(tl.where(is_mine, ends, 0))
    return uniform(expert), uniform(first_row), uniform(end_row), pid_n * spec.BLOCK_N

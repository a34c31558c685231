"""What the partitions of Hopper's persistent GEMM share: its constants, its ring and its jobs.

A stage of the ring holds one K block: of the activations, of the codes, and of their group scales.
A job is one split of one tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedops.runtime.gluon_names import reinterpret
from fusedops.runtime.rings import NamedBarriers, Ring, stage_of
from fusedops.runtime.tile_scheduler import find_tile

SCALES_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32))
_PLAIN_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Spec(NamedTuple):
    """The compile-time constants. Never assign it in a kernel: that makes tensors of them."""

    N: gl.constexpr
    K_BLOCKS: gl.constexpr  # in one split
    SPLIT_K: gl.constexpr
    FORMAT: gl.constexpr
    GROUP_SIZE: gl.constexpr
    SCALE_ROWS: gl.constexpr  # of `group_scales` [rows, N], in a stage
    EXPERT_SCALE_ROWS: gl.constexpr  # and in an expert
    BLOCK_M: gl.constexpr
    BLOCK_N: gl.constexpr
    NUM_PID_N: gl.constexpr
    GROUP_M: gl.constexpr
    STAGES: gl.constexpr
    EMPTY: NamedBarriers  # through which the warp groups hand each stage back


class Stages(NamedTuple):
    x: Ring  # [STAGES, BLOCK_M, 128]
    w: Ring  # [STAGES, BLOCK_N, a K block's codes], with the same barriers
    scales: gl.shared_memory_descriptor  # [STAGES * SCALE_ROWS, 1, BLOCK_N]
    idle: gl.shared_memory_descriptor  # for `keep_order`


@gluon.jit
def scale_buffer(
    stages: Stages, step: gl.tensor, ROW: gl.constexpr, spec: Spec
) -> gl.shared_memory_descriptor:
    return stages.scales.index(stage_of(step, spec.STAGES) * spec.SCALE_ROWS + ROW)


@gluon.jit
def scale_row(
    stages: Stages, step: gl.tensor, ROW: gl.constexpr, spec: Spec
) -> gl.shared_memory_descriptor:
    """One word for each of the tile's channels."""
    return reinterpret(scale_buffer(stages, step, ROW, spec), [spec.BLOCK_N], _PLAIN_LAYOUT)


@gluon.jit
def count_turns(num_pid_m: gl.tensor, spec: Spec) -> gl.tensor:
    """How many jobs this program has.

    K is split only where there are few tiles, and then each job has a program. In a loop, the
    reduction's addresses would be hoisted out of it, and spill.
    """
    if spec.SPLIT_K > 1:
        turns = 1
    else:
        turns = gl.cdiv(num_pid_m * spec.NUM_PID_N - gl.program_id(0), gl.num_programs(0))
    return turns


@gluon.jit
def find_job(
    job: gl.tensor, row_tiles: gl.tensor | None, num_pid_m: gl.tensor, M: gl.tensor, spec: Spec
) -> gl.tuple:
    """Its tile, and its first K block."""
    tile = find_tile(job // spec.SPLIT_K, row_tiles, num_pid_m, M, spec)
    return tile, job % spec.SPLIT_K * spec.K_BLOCKS

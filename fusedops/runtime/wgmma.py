"""Gluon device code for tiles in wgmma's register layout, which one warp group holds."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How wgmma spreads a [64, columns] result over a warp group's registers."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def row_major_layout(columns: int, num_warps: int) -> gl.BlockedLayout:
    """For 16-bit values in global memory: each thread takes 16 adjacent bytes of a row."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [num_warps, 1], [1, 0])


@gluon.constexpr_function
def _sector_layout(columns: int) -> gl.DistributedLinearLayout:
    """`mma_layout` after one shuffle between neighbours: a thread has four adjacent columns."""
    wide = [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], *wide], lanes, [[16, 0], [32, 0]], [], [64, columns]
    )


@gluon.jit
def scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, tile.type.layout)
    return tile * gl.convert_layout(factors, layout, assert_trivial=True)[:, None]


@gluon.jit
def pack_pairs(tile: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round to `dtype`, two values to an int32. LLVM would unpack those that cross a loop's end."""
    even, odd = gl.split(tile.reshape([tile.shape[0], tile.shape[1] // 2, 2]))
    TYPE: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    return gl.inline_asm_elementwise(
        f"cvt.rn.{TYPE}.f32 $0, $2, $1;", "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def pairs_as_operand(pairs: gl.tensor, dtype: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """`pack_pairs`'s result as the left operand of a [64, COLUMNS] product. It costs nothing."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    tile = halves.reshape([pairs.shape[0], 2 * pairs.shape[1]]).to(dtype, bitcast=True)
    layout: gl.constexpr = gl.DotOperandLayout(0, mma_layout(COLUMNS), k_width=2)
    return gl.convert_layout(tile, layout, assert_trivial=True)


@gluon.jit
def store_accumulator(
    matrix: gl.tensor, rows: gl.tensor, acc: gl.tensor, WIDTH: gl.constexpr
) -> None:
    """Store to `rows` of a contiguous [*, WIDTH], but for those that are negative.

    Four threads fill a 32-byte sector, with no trip through shared memory.
    """
    tile = acc.to(matrix.dtype.element_ty)
    if tile.dtype != gl.float32:
        tile = gl.convert_layout(tile, _sector_layout(acc.shape[1]))
    rows = gl.convert_layout(rows, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)
    columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    pointers = matrix + rows.to(gl.int64)[:, None] * WIDTH + columns
    gl.store(pointers, tile, (rows >= 0)[:, None] & (columns < WIDTH))

"""Gluon device code for tiles in wgmma's register layout, which one warp group holds."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

MEAN_REGISTERS = gl.constexpr(168)  # per thread, which is all that an SM has for three warp groups


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """How wgmma spreads a [64, columns] result over a warp group's registers."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def one_per_thread(num_warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [num_warps], [0])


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
def start_product(a: gl.base_value, b: gl.shared_memory_descriptor) -> gl.base_value:
    """Start a @ b, which has 64 rows."""
    COLUMNS: gl.constexpr = b.shape[1]
    unused = gl.zeros([64, COLUMNS], gl.float32, mma_layout(COLUMNS))
    return warpgroup_mma(a, b, unused, use_acc=False, is_async=True)


@gluon.jit
def as_operand(tile: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """A 16-bit result as the left operand of a [64, COLUMNS] product. It costs nothing."""
    layout: gl.constexpr = gl.DotOperandLayout(0, mma_layout(COLUMNS), k_width=2)
    return gl.convert_layout(tile, layout, assert_trivial=True)


@gluon.jit
def split_columns(tile: gl.tensor) -> gl.tuple:
    """The left and right halves, of which each thread must hold both. It costs nothing."""
    return gl.split(tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute(0, 2, 1))


@gluon.jit
def split_rows(tile: gl.tensor) -> gl.tuple:
    """The top and bottom halves, of which each thread must hold both. It costs nothing."""
    return gl.split(tile.reshape([2, tile.shape[0] // 2, tile.shape[1]]).permute(1, 2, 0))


@gluon.jit
def widen_late(tile: gl.tensor) -> gl.tensor:
    """To fp32, here and no earlier, where the result would take twice the registers."""
    TEXT: gl.constexpr = (
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        if tile.dtype == gl.bfloat16
        else "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    )
    return gl.inline_asm_elementwise(TEXT, "=&r,=r,r", [tile], gl.float32, is_pure=False, pack=2)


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
def unpack_pairs(pairs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    return halves.reshape([pairs.shape[0], 2 * pairs.shape[1]]).to(dtype, bitcast=True)


@gluon.jit
def pairs_as_operand(pairs: gl.tensor, dtype: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """`pack_pairs`'s result as the left operand of a [64, COLUMNS] product."""
    return as_operand(unpack_pairs(pairs, dtype), COLUMNS)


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


# Operands 0 to 31 are unused results, 32 to 63 the thread's address, and 64 to 95 its values.
_ADD_CONSTRAINTS = gl.constexpr(",".join(["=&f"] * 32 + ["l"] * 32 + ["f"] * 32))
_ADD_TEXT = gl.constexpr(
    "\n".join(
        f"red.relaxed.gpu.global.add.v4.f32 [$32 + {512 * i}], "
        f"{{${64 + i}, ${65 + i}, ${66 + i}, ${67 + i}}};"
        for i in range(0, 32, 4)
    )
)


@gluon.jit
def add_in_register_order(sums: gl.tensor, tile: gl.tensor) -> None:
    """Add an fp32 [64, 64] to `sums`, four values at a time, so that a warp covers 512 bytes."""
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1) & 127
    addresses = gl.zeros([64, 64], gl.int64, mma_layout(64)) + (sums + 4 * thread).to(gl.int64)
    gl.inline_asm_elementwise(_ADD_TEXT, _ADD_CONSTRAINTS, (addresses, tile), gl.float32, False, 32)

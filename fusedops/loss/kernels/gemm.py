"""The GEMM main loop and the tile stores that the LM head's kernels share, by TMA or pointers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.configs import HeadConfig, pointer_config
from fusedops.runtime.arguments import constants, suits_tma
from fusedops.runtime.launch import device_facts
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.tiles import add_product
from fusedops.runtime.tuning import Tunable


class Spec(NamedTuple):
    """The compile-time constants. Never assign it in a kernel: that makes tensors of them."""

    H: tl.constexpr
    PRECISION: tl.constexpr
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    GROUP_M: tl.constexpr
    TMA: tl.constexpr


def choose_tiles(tunable: Tunable[HeadConfig], *operands: Tensor) -> tuple[HeadConfig, Spec]:
    """The config for GEMMs with these [..., H] operands, with pointers if TMA can't read one."""
    first = operands[0]
    key = first.shape[-1], first.element_size(), device_facts(first)
    config = tunable(*key)
    if config.tma and not all(map(suits_tma, operands)):
        tunable.fall_back(*key)
        config = pointer_config(*key[1:])
    spec = constants(
        Spec, H=first.shape[-1], PRECISION=dot_precision(first.dtype), BLOCK_M=config.block_m,
        BLOCK_N=config.block_n, BLOCK_K=config.block_k, GROUP_M=config.group_m, TMA=config.tma,
    )
    return config, spec


def matrix(tensor: Tensor) -> tuple[Any, ...]:
    """A kernel argument that unpacks to the pointer, both sizes and both strides."""
    return (tensor, *tensor.shape, *tensor.stride())


def persistent_grid(num_tiles: int, config: HeadConfig, tensor: Tensor) -> tuple[int]:
    """Under TMA, one program per SM loops over the tiles."""
    return (min(num_tiles, device_facts(tensor).num_sms) if config.tma else num_tiles,)


@triton.jit
def tiles_of(source: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, spec: Spec) -> tl.tuple:
    """A `matrix` as `load_tile` and `store_tile` take it: itself, or under TMA its descriptor."""
    if spec.TMA:
        return tl.make_tensor_descriptor(
            source[0], [source[1], source[2]], [source[3], 1], [ROWS, COLUMNS]
        )
    else:
        return source


@triton.jit
def tile_pointers(
    source: tl.tuple, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Pointers to the tile of a `matrix` that starts at (row, column), and their mask."""
    offs_r, offs_c = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = source[0] + row.to(tl.int64) * source[3] + column.to(tl.int64) * source[4]
    offsets = offs_r.to(tl.int64) * source[3] + offs_c.to(tl.int64) * source[4]
    return corner + offsets, (offs_r < source[1] - row) & (offs_c < source[2] - column)


@triton.jit
def load_tile(
    source: tl.tuple, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    spec: Spec, TRANSPOSE: tl.constexpr,
) -> tl.tensor:
    """[ROWS, COLUMNS] of the matrix or of its transpose, with zeros past the edges."""
    if spec.TMA:
        tile = tl.trans(source.load([column, row])) if TRANSPOSE else source.load([row, column])
    else:
        # By strides: under mma.sync, Triton wouldn't pipeline a left operand that is `tl.trans`ed.
        pointers, mask = tile_pointers(
            (source[0], source[2], source[1], source[4], source[3]) if TRANSPOSE else source,
            row, column, ROWS, COLUMNS,
        )
        tile = tl.load(pointers, mask, other=0.0)
    return tile


@triton.jit
def store_tile(
    target: tl.tuple, row: tl.tensor, column: tl.tensor, values: tl.tensor, spec: Spec
) -> None:
    if spec.TMA:
        target.store([row, column], values.to(target.dtype))
    else:
        pointers, mask = tile_pointers(target, row, column, values.shape[0], values.shape[1])
        tl.store(pointers, values, mask)


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """The left and right halves of a tile, which cost no data movement.

    Epilogues take one at a time: beside the pipeline's buffers, shared memory has room for half.
    """
    pairs = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
    return tl.split(tl.permute(pairs, (0, 2, 1)))


@triton.jit
def add_to_sums(
    sums: tl.tuple, row: tl.tensor, column: tl.tensor, tile: tl.tensor, has_earlier: tl.tensor
) -> None:
    """Add a tile to an fp32 `matrix`, or with no earlier terms there, store it."""
    # In quarters, since the old sums need registers beside the accumulator.
    QUARTER: tl.constexpr = tile.shape[1] // 4
    left, right = halves(tile)
    parts = halves(left) + halves(right)
    for quarter in tl.static_range(4):
        pointers, mask = tile_pointers(
            sums, row, column + quarter * QUARTER, tile.shape[0], QUARTER
        )
        earlier = tl.load(pointers, mask & has_earlier, other=0.0)
        tl.store(pointers, earlier + parts[quarter], mask)


@triton.jit
def mainloop(
    a: tl.tuple, b: tl.tuple, m: tl.tensor, n: tl.tensor, k_start: tl.tensor, k_end: tl.tensor,
    spec: Spec, TRANS_A: tl.constexpr = False, TRANS_B: tl.constexpr = False,
) -> tl.tensor:
    """The fp32 tile of a @ b at (m, n). a is [M, K] and b is [K, N], unless stored transposed."""
    acc = tl.zeros((spec.BLOCK_M, spec.BLOCK_N), tl.float32)
    for k in range(k_start, k_end, spec.BLOCK_K):
        a_tile = load_tile(a, m, k, spec.BLOCK_M, spec.BLOCK_K, spec, TRANS_A)
        b_tile = load_tile(b, k, n, spec.BLOCK_K, spec.BLOCK_N, spec, TRANS_B)
        acc = add_product(acc, a_tile, b_tile, spec.PRECISION)
    return acc

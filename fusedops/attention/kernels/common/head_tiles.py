"""Device code for tiles that span a head's features, such as a tile of Q or of the output.

Triton's tensors have sides that are powers of two, so a head tile is a tuple of one or two parts
that lie side by side. A head of 192 is 128 + 64 wide, and is not padded to 256.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def part_widths(head_dim: int) -> tuple[int, int]:
    """The second is 0 if there is one part. A GEMM's K is at least 16."""
    padded = max(16, 1 << (head_dim - 1).bit_length())
    if 64 < head_dim <= padded * 3 // 4:
        return padded // 2, max(16, 1 << (head_dim - padded // 2 - 1).bit_length())
    return padded, 0


@triton.jit
def feature_offsets(DIM: tl.constexpr) -> tl.tuple:
    """The features of each part, as a row. Those from DIM on are padding."""
    FIRST: tl.constexpr = part_widths(DIM)[0]
    SECOND: tl.constexpr = part_widths(DIM)[1]
    offsets: tl.tuple = (tl.arange(0, FIRST)[None, :],)
    if SECOND:
        offsets += (FIRST + tl.arange(0, SECOND)[None, :],)
    return offsets


@triton.jit
def zero_tile(ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    return [tl.zeros((ROWS, offs_d.shape[1]), tl.float32) for offs_d in feature_offsets(DIM)]


@triton.jit
def scale_tile(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [part * factor for part in tile]


@triton.jit
def load_tile(row_starts: tl.tensor, row_mask: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Load DIM contiguous features from each of a vector of pointers, with zeros for padding."""
    return [
        tl.load(row_starts[:, None] + offs_d, row_mask[:, None] & (offs_d < DIM), other=0.0)
        for offs_d in feature_offsets(DIM)
    ]


@triton.jit
def store_rows(
    target: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, tile: tl.tuple, DIM: tl.constexpr
) -> None:
    """Store a tile into the given rows of a contiguous [any number of rows, DIM]."""
    row_starts, offs_d = target + rows[:, None].to(tl.int64) * DIM, feature_offsets(DIM)
    for i in tl.static_range(len(tile)):
        tl.store(row_starts + offs_d[i], tile[i], row_mask[:, None] & (offs_d[i] < DIM))


@triton.jit
def dot_transposed(a: tl.tuple, b: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """a @ b^T for two head tiles, as in Q @ K^T."""
    acc = tl.dot(a[0], tl.trans(b[0]), input_precision=PRECISION)
    for i in tl.static_range(1, len(a)):
        acc = tl.dot(a[i], tl.trans(b[i]), acc, input_precision=PRECISION)
    return acc


@triton.jit
def dot_accumulate(acc: tl.tuple, a: tl.tensor, b: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """acc + a @ b for the head tiles `acc` and `b`, as in P @ V. `a` is rounded to b's dtype."""
    a = a.to(b[0].dtype)
    result: tl.tuple = ()
    for i in tl.static_range(len(b)):
        result += (tl.dot(a, b[i], acc[i], input_precision=PRECISION),)
    return result

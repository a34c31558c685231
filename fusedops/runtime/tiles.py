"""Device code that kernels of several families share. Only kernels import it."""

import triton
import triton.language as tl

from fusedops.runtime.pdl import EARLY_TRIGGER

_EARLY_TRIGGER = tl.constexpr(EARLY_TRIGGER)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Under PDL, wait for the previous kernel and let the next one launch.

    Call it before any load or store. pdl.py says when a GEMM's weights may come first.
    """
    if USE_PDL:
        WAIT: tl.constexpr = "griddepcontrol.wait;"
        TRIGGER: tl.constexpr = "griddepcontrol.launch_dependents;"
        TEXT: tl.constexpr = TRIGGER + WAIT if USE_PDL == _EARLY_TRIGGER else WAIT + TRIGGER
        tl.inline_asm_elementwise(TEXT, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_rows(rows: tl.tensor, LINES: tl.constexpr) -> None:
    """Start moving `LINES` cache lines from each of the pointers `rows` into L2. NVIDIA only.

    Unlike a load it is safe before `pdl_wait`, even if the previous kernel writes that memory.
    """
    if LINES > 0:
        LINE: tl.constexpr = 1024 // rows.dtype.element_ty.primitive_bitwidth
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l",
            [rows[:, None] + LINE * tl.arange(0, LINES)[None, :]], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def arrives_last(counter: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether this is the last of `count` programs to get here. No program waits.

    The last one sees all that the others stored before, and leaves the counter zero again.
    """
    tl.debug_barrier()  # one thread arrives for all
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def uniform(scalar: tl.tensor) -> tl.tensor:
    """Tell the compiler that an int32 is warp-uniform.

    From Triton 3.8 the result of a reduction over several warps isn't. A loop that it bounds then
    loses the uniform registers, in which wgmma's descriptors belong.
    """
    return tl.sum(tl.where(tl.arange(0, 32) == 0, scalar, 0))


@triton.jit
def load_rows(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A tile of an `as_matrix` argument, in fp32 and zero where masked."""
    pointer, row_stride = matrix
    pointers = pointer + rows[:, None].to(tl.int64) * row_stride + columns[None, :]
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def load_vector(vector: tl.tuple, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Elements of a `strided` vector, in fp32 and zero where masked."""
    pointer, stride = vector
    return tl.load(pointer + indices.to(tl.int64) * stride, mask, other=0.0).to(tl.float32)


@triton.jit
def swizzle_tile(
    pid: tl.tensor, num_pid_m: tl.tensor, NUM_PID_N: tl.constexpr, GROUP_M: tl.constexpr
) -> tl.tuple:
    """The L2 swizzle: a program's (pid_m, pid_n), walking down `GROUP_M` tiles before moving right.

    The programs that run together then share both operands of a GEMM through L2.
    """
    first_pid_m = pid // (GROUP_M * NUM_PID_N) * GROUP_M
    group_size_m = tl.minimum(num_pid_m - first_pid_m, GROUP_M)
    pid_in_group = pid % (GROUP_M * NUM_PID_N)
    return first_pid_m + pid_in_group % group_size_m, pid_in_group // group_size_m


@triton.jit
def row_pointers(table: tl.tensor, row: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """A pointer to each column of a table's row, to fill the NamedTuple that names the columns."""
    start = table + COLUMNS * row
    pointers: tl.tuple = ()
    for column in tl.static_range(COLUMNS):
        pointers += (start + column,)
    return pointers


@triton.jit
def load_index(vector: tl.tuple, index: tl.tensor) -> tl.tensor:
    """One element of a `strided` int32 or int64 vector, in 64 bits."""
    pointer, stride = vector
    return tl.load(pointer + index.to(tl.int64) * stride).to(tl.int64)


@triton.jit
def load_clamped(
    vector: tl.tuple, indices: tl.tensor, mask: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    """Elements of a `strided` index vector, as int32 and `low` where masked.

    Indices are unchecked on a GPU. Clamped, a bad one gives a wrong answer but no stray access.
    """
    pointer, stride = vector
    values = tl.load(pointer + indices.to(tl.int64) * stride, mask, other=0)
    return tl.where(mask, tl.minimum(tl.maximum(values, low), high), low).to(tl.int32)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """tanh through exp2. Near zero that form cancels, and the Taylor series takes over."""
    square = x * x
    series = -17.0 / 315.0 + square * (62.0 / 2835.0 - square * (1382.0 / 155925.0))
    series = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 + square * series))
    return tl.where(square < 0.16, series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * _LOG2_E)) + 1.0))


@triton.jit
def add_product(acc: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """acc + a @ b, as one step of a GEMM's loop over K."""
    if a.dtype == tl.float32 and PRECISION == "ieee":
        # One chain of additions over all of K rounds worse than BLAS does. Triton would fold a
        # plain sum back into that chain.
        acc = tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, acc)
    else:
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    return acc

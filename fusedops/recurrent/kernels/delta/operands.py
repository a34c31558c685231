"""The arguments of the delta rule's kernels, and the device code that reads and writes them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.recurrent.call import QK_NORM_EPS, DeltaCall
from fusedops.recurrent.configs import chunk_size, padded_head_dims
from fusedops.recurrent.kernels.sequences import Span
from fusedops.runtime.arguments import constants, dense_rows
from fusedops.runtime.launch import device_facts
from fusedops.runtime.precision import dot_precision

_QK_NORM_EPS = tl.constexpr(QK_NORM_EPS)
_LOG2_E = tl.constexpr(1.4426950216293335)  # the nearest fp32
_LOG2_E_REST = tl.constexpr(1.9259629890910904e-08)
_LN_2 = tl.constexpr(0.6931471805599453)
# Its exponential is already zero in fp32. Unlike -inf, it can be subtracted and multiplied by zero.
_LOWEST_G = tl.constexpr(-110.0)


class Spec(NamedTuple):
    KEY_HEADS: tl.constexpr
    HEADS: tl.constexpr
    KEY_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    PADDED_K: tl.constexpr
    PADDED_V: tl.constexpr
    CHUNK: tl.constexpr
    LEVELS: tl.constexpr  # log2 of CHUNK
    CHANNEL_DECAY: tl.constexpr
    NORMALIZE: tl.constexpr
    IS_FP32: tl.constexpr
    PRECISION: tl.constexpr  # of products in the inputs' dtype
    WIDE_PRECISION: tl.constexpr  # of products of fp32 intermediates
    INVERT_IN_FP16: tl.constexpr


class Inputs(NamedTuple):
    """Each is a pointer, a token stride and a head stride."""

    q: tl.tuple
    k: tl.tuple
    v: tl.tuple
    g: tl.tuple
    beta: tl.tuple


class Prepared(NamedTuple):
    """What the scan needs of each block, that is, of each chunk in each value head.

    The decays within a chunk scale q and k. With one decay per head they are factors of a token,
    and the scan reads q and k themselves. With one per channel they are multiplied into `tiles`.
    """

    mixing: tl.tensor  # [blocks, CHUNK, CHUNK]: M
    scores: tl.tensor  # the same for P M, or for P T if it is for backward
    # Only backward has these three. A low part is what rounding to 16 bits took away.
    inverse: tl.tensor  # T
    low_inverse: tl.tensor
    low_mixing: tl.tensor
    factors: tl.tensor  # fp32 [blocks, NUM_FACTORS, CHUNK]
    decay: tl.tensor  # fp32 [blocks, PADDED_K or 1], over the whole chunk
    tiles: tl.tensor  # [blocks, NUM_TILES, CHUNK, PADDED_K], or empty


# The rows of `tiles` and `factors`: the decayed q, and k as it reads the state and as it writes it.
QUERY, READ_KEY, WRITE_KEY = (tl.constexpr(row) for row in range(3))
# More rows of `factors`. ERASE_KEY is READ_KEY's factor times beta. G is COARSE_G + FINE_G.
ERASE_KEY, Q_NORM, K_NORM, COARSE_G, FINE_G = (tl.constexpr(row) for row in range(3, 8))
NUM_TILES, NUM_FACTORS = tl.constexpr(3), tl.constexpr(8)


class Scanned(NamedTuple):
    """What backward's two scans leave for each block."""

    states: tl.tensor  # [blocks, PADDED_V, PADDED_K]: S before the chunk, transposed
    grad_states: tl.tensor  # the same for the gradient of S after the chunk
    updates: tl.tensor  # [blocks, CHUNK, PADDED_V]: U
    grad_updates: tl.tensor  # the same for Y, the whole gradient of U
    low_states: tl.tensor  # these three are empty unless HAS_LOW_PARTS
    low_grad_states: tl.tensor
    low_updates: tl.tensor
    HAS_LOW_PARTS: tl.constexpr


class Outputs(NamedTuple):
    """Contiguous gradients. `q` and `k` are [T, Hv, Dk], and hold the norms constant."""

    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    g: tl.tensor
    beta: tl.tensor


class Rows(NamedTuple):
    """Consecutive tokens, such as a chunk's."""

    first: tl.tensor
    offsets: tl.tensor  # [CHUNK]
    is_read: tl.tensor
    is_written: tl.tensor


def spec_of(call: DeltaCall) -> Any:
    (heads, key_dim, value_dim), dtype = call.state_shape, call.v.dtype
    padded_k, padded_v = padded_head_dims(key_dim, value_dim, dtype)
    chunk = chunk_size(key_dim, dtype)
    wide_precision = {torch.bfloat16: "tf32", torch.float16: "tf32x3"}.get(dtype, "ieee")
    return constants(
        Spec,
        KEY_HEADS=call.k.shape[1],
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        PADDED_K=padded_k,
        PADDED_V=padded_v,
        CHUNK=chunk,
        LEVELS=chunk.bit_length() - 1,
        CHANNEL_DECAY=call.has_channel_decay,
        NORMALIZE=bool(call.normalize_qk),
        IS_FP32=dtype == torch.float32,
        PRECISION=dot_precision(dtype),
        WIDE_PRECISION=wide_precision if device_facts(call.v).is_nvidia else "ieee",
        # fp16 is as precise as TF32 and far cheaper, and unit keys keep the inverse in its range.
        INVERT_IN_FP16=bool(call.normalize_qk) and dtype == torch.bfloat16,
    )


def as_heads(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A kernel argument for [T, H] or [T, H, D]."""
    if tensor.stride(0) >= 2**32:  # see `_row_starts`
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    tensor = dense_rows(tensor) if tensor.ndim == 3 else tensor
    return tensor, tensor.stride(0), tensor.stride(1)


def inputs_of(call: DeltaCall) -> Inputs:
    return Inputs._make(map(as_heads, call[:5]))


@triton.jit
def key_head_of(head: tl.tensor, spec: Spec) -> tl.tensor:
    return head // (spec.HEADS // spec.KEY_HEADS)


@triton.jit
def rows_of(span: Span, first: tl.tensor, spec: Spec) -> Rows:
    offsets = tl.arange(0, spec.CHUNK)
    is_read, is_written = offsets < span.live - first, offsets < span.length - first
    return Rows(span.start + first, offsets, is_read, is_written)


@triton.jit
def _row_starts(tensor: tl.tuple, rows: Rows, head: tl.tensor) -> tl.tensor:
    pointer, token_stride, head_stride = tensor
    # Unsigned, so that the 64-bit product of two 32-bit numbers is one instruction.
    tokens = (rows.first + rows.offsets).to(tl.uint32).to(tl.int64)
    offsets = tokens * tl.cast(token_stride, tl.uint32).to(tl.int64)
    return pointer + head.to(tl.int64) * head_stride + offsets


@triton.jit
def load_tile(
    tensor: tl.tuple, rows: Rows, head: tl.tensor, features: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """[CHUNK, features] of an input, in its own dtype."""
    pointers = _row_starts(tensor, rows, head)[:, None] + features[None, :]
    return tl.load(pointers, rows.is_read[:, None] & (features < DIM)[None, :], other=0.0)


@triton.jit
def load_scalars(tensor: tl.tuple, rows: Rows, head: tl.tensor) -> tl.tensor:
    """[CHUNK] of an input, in fp32."""
    return tl.load(_row_starts(tensor, rows, head), rows.is_read, other=0.0).to(tl.float32)


@triton.jit
def store_tile(
    pointer: tl.tensor, tile: tl.tensor, rows: Rows, head: tl.tensor, features: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Write [CHUNK, features] into a contiguous [T, HEADS, DIM]."""
    pointers = _row_starts((pointer, HEADS * DIM, DIM), rows, head)[:, None] + features[None, :]
    tl.store(pointers, tile, rows.is_written[:, None] & (features < DIM)[None, :])


@triton.jit
def store_scalars(
    pointer: tl.tensor, values: tl.tensor, rows: Rows, head: tl.tensor, spec: Spec
) -> None:
    tl.store(_row_starts((pointer, spec.HEADS, 1), rows, head), values, rows.is_written)


@triton.jit
def block_tile(
    buffer: tl.tensor, block: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Pointers into a [blocks, ROWS, COLUMNS] buffer. It is padded, so they need no mask."""
    return buffer + block * (ROWS * COLUMNS) + (rows[:, None] * COLUMNS + columns[None, :])


@triton.jit
def chunk_tile(
    buffer: tl.tensor, block: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr, spec: Spec
) -> tl.tensor:
    return block_tile(buffer, block, tl.arange(0, spec.CHUNK), columns, spec.CHUNK, COLUMNS)


@triton.jit
def load_square(buffer: tl.tensor, block: tl.tensor, spec: Spec) -> tl.tensor:
    return tl.load(chunk_tile(buffer, block, tl.arange(0, spec.CHUNK), spec.CHUNK, spec))


@triton.jit
def store_square(buffer: tl.tensor, block: tl.tensor, square: tl.tensor, spec: Spec) -> None:
    tl.store(chunk_tile(buffer, block, tl.arange(0, spec.CHUNK), spec.CHUNK, spec), square)


@triton.jit
def factor_row(factors: tl.tensor, block: tl.tensor, ROW: tl.constexpr, spec: Spec) -> tl.tensor:
    return factors + (block * NUM_FACTORS + ROW) * spec.CHUNK + tl.arange(0, spec.CHUNK)


@triton.jit
def load_factor(factors: tl.tensor, block: tl.tensor, ROW: tl.constexpr, spec: Spec) -> tl.tensor:
    return tl.load(factor_row(factors, block, ROW, spec))


@triton.jit
def sum_of_squares(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * x.to(tl.float32), AXIS)


@triton.jit
def norm_factor(squares: tl.tensor, spec: Spec) -> tl.tensor:
    """What `normalize_qk` multiplies a head by, from the sum of its squares."""
    if spec.NORMALIZE:
        factor = tl.rsqrt(squares + _QK_NORM_EPS)
    else:
        factor = tl.full(squares.shape, 1.0, tl.float32)
    return factor


@triton.jit
def finite_g(g: tl.tensor) -> tl.tensor:
    return tl.maximum(g.to(tl.float32), _LOWEST_G, tl.PropagateNan.ALL)


@triton.jit
def exp(x: tl.tensor, spec: Spec) -> tl.tensor:
    """Rounding the base-2 exponent costs |x| steps of fp32, which fp32 inputs get back."""
    exponent = x * _LOG2_E
    power = tl.exp2(exponent)
    if spec.IS_FP32:
        lost = tl.fma(x, tl.full(x.shape, _LOG2_E, tl.float32), -exponent) + x * _LOG2_E_REST
        power *= 1.0 + lost * _LN_2
    return power


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, spec: Spec, acc: tl.tensor | None = None) -> tl.tensor:
    """`a`, rounded to `b`'s dtype, times `b`."""
    return tl.dot(a.to(b.dtype), b, acc, input_precision=spec.PRECISION)


@triton.jit
def low_part(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What rounding `x` to `dtype` takes away."""
    return (x - x.to(dtype)).to(dtype)


@triton.jit
def sum_rows(selected: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Row i is the sum of the rows t of `x` for which `selected[i, t]`, in bf16 or fp32, is 1.

    Unlike a difference of running sums, it doesn't lose the small terms that follow a large one.
    """
    if selected.dtype == tl.float32:
        total = tl.dot(selected, x, input_precision="ieee")
    else:
        total = tl.dot(selected, low_part(x, tl.bfloat16), tl.dot(selected, x.to(tl.bfloat16)))
    return total

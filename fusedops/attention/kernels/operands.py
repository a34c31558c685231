"""An attention call as the kernels take it, and device code that reads from it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import AttentionCall
from fusedops.attention.configs import AttentionConfig, padded_head_dim
from fusedops.attention.kernels.heads import per_head, token_heads
from fusedops.runtime.arguments import constants, strided, strided_or_none, suits_tma
from fusedops.runtime.launch import device_facts
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.tiles import load_vector

_MAX_KEYS = 2**30


class Operands(NamedTuple):
    """Each tensor is a pointer and its strides."""

    q: tl.tuple
    k: tl.tuple  # packed keys come as pages of one
    v: tl.tuple
    cu_seqlens_q: tl.tuple
    key_lengths: tl.tuple
    page_table: tl.tuple | None  # without the stride of its rows, which is in `Sizes`
    scale: tl.tensor
    softcap: tl.tensor | None
    k_scale: tl.tuple | None
    v_scale: tl.tuple | None
    sinks: tl.tuple | None
    alibi_slopes: tl.tuple | None  # with a stride of 0 for sequences, if they all have the same
    end: None = None  # see `runtime.launch.launch`


class Sizes(NamedTuple):
    """What changes from step to step. Triton specialises on whatever is inside a tuple argument,
    so kernels take these one by one, and put them together again.
    """

    batch: tl.tensor
    num_tokens: tl.tensor
    num_pages: tl.tensor
    max_keys: tl.tensor
    table_stride: tl.tensor
    left: tl.tensor
    right: tl.tensor


class Spec(NamedTuple):
    """Constants in one argument. Never assign it in a kernel: that makes tensors of them."""

    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads to a KV head
    HEAD_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    PAGE_SIZE: tl.constexpr  # 0 if packed
    HAS_LEFT: tl.constexpr  # a window hides early keys
    RAW_SCORES: tl.constexpr  # a score is q . k times a positive number, and nothing more
    PRECISION: tl.constexpr
    BLOCK_ROWS: tl.constexpr
    BLOCK_KEYS: tl.constexpr
    BLOCK_HEAD: tl.constexpr
    BLOCK_VALUE: tl.constexpr
    TMA: tl.constexpr
    BY_HEAD: tl.constexpr


def as_cache(x: Tensor) -> tuple[Any, ...]:
    """The pointer and the strides of pages, slots, heads and features, for packed keys too."""
    if x.ndim == 4:
        return strided(x)
    pointer, token_stride, head_stride = token_heads(x)
    return pointer, token_stride, 0, head_stride, 1


def operands_of(call: AttentionCall) -> tuple[Operands, Sizes]:
    k, v, table, slopes = call.k, call.v, call.page_table, call.alibi_slopes
    device_facts(k).check_supports("k_cache", k.dtype)
    if table is None:
        max_keys, table_stride = len(k), 0
    else:
        max_keys, table_stride = table.shape[1] * k.shape[1] if len(k) else 0, table.stride(0)
    operands = Operands(
        token_heads(call.q), as_cache(k), as_cache(v), strided(call.cu_seqlens_q),
        strided(call.key_lengths), None if table is None else (table, table.stride(1)),
        call.softmax_scale, call.softcap, per_head(call.k_scale), per_head(call.v_scale),
        strided_or_none(call.sinks),
        None if slopes is None else strided(slopes if slopes.ndim == 2 else slopes.expand(2, -1)),
    )
    max_keys = min(max_keys, _MAX_KEYS)
    sizes = Sizes(call.batch, len(call.q), len(k), max_keys, table_stride, call.left, call.right)
    return operands, sizes


def head_class(call: AttentionCall) -> tuple[int, int, int]:
    """The part of a config's shape class that every attention kernel has."""
    head_dim, value_dim = call.q.shape[2], call.v.shape[-1]
    return padded_head_dim(head_dim), padded_head_dim(value_dim), call.q.element_size()


def spec_for(call: AttentionCall, config: AttentionConfig) -> Spec:
    _, q_heads, head_dim = call.q.shape
    kv_heads, value_dim = call.v.shape[-2:]
    page_size = 0 if call.page_table is None else call.k.shape[1]
    has_one_page = call.page_table is not None and call.page_table.shape[1] == 1
    if has_one_page and page_size.bit_count() > 1:
        # A cache with one page a sequence may have any length, and shouldn't compile for each.
        page_size = _MAX_KEYS
    raw_scores = call.softmax_scale > 0 and call.softcap is None and call.alibi_slopes is None
    # A descriptor reads a whole tile from one page.
    uses_tma = config.tma and page_size < _MAX_KEYS and not page_size % config.block_keys
    uses_tma = uses_tma and suits_tma(call.k) and suits_tma(call.v)
    return constants(
        Spec,
        kv_heads, q_heads // kv_heads, head_dim, value_dim, page_size, call.left >= 0, raw_scores,
        dot_precision(call.q.dtype), config.block_rows, config.block_keys,
        padded_head_dim(head_dim), padded_head_dim(value_dim), uses_tma, config.by_head,
    )


class Rows(NamedTuple):
    """A tile's rows: (token, query head) pairs, so that a KV head is read once for its group."""

    tokens: tl.tensor
    heads: tl.tensor
    positions: tl.tensor
    sequences: tl.tensor
    is_real: tl.tensor


@triton.jit
def flat_rows(rows: Rows, spec: Spec) -> tl.tensor:
    """Each row's place in a contiguous [Tq, Hq]."""
    return rows.tokens.to(tl.int64) * (spec.KV_HEADS * spec.GROUP) + rows.heads


@triton.jit
def load_heads(tensor: tl.tuple, rows: Rows, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[rows, features] of a `token_heads` argument."""
    pointer, token_stride, head_stride = tensor
    offsets = rows.tokens.to(tl.int64) * token_stride + rows.heads.to(tl.int64) * head_stride
    features = tl.arange(0, BLOCK)[None, :]
    mask = rows.is_real[:, None] & (features < SIZE)
    return tl.load(pointer + offsets[:, None] + features, mask, other=0.0)


@triton.jit
def store_rows(
    target: tl.tensor, rows: tl.tensor, is_real: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Into a contiguous [any number of rows, SIZE]."""
    features = tl.arange(0, tile.shape[1])[None, :]
    pointers = target + rows[:, None].to(tl.int64) * SIZE + features
    tl.store(pointers, tile, is_real[:, None] & (features < SIZE))


@triton.jit
def times_scale(x: tl.tensor, scale: tl.tuple | None, kv_head: tl.tensor) -> tl.tensor:
    """An fp8 cache's scales are applied to the sums, and not to each key."""
    if scale is not None:
        x *= load_vector(scale, kv_head, True)
    return x

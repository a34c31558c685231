"""An attention call in the form that the kernels take it.

With GQA, a tile's BLOCK_M rows are (token, query head) pairs that all belong to one KV head, so
that each K/V tile is loaded once for its whole group. FlashAttention-3 calls this PackGQA.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import AttentionCall
from fusedops.attention.configs import AttentionConfig
from fusedops.attention.kernels.common.head_tiles import load_tile
from fusedops.attention.kernels.common.heads import per_head, token_heads
from fusedops.attention.tiling import can_use_tma, max_keys_of, page_size_of
from fusedops.runtime.arguments import constants, strided, strided_or_none, suits_tma
from fusedops.runtime.launch import device_facts
from fusedops.runtime.precision import dot_precision
from fusedops.runtime.tiles import load_vector


class Operands(NamedTuple):
    """The call's tensors, each as a tuple of its pointer and its strides."""

    q: tl.tuple
    k: tl.tuple  # packed keys come as pages of one key
    v: tl.tuple
    cu_seqlens_q: tl.tuple
    key_lengths: tl.tuple  # cu_seqlens_k if packed, and seqlens_k if paged
    page_table: tl.tuple | None  # without the stride of its rows, which is in `Sizes`
    scale: tl.tensor
    softcap: tl.tensor | None
    k_scale: tl.tuple | None
    v_scale: tl.tuple | None
    sinks: tl.tuple | None
    alibi_slopes: tl.tuple | None  # with a stride of 0 for sequences, if they all have the same
    q_rope: tl.tuple | None = None  # MLA's rotated features, which count only in the scores
    k_rope: tl.tuple | None = None
    end: None = None  # see `runtime.launch.launch`


class Sizes(NamedTuple):
    """The sizes that change from step to step, and so must not cause a recompile.

    Triton specialises on whatever is inside a tuple argument, so kernels take these one by one
    under `do_not_specialize`, and put them together again.
    """

    batch: tl.tensor
    num_tokens: tl.tensor
    num_pages: tl.tensor
    max_keys: tl.tensor
    table_stride: tl.tensor
    window_left: tl.tensor
    window_right: tl.tensor


class Spec(NamedTuple):
    """The compile-time constants. Never assign it in a kernel: that makes tensors of them."""

    KV_HEADS: tl.constexpr
    GQA_GROUP: tl.constexpr  # query heads per KV head
    HEAD_DIM: tl.constexpr
    HEAD_DIM_V: tl.constexpr
    ROPE_DIM: tl.constexpr  # 0 unless it is MLA, where K is also V
    PAGE_SIZE: tl.constexpr  # 0 if packed
    SLIDING_WINDOW: tl.constexpr  # window_left hides early keys
    # With no softcap or ALiBi, scores stay unscaled and the softmax scale is folded into exp2.
    FOLD_SCALE: tl.constexpr
    PRECISION: tl.constexpr
    BLOCK_M: tl.constexpr  # rows of Q
    BLOCK_N: tl.constexpr  # keys
    FP8_PAIRS: tl.constexpr  # "e4m3" or "e5m2" if the cache comes as int16: see fp8_cache.py
    RUNS_PTX: tl.constexpr
    TMA: tl.constexpr
    HEAD_MAJOR: tl.constexpr  # the grid runs through one KV head after another


def as_cache(x: Tensor) -> tuple[Any, ...]:
    """The pointer and the strides of pages, slots, heads and features, for packed keys too."""
    if x.ndim == 4:
        return strided(x)
    pointer, token_stride, head_stride = token_heads(x)
    return pointer, token_stride, 0, head_stride, 1


def operands_of(call: AttentionCall) -> tuple[Operands, Sizes]:
    k, table, slopes = call.k, call.page_table, call.alibi_slopes
    device_facts(k).check_supports("k_cache", k.dtype)
    if slopes is not None and slopes.ndim == 1:
        slopes = slopes.expand(2, -1)
    operands = Operands(
        q=token_heads(call.q), k=as_cache(k), v=as_cache(call.v),
        cu_seqlens_q=strided(call.cu_seqlens_q), key_lengths=strided(call.key_lengths),
        page_table=None if table is None else (table, table.stride(1)),
        scale=call.softmax_scale, softcap=call.softcap,
        k_scale=per_head(call.k_scale), v_scale=per_head(call.v_scale),
        sinks=strided_or_none(call.sinks), alibi_slopes=strided_or_none(slopes),
    )
    sizes = Sizes(
        batch=call.batch, num_tokens=call.q.shape[0], num_pages=k.shape[0],
        max_keys=max_keys_of(call), table_stride=0 if table is None else table.stride(0),
        window_left=call.window_left, window_right=call.window_right,
    )
    return operands, sizes


def spec_for(call: AttentionCall, config: AttentionConfig, fp8_pairs: str = "") -> Spec:
    _, q_heads, head_dim = call.q.shape
    kv_heads, head_dim_v = call.v.shape[-2:]
    return constants(
        Spec,
        KV_HEADS=kv_heads, GQA_GROUP=q_heads // kv_heads, HEAD_DIM=head_dim, HEAD_DIM_V=head_dim_v,
        ROPE_DIM=0, PAGE_SIZE=page_size_of(call), SLIDING_WINDOW=call.window_left >= 0,
        FOLD_SCALE=call.softmax_scale > 0 and call.softcap is None and call.alibi_slopes is None,
        PRECISION=dot_precision(call.q.dtype), BLOCK_M=config.block_m, BLOCK_N=config.block_n,
        FP8_PAIRS=fp8_pairs, RUNS_PTX=device_facts(call.q).runs_ptx,
        TMA=config.tma and can_use_tma(call, config.block_n), HEAD_MAJOR=config.head_major,
    )


class ForwardArguments(NamedTuple):
    operands: Operands
    spec: Spec
    sizes: Sizes


def forward_arguments(call: AttentionCall, config: AttentionConfig) -> ForwardArguments:
    """The call as forward's kernels take it, which for decode is with an fp8 cache in pairs."""
    device_facts(call.k).check_supports("k_cache", call.k.dtype)
    in_pairs = config.block_m == 16 and suits_fp8_pairs(call.q, call.k, call.v)
    return arguments_of(call, config, in_pairs)


def suits_fp8_pairs(q: Tensor, *caches: Tensor) -> bool:
    return q.itemsize == 2 and all(
        x.itemsize == 1 and x.shape[-1] in (64, 128, 256, 512) and suits_tma(x) for x in caches
    )


def arguments_of(call: AttentionCall, config: AttentionConfig, in_pairs: bool) -> ForwardArguments:
    fp8_pairs, loaded = "", call
    if in_pairs:
        fp8_pairs = "e4m3" if call.k.dtype == torch.float8_e4m3fn else "e5m2"
        loaded = call._replace(k=call.k.view(torch.int16), v=call.v.view(torch.int16))
    operands, sizes = operands_of(loaded)
    return ForwardArguments(operands, spec_for(call, config, fp8_pairs), sizes)


class Rows(NamedTuple):
    """What each of a tile's rows stands for. The fields are [BLOCK_M]."""

    tokens: tl.tensor  # in the packed q
    heads: tl.tensor  # query heads
    positions: tl.tensor  # among the sequence's keys
    seq_idx: tl.tensor  # a scalar, if the tile has one sequence
    mask: tl.tensor  # False for the rows that only pad the tile


@triton.jit
def flat_rows(rows: Rows, spec: Spec) -> tl.tensor:
    """Each row's index in a contiguous [Tq, Hq]."""
    return rows.tokens.to(tl.int64) * (spec.KV_HEADS * spec.GQA_GROUP) + rows.heads


@triton.jit
def head_starts(tensor: tl.tuple, rows: Rows) -> tl.tensor:
    """A pointer to each row's first feature in a [T, H, D] tensor, such as q."""
    pointer, token_stride, head_stride = tensor
    offsets = rows.tokens.to(tl.int64) * token_stride + rows.heads.to(tl.int64) * head_stride
    return pointer + offsets


@triton.jit
def load_heads(tensor: tl.tuple, rows: Rows, DIM: tl.constexpr) -> tl.tuple:
    """Load a head tile [BLOCK_M, DIM] of a [T, H, DIM] tensor."""
    return load_tile(head_starts(tensor, rows), rows.mask, DIM)


@triton.jit
def apply_kv_scale(x: tl.tensor, scale: tl.tuple | None, kv_head: tl.tensor) -> tl.tensor:
    """Multiply by an fp8 KV cache's scale. It is applied once to a GEMM's result, not per key."""
    if scale is not None:
        x *= load_vector(scale, kv_head, True)
    return x

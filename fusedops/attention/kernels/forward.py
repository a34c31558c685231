"""Attention forward without a plan, for packed and paged keys.

The grid is (Q tiles x KV heads, KV splits). Split-KV is used when the tiles alone would leave SMs
idle, as in decode; a second kernel then merges the splits. The inner loop is in online_softmax.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import AttentionCall
from fusedops.attention.configs import (
    MIN_KEYS_PER_SPLIT,
    AttentionConfig,
    attention_config,
    choose_block_m,
    choose_num_splits,
)
from fusedops.attention.kernels.kv_tiles import view_kv
from fusedops.attention.kernels.merge_splits import merge_splits
from fusedops.attention.kernels.online_softmax import attend
from fusedops.attention.kernels.operands import (
    Operands,
    Sizes,
    Spec,
    flat_rows,
    head_class,
    operands_of,
    spec_for,
    store_rows,
)
from fusedops.attention.kernels.varlen import (
    count_tiles,
    find_query_tile,
    keys_of_tile,
    rows_of_tile,
)
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.sizes import ceil_div

_MIN_KEYS_PER_SPLIT = tl.constexpr(MIN_KEYS_PER_SPLIT)


@triton.jit
def keys_of_split(first: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's part of the keys in [first, end), cut at whole blocks."""
    base = first // BLOCK_N * BLOCK_N
    length = tl.maximum(tl.cdiv(end - base, tl.num_programs(1)), _MIN_KEYS_PER_SPLIT)
    length = tl.cdiv(length, BLOCK_N) * BLOCK_N
    start = base + tl.program_id(1) * length
    return tl.maximum(start, first), tl.minimum(start + length, end)


@triton.jit(do_not_specialize=Sizes._fields)
def attention_kernel(
    out: tl.tensor,  # [Tq, Hq, splits, Dv]
    lse: tl.tensor,  # [Tq, Hq, splits]
    operands: Operands, spec: Spec,
    batch: tl.tensor, num_tokens: tl.tensor, num_pages: tl.tensor, max_keys: tl.tensor,
    table_stride: tl.tensor, window_left: tl.tensor, window_right: tl.tensor,
) -> None:
    sizes = Sizes(batch, num_tokens, num_pages, max_keys, table_stride, window_left, window_right)
    seq, first_row, kv_head = find_query_tile(operands, sizes, spec)
    if first_row >= seq.seqlen_q * spec.GQA_GROUP:
        return
    rows = rows_of_tile(seq, first_row, kv_head, spec)
    first_key, end_key, first_unmasked, end_unmasked = keys_of_tile(seq, first_row, sizes, spec)
    first_key, end_key = keys_of_split(first_key, end_key, spec.BLOCK_N)
    kv = view_kv(operands, sizes, seq.idx, seq.k_start, kv_head, first_key, end_key)
    has_sink = (seq.idx < batch) & (tl.program_id(1) == 0)  # only one split may count it
    tile_out, tile_lse = attend(
        operands, sizes, rows, kv_head, kv, first_unmasked, end_unmasked, has_sink, spec
    )
    out_rows = flat_rows(rows, spec) * tl.num_programs(1) + tl.program_id(1)  # [BLOCK_M]
    tl.store(lse + out_rows, tile_lse, rows.mask)
    store_rows(out, out_rows, rows.mask, tile_out, spec.HEAD_DIM_V)


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    q = call.q
    num_tokens, q_heads, _ = q.shape
    kv_heads, head_dim_v = call.v.shape[-2:]
    num_rows = num_tokens * (q_heads // kv_heads)  # per KV head
    operands, sizes = operands_of(call)
    config, splits = _choose_tiling(call, num_rows, sizes.max_keys)

    shape = (num_tokens, q_heads) if splits == 1 else (num_tokens, q_heads, splits)
    out = q.new_empty(*shape, head_dim_v, dtype=q.dtype if splits == 1 else torch.float32)
    lse = q.new_empty(shape, dtype=torch.float32)
    launch(
        attention_kernel,
        (count_tiles(num_rows, call.batch, config.block_m) * kv_heads, splits),
        out, lse, operands, spec_for(call, config), *sizes, **gemm_options(config),
    )
    return (out, lse) if splits == 1 else merge_splits(out, lse, q.dtype)


def _choose_tiling(
    call: AttentionCall, num_rows: int, max_keys: int
) -> tuple[AttentionConfig, int]:
    """The tile sizes, and the number of KV splits."""
    facts, num_tokens = device_facts(call.q), len(call.q)
    if call.batch_invariant:
        # Both set the order of the sums, so neither may depend on the batch.
        return attention_config(64, *head_class(call), facts), 1
    config = attention_config(choose_block_m(num_rows, call.batch), *head_class(call), facts)
    num_tiles = max(ceil_div(num_rows, config.block_m), min(call.batch, num_tokens))
    if call.window_left >= 0:
        max_keys = min(max_keys, call.window_left + num_tokens)
    return config, choose_num_splits(num_tiles * call.v.shape[-2], max_keys, config, facts)

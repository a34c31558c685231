"""Attention forward without a plan, for packed and paged keys.

The grid is (Q tiles x KV heads, KV splits). Split-KV is used when the tiles alone would leave SMs
idle, as in decode; a second kernel then merges the splits. The inner loop is in online_softmax.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import AttentionCall
from fusedops.attention.configs import MIN_KEYS_PER_SPLIT, AttentionConfig
from fusedops.attention.kernels.common.head_tiles import store_rows
from fusedops.attention.kernels.common.kv_tiles import view_kv
from fusedops.attention.kernels.common.operands import (
    ForwardArguments,
    Operands,
    Sizes,
    Spec,
    flat_rows,
    forward_arguments,
)
from fusedops.attention.kernels.common.varlen import (
    count_tiles,
    describe_rows,
    find_query_tile,
    keys_of_tile,
    range_of_split,
)
from fusedops.attention.kernels.forward.merge_splits import allocate_splits, merge_splits
from fusedops.attention.kernels.forward.online_softmax import attend
from fusedops.attention.tiling import choose_tiling
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.tiles import uniform

_MIN_KEYS_PER_SPLIT = tl.constexpr(MIN_KEYS_PER_SPLIT)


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
    rows = describe_rows(seq, first_row + tl.arange(0, spec.BLOCK_M), kv_head, spec)
    first_key, end_key, first_unmasked, end_unmasked = keys_of_tile(seq, first_row, sizes, spec)
    first_key, end_key = range_of_split(
        first_key, end_key, tl.program_id(1), tl.num_programs(1), spec.BLOCK_N, _MIN_KEYS_PER_SPLIT
    )
    kv = view_kv(operands, sizes, seq.idx, seq.k_start, kv_head, first_key, end_key)
    has_sink = (seq.idx < batch) & (tl.program_id(1) == 0)  # only one split may count it
    tile_out, tile_lse = attend(
        operands, sizes, rows, kv_head, kv, first_unmasked, end_unmasked, has_sink, spec
    )
    # Described anew, from a value that the compiler can't match, the rows hold no registers above.
    rows = describe_rows(seq, uniform(first_row) + tl.arange(0, spec.BLOCK_M), kv_head, spec)
    out_rows = flat_rows(rows, spec) * tl.num_programs(1) + tl.program_id(1)  # [BLOCK_M]
    tl.store(lse + out_rows, tile_lse, rows.mask)
    store_rows(out, out_rows, rows.mask, tile_out, spec.HEAD_DIM_V)


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    config, splits = choose_tiling(call, device_facts(call.q))
    return launch_attention(call, forward_arguments(call, config), config, splits)


def launch_attention(
    call: AttentionCall, arguments: ForwardArguments, config: AttentionConfig, splits: int
) -> tuple[Tensor, Tensor]:
    q = call.q
    num_tokens, q_heads, _ = q.shape
    kv_heads = call.v.shape[-2]
    num_rows = num_tokens * (q_heads // kv_heads)  # per KV head
    out, lse = allocate_splits(call, splits)
    launch(
        attention_kernel,
        (count_tiles(num_rows, call.batch, config.block_m) * kv_heads, splits),
        out, lse, arguments.operands, arguments.spec, *arguments.sizes, **gemm_options(config),
    )
    return (out, lse) if splits == 1 else merge_splits(out, lse, q.dtype)

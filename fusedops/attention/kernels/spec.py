"""What an attention kernel is compiled for."""

import functools
from typing import NamedTuple

import triton.language as tl

from fusedops.attention.call import AttentionCall
from fusedops.attention.configs import AttentionConfig, padded_head_dim
from fusedops.runtime.precision import dot_precision


class Spec(NamedTuple):
    """Constants in one argument. Never assign it in a kernel: that makes tensors of them."""

    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads to a KV head
    HEAD_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    PAGE_SIZE: tl.constexpr
    HAS_LEFT: tl.constexpr  # a window hides early keys
    RAW_SCORES: tl.constexpr  # a score is q . k times a positive number, and nothing more
    PRECISION: tl.constexpr
    BLOCK_ROWS: tl.constexpr
    BLOCK_KEYS: tl.constexpr
    BLOCK_HEAD: tl.constexpr
    BLOCK_VALUE: tl.constexpr


def spec_for(call: AttentionCall, config: AttentionConfig) -> Spec:
    _, page_size, kv_heads, head_dim = call.k.shape
    value_dim = call.v.shape[-1]
    return _spec(
        kv_heads,
        call.q.shape[1] // kv_heads,
        head_dim,
        value_dim,
        page_size,
        call.left >= 0,
        call.softmax_scale > 0 and call.softcap is None and call.alibi_slopes is None,
        dot_precision(call.q.dtype),
        config.block_rows,
        config.block_keys,
        padded_head_dim(head_dim),
        padded_head_dim(value_dim),
    )


@functools.cache
def _spec(*values: int | str) -> Spec:
    return Spec(*map(tl.constexpr, values))

"""The checks on an attention call."""

import numpy as np

from fusedops.attention.call import AttentionCall
from fusedops.attention.checks import (
    check_boundaries,
    check_caches,
    check_head_sizes,
    check_heads,
    check_indices,
)
from fusedops.runtime.checks import check_dtype, check_range, check_values_in_range, host_values


def check_call(call: AttentionCall) -> None:
    if call.page_table is None:
        _check_packed(call)
    else:
        check_caches(call.k, call.v, call.k_scale, call.v_scale)
        check_indices("page_table", call.page_table, B=None, max_pages=None)
        batch = call.page_table.shape[0]
        check_indices("cu_seqlens_q", call.cu_seqlens_q, B_plus_1=batch + 1)
        check_indices("seqlens_k", call.key_lengths, B=batch)
    kv_heads, head_dim = call.k.shape[-2:]
    check_heads("q", call.q, Tq=None, Hq=None, D=head_dim)
    q_heads = call.q.shape[1]
    check_head_sizes(q_heads, kv_heads, head_dim, call.v.shape[-1])

    if call.softcap is not None and not 0 < call.softcap < float("inf"):
        raise ValueError(f"softcap is {call.softcap}, expected a positive number or None")
    if call.sinks is not None:
        check_heads("sinks", call.sinks, Hq=q_heads)
    if call.alibi_slopes is not None:
        leading = {"B": call.batch} if call.alibi_slopes.ndim == 2 else {}
        check_heads("alibi_slopes", call.alibi_slopes, **leading, Hq=q_heads)


def _check_packed(call: AttentionCall) -> None:
    check_heads("k", call.k, Tk=None, Hkv=None, D=None)
    check_heads("v", call.v, Tk=call.k.shape[0], Hkv=call.k.shape[1], Dv=None)
    check_heads("q", call.q, Tq=None, Hq=None, D=None)
    check_dtype("k", call.k, (call.q.dtype,))
    check_dtype("v", call.v, (call.q.dtype,))
    check_indices("cu_seqlens_q", call.cu_seqlens_q, B_plus_1=None)
    check_range("cu_seqlens_q's length", call.cu_seqlens_q.shape[0], 1)
    check_indices("cu_seqlens_k", call.key_lengths, B_plus_1=call.batch + 1)


def check_call_values(call: AttentionCall) -> None:
    starts, lengths = host_values(call.cu_seqlens_q), host_values(call.key_lengths)
    check_boundaries("cu_seqlens_q", starts, call.q.shape[0])
    if call.page_table is None:
        check_boundaries("cu_seqlens_k", lengths, call.k.shape[0])
        return
    num_pages, page_size = call.k.shape[:2]
    max_pages = call.page_table.shape[1]
    check_values_in_range("seqlens_k", lengths, 0, max_pages * page_size)
    page_starts = np.arange(max_pages) * page_size
    followed = page_starts < lengths[:, None]
    if call.window_left >= 0:
        first_keys = lengths - np.diff(starts) - call.window_left
        followed &= page_starts + page_size > first_keys[:, None]
    check_values_in_range("page_table", host_values(call.page_table)[followed], 0, num_pages - 1)

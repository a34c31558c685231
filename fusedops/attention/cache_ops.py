"""Writes to the paged KV cache."""

import numpy as np
import torch
from torch import Tensor

from fusedops.attention import reference
from fusedops.attention.call import CacheWrite, QkNorm, RopeTables
from fusedops.attention.checks import (
    check_cache_dtype,
    check_caches,
    check_heads,
    check_indices,
    check_positions,
    check_rope_tables,
)
from fusedops.runtime.checks import check_dtype, check_shape, check_values_in_range, host_values
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Write each token's key and value into its slot of the KV cache, in place.

    This is for inference, and raises if it would cut a gradient.

    Args:
        k: [T, Hkv, D].
        v: [T, Hkv, Dv].
        k_cache, v_cache: [pages, page_size, Hkv, D or Dv], in ``k``'s dtype or fp8.
        slots: [T], each ``page * page_size + offset`` or -1 to skip the token. No duplicates.
        k_scale, v_scale: fp32, scalar or [Hkv]. An fp8 cache holds value / scale, saturated.
    """
    check_cache_dtype("k", k, k_cache)
    _append_kv(CacheWrite(k, v, k_cache, v_cache, slots, k_scale, v_scale))


def norm_rope_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """Run QK-norm (if there are weights), `rope` and `append_kv` in one launch, for the engine.

    The whole head rotates, in halves, and is rounded once. Returns the new ``q``.
    """
    check_cache_dtype("k", k, k_cache)
    return _norm_rope_append(
        CacheWrite(k, v, k_cache, v_cache, slots, k_scale, v_scale),
        q,
        RopeTables(positions, cos, sin),
        QkNorm(q_weight, k_weight, eps),
    )


def _check_write(write: CacheWrite) -> None:
    k, v, k_cache, v_cache, slots, k_scale, v_scale = write
    check_caches(k_cache, v_cache, k_scale, v_scale)
    check_heads("k", k, T=None, Hkv=k_cache.shape[2], D=k_cache.shape[3])
    check_heads("v", v, T=k.shape[0], Hkv=k_cache.shape[2], Dv=v_cache.shape[3])
    check_indices("slots", slots, T=k.shape[0])


def _check_slots(write: CacheWrite) -> None:
    slots, (num_pages, page_size) = host_values(write.slots), write.k_cache.shape[:2]
    check_values_in_range("slots", slots, -1, num_pages * page_size - 1)
    written = np.sort(slots[slots >= 0])
    repeated = written[1:][written[1:] == written[:-1]]
    if repeated.size:
        raise ValueError(f"slots holds {repeated[0]} more than once, expected no duplicates")


def _check_fused(write: CacheWrite, q: Tensor, tables: RopeTables, norm: QkNorm) -> None:
    _check_write(write)
    num_tokens, _, head_dim = write.k.shape
    check_heads("q", q, T=num_tokens, Hq=None, D=head_dim)
    check_rope_tables(tables, num_tokens, head_dim)
    if 2 * tables.cos.shape[1] != head_dim:
        raise ValueError(f"cos rotates {2 * tables.cos.shape[1]} features, expected all {head_dim}")
    for name, weight in (("q_weight", norm.q_weight), ("k_weight", norm.k_weight)):
        if weight is not None:
            check_shape(name, weight, D=head_dim)
            check_dtype(name, weight, (q.dtype, torch.float32))


def _check_fused_values(write: CacheWrite, q: Tensor, tables: RopeTables, norm: QkNorm) -> None:
    _check_slots(write)
    check_positions(tables)


_append_kv = register(
    Op(
        "append_kv",
        reference.append_kv,
        [Implementation("fusedops.attention.kernels.cache.append_kv:append_kv")],
        fake=lambda write: None,
        check=_check_write,
        check_values=_check_slots,
    )
)

_norm_rope_append = register(
    Op(
        "_norm_rope_append",
        reference.norm_rope_append,
        [Implementation("fusedops.attention.kernels.cache.norm_rope_append:norm_rope_append")],
        fake=lambda write, q, tables, norm: q.new_empty(q.shape),
        check=_check_fused,
        check_values=_check_fused_values,
    )
)

"""Writes to the paged cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedops.attention import reference
from fusedops.attention.checks import (
    check_cache_dtype,
    check_caches,
    check_heads,
    check_indices,
    check_rope_tables,
)
from fusedops.runtime.checks import check_dtype, check_shape, check_values_in_range, host_values
from fusedops.runtime.registry import Op, register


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
    """Write each token's key and value into its slot of the caches, in place.

    This is for inference, and raises if it would cut a gradient.

    Args:
        k: [T, Hkv, D].
        v: [T, Hkv, Dv].
        k_cache, v_cache: [pages, page_size, Hkv, D or Dv], in ``k``'s dtype or fp8.
        slots: [T], each ``page * page_size + offset`` or -1 to skip the token. No duplicates.
        k_scale, v_scale: fp32, scalar or [Hkv]. An fp8 cache holds value / scale, saturated.
    """
    check_cache_dtype("k", k, k_cache)
    _append_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale)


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
    """For the engine: per-head `rms_norm` if there are weights, `rope` and `append_kv` in one
    launch, rounded once. The whole head rotates, in halves. Returns the new ``q``.
    """
    check_cache_dtype("k", k, k_cache)
    return _norm_rope_append(
        k, v, k_cache, v_cache, slots, k_scale, v_scale,
        q, positions, cos, sin, q_weight, k_weight, eps,
    )  # fmt: skip


def _check_append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    check_caches(k_cache, v_cache, k_scale, v_scale)
    check_heads("k", k, T=None, Hkv=k_cache.shape[2], D=k_cache.shape[3])
    check_heads("v", v, T=k.shape[0], Hkv=k_cache.shape[2], Dv=v_cache.shape[3])
    check_indices("slots", slots, T=k.shape[0])


def _check_slots(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *_: Any
) -> None:
    values = host_values(slots)
    check_values_in_range("slots", values, -1, k_cache.shape[0] * k_cache.shape[1] - 1)
    written = np.sort(values[values >= 0])
    repeated = written[1:][written[1:] == written[:-1]]
    if repeated.size:
        raise ValueError(f"slots holds {repeated[0]} more than once, expected no duplicates")


def _check_fused(k: Tensor, *args: Any) -> None:
    *cache_args, q, positions, cos, sin, q_weight, k_weight, _ = args
    _check_append(k, *cache_args)
    num_tokens, _, head_dim = k.shape
    check_heads("q", q, T=num_tokens, Hq=None, D=head_dim)
    check_rope_tables(positions, cos, sin, num_tokens, head_dim)
    if 2 * cos.shape[1] != head_dim:
        raise ValueError(f"cos rotates {2 * cos.shape[1]} features, expected all {head_dim}")
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None:
            check_shape(name, weight, D=head_dim)
            check_dtype(name, weight, (q.dtype, torch.float32))


def _check_fused_values(*args: Any) -> None:
    _check_slots(*args)
    positions, cos = args[8:10]
    check_values_in_range("positions", host_values(positions), 0, cos.shape[0] - 1)


def _fake_fused(*args: Any) -> Tensor:
    q = args[7]
    return q.new_empty(q.shape)


_CACHE_WRITE = (
    "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots,"
    " Tensor? k_scale, Tensor? v_scale"
)

_append_kv = register(
    Op(
        f"append_kv({_CACHE_WRITE}) -> ()",
        reference=reference.append_kv,
        kernel="fusedops.attention.kernels.append_kv:append_kv",
        fake=lambda *_: None,
        check=_check_append,
        check_values=_check_slots,
    )
)

_norm_rope_append = register(
    Op(
        f"_norm_rope_append({_CACHE_WRITE}, Tensor q, Tensor positions, Tensor cos, Tensor sin,"
        " Tensor? q_weight, Tensor? k_weight, float eps) -> Tensor",
        reference=reference.norm_rope_append,
        kernel="fusedops.attention.kernels.norm_rope_append:norm_rope_append",
        fake=_fake_fused,
        check=_check_fused,
        check_values=_check_fused_values,
    )
)

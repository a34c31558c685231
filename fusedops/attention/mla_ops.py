"""Multi-head latent attention (MLA) over a paged latent cache."""

from typing import Literal, overload

import torch
from torch import Tensor

from fusedops.attention import reference
from fusedops.attention.call import MlaCall, PlanTables
from fusedops.attention.call_checks import check_call, check_call_values
from fusedops.attention.checks import FP8, MAX_HEAD_DIM, MAX_ROPE_DIM, check_heads
from fusedops.attention.flash_ops import count_pairs
from fusedops.attention.plan import AttentionPlan, check_plan_values, tables_for_call
from fusedops.attention.tiling import suits_hopper_mla
from fusedops.runtime.checks import FLOATS, check_dtype, check_range, check_shape
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.precision import autocast, is_autocasting
from fusedops.runtime.registry import register


# fmt: off
@overload
def mla_attention(
    q_latent: Tensor, q_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, page_table: Tensor,
    cu_seqlens_q: Tensor, seqlens_k: Tensor, *, scale: float, causal: bool,
    plan: AttentionPlan | None = ..., cache_scale: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def mla_attention(
    q_latent: Tensor, q_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, page_table: Tensor,
    cu_seqlens_q: Tensor, seqlens_k: Tensor, *, scale: float, causal: bool,
    plan: AttentionPlan | None = ..., cache_scale: Tensor | None = ..., return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def mla_attention(
    q_latent: Tensor, q_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, page_table: Tensor,
    cu_seqlens_q: Tensor, seqlens_k: Tensor, *, scale: float, causal: bool,
    plan: AttentionPlan | None = ..., cache_scale: Tensor | None = ..., return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def mla_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    *,
    scale: float,
    causal: bool,
    plan: AttentionPlan | None = None,
    cache_scale: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """DeepSeek's multi-head latent attention (MLA), for decode and short speculative chunks.

    A score is scale * (q_latent . latent + q_rope . rope), and the values are the latents. Batches,
    masks and ``lse`` are as in `paged_attention`. It is for inference, and has no gradients.

    Args:
        q_latent: [Tq, Hq, C], with the keys' up-projection folded in. C is at most 512.
        q_rope: [Tq, Hq, R]. R is at most 128.
        latent_cache, rope_cache: [pages, page_size, C] and [pages, page_size, R], in the queries'
            dtype or fp8. They may be views of one tensor.
        scale: it comes from the unfolded head size, and so has no default.
        plan: from `plan_attention`, with ``num_kv_heads=1`` and ``head_dim`` C + R or C.
        cache_scale: an fp32 scalar, for fp8 caches that hold value / cache_scale.

    Returns:
        [Tq, Hq, C] in the queries' dtype, or that and ``lse``.
    """
    are_tensors = isinstance(q_latent, Tensor) and isinstance(latent_cache, Tensor)
    if are_tensors and q_latent.dtype in FLOATS and not is_autocasting(q_latent.device):
        check_dtype("latent_cache", latent_cache, (q_latent.dtype, *FP8))
    mla = MlaCall(
        autocast(q_latent), autocast(q_rope), latent_cache, rope_cache, cache_scale, page_table,
        cu_seqlens_q, seqlens_k, scale, causal,
    )  # fmt: skip
    if plan is None:
        out, lse = _mla_attention(mla)
    else:
        _check_tensors(mla)
        tables = tables_for_call(plan, mla.without_rope(), rope_dim=q_rope.shape[2])
        out, lse = _planned_mla_attention(mla, tables)
    return (out, lse) if return_lse else out


def _check_tensors(mla: MlaCall) -> None:
    check_shape("latent_cache", mla.latent_cache, pages=None, page_size=None, C=None)
    pages, page_size, latent_dim = mla.latent_cache.shape
    check_shape("rope_cache", mla.rope_cache, pages=pages, page_size=page_size, R=None)
    check_range("latent_cache's page size", page_size, 1)
    check_range("the latent size C", latent_dim, 1, MAX_HEAD_DIM)
    check_range("the rotated size R", mla.rope_cache.shape[2], 1, MAX_ROPE_DIM)
    check_dtype("latent_cache", mla.latent_cache, FLOATS + FP8)
    check_dtype("rope_cache", mla.rope_cache, (mla.latent_cache.dtype,))
    check_heads("q_latent", mla.q_latent, Tq=None, Hq=None, C=latent_dim)
    num_tokens, num_heads, _ = mla.q_latent.shape
    check_shape("q_rope", mla.q_rope, Tq=num_tokens, Hq=num_heads, R=mla.rope_cache.shape[2])
    check_dtype("q_rope", mla.q_rope, (mla.q_latent.dtype,))


def _check(mla: MlaCall) -> None:
    _check_tensors(mla)
    if mla.cache_scale is not None:
        if mla.latent_cache.dtype not in FP8:
            raise ValueError(
                f"cache_scale is for fp8 caches, and these are {mla.latent_cache.dtype}"
            )
        check_dtype("cache_scale", mla.cache_scale, (torch.float32,))
        if mla.cache_scale.shape not in ((), (1,)):
            raise ValueError(f"cache_scale has shape {list(mla.cache_scale.shape)}, expected []")
    check_call(mla.without_rope())


def _check_planned_values(mla: MlaCall, plan: PlanTables) -> None:
    check_call_values(mla.without_rope())
    check_plan_values(mla.without_rope(), plan)


def _fake(mla: MlaCall) -> tuple[Tensor, Tensor]:
    q = mla.q_latent
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _flops(mla: MlaCall) -> int:
    _, num_heads, latent_dim = mla.q_latent.shape
    return 2 * count_pairs(mla.without_rope()) * num_heads * (2 * latent_dim + mla.q_rope.shape[2])


_HOPPER = Implementation(
    "fusedops.attention.kernels.forward.sm90_mla:mla_attention",
    supports=suits_hopper_mla,
    is_interpretable=False,
)

_mla_attention = register(
    Op(
        "_mla_attention",
        reference.mla_attention,
        [_HOPPER, Implementation("fusedops.attention.kernels.forward.mla:mla_attention")],
        fake=_fake,
        check=_check,
        check_values=lambda mla: check_call_values(mla.without_rope()),
        flops=_flops,
    )
)

_planned_mla_attention = register(
    Op(
        "_planned_mla_attention",
        reference.planned_mla_attention,
        [_HOPPER, Implementation("fusedops.attention.kernels.forward.mla:planned_mla_attention")],
        fake=lambda mla, plan: _fake(mla),
        check=lambda mla, plan: _check(mla),
        check_values=_check_planned_values,
        flops=lambda mla, plan: _flops(mla),
    )
)

"""The private ops behind packed and paged attention: with a plan, without, and backward."""

import torch
from torch import Tensor

from fusedops.attention import reference, sharding
from fusedops.attention.call import AttentionCall, AttentionGrads, PlanTables
from fusedops.attention.call_checks import check_call, check_call_values
from fusedops.attention.checks import FP8
from fusedops.attention.plan import check_plan_values
from fusedops.attention.tiling import (
    suits_hopper_backward,
    suits_hopper_kernel,
    suits_two_pass_backward,
)
from fusedops.runtime.gradients import Gradient, Grads, refuse_gradients
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


def _fake(call: AttentionCall) -> tuple[Tensor, Tensor]:
    q, rows = call.q, call.q.shape[:2]
    return q.new_empty(*rows, call.v.shape[-1]), q.new_empty(rows, dtype=torch.float32)


def _check_planned_values(call: AttentionCall, plan: PlanTables) -> None:
    check_call_values(call)
    check_plan_values(call, plan)


def _save(
    result: tuple[Tensor, Tensor], call: AttentionCall, plan: PlanTables | None = None
) -> tuple[AttentionCall, Tensor, Tensor]:
    frozen = {"alibi_slopes": call.alibi_slopes, "k_scale": call.k_scale, "v_scale": call.v_scale}
    if call.k.dtype in FP8:
        frozen |= {"an fp8 k_cache": call.k, "an fp8 v_cache": call.v}
    refuse_gradients("attention", frozen)
    out, lse = result
    return call, out, lse


def _backward(
    call: AttentionCall,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    needed: set[str],
) -> Grads:
    needs_kv = "k" in needed or "v" in needed
    return _attention_backward(call, out, lse, grad_out, grad_lse, needs_kv)._asdict()


def _fake_backward(
    call: AttentionCall,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    needs_kv: bool,
) -> AttentionGrads:
    like = call.q, call.k if needs_kv else None, call.v if needs_kv else None, call.sinks
    return AttentionGrads(
        *(call.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in like)
    )


def count_pairs(call: AttentionCall) -> int:
    """Every query-key pair, masked or not, as torch counts for its own attention."""
    q, lengths, table = call.q, call.key_lengths, call.page_table
    if type(lengths) is Tensor and not lengths.is_meta:
        seqlens_k = lengths.diff() if table is None else lengths
        return int((call.cu_seqlens_q.diff().long() * seqlens_k).sum())
    if table is None:  # with no values to read, as if the sequences were alike
        return q.shape[0] * call.k.shape[0] // torch.sym_max(call.batch, 1)
    return q.shape[0] * table.shape[1] * call.k.shape[1]


def _flops(call: AttentionCall, gemms_over_d: int = 1, gemms_over_dv: int = 1) -> int:
    _, q_heads, head_dim = call.q.shape
    per_pair = gemms_over_d * head_dim + gemms_over_dv * call.v.shape[-1]
    return 2 * count_pairs(call) * q_heads * per_pair


_HOPPER = Implementation(
    "fusedops.attention.kernels.forward.sm90:attention",
    supports=suits_hopper_kernel,
    is_interpretable=False,
)

attention = register(
    Op(
        "_attention",
        reference.attention,
        [_HOPPER, Implementation("fusedops.attention.kernels.forward.portable:attention")],
        fake=_fake,
        check=check_call,
        check_values=check_call_values,
        flops=_flops,
        gradient=Gradient(_save, _backward),
        sharding=sharding.attention,
    )
)

planned_attention = register(
    Op(
        "_planned_attention",
        reference.planned_attention,
        [_HOPPER, Implementation("fusedops.attention.kernels.forward.planned:planned_attention")],
        fake=lambda call, plan: _fake(call),
        check=lambda call, plan: check_call(call),
        check_values=_check_planned_values,
        flops=lambda call, plan: _flops(call),
        gradient=Gradient(_save, _backward),
    )
)

_attention_backward = register(
    Op(
        "_attention_backward",
        reference.attention_backward,
        [
            Implementation(
                "fusedops.attention.kernels.backward.sm90:attention_backward",
                supports=suits_hopper_backward,
                is_interpretable=False,
            ),
            Implementation(
                "fusedops.attention.kernels.backward.sm90_two_pass:attention_backward",
                supports=suits_two_pass_backward,
            ),
            Implementation("fusedops.attention.kernels.backward.launcher:attention_backward"),
        ],
        fake=_fake_backward,
        # QK^T, dP and dQ; then dK and dV.
        flops=lambda call, out, lse, grad_out, grad_lse, needs_kv: _flops(
            call, 2 + needs_kv, 1 + needs_kv
        ),
        is_backward=True,
        sharding=sharding.attention_backward,
    )
)

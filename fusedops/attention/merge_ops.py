"""Merging attention's results over two sets of keys."""

import torch
from torch import Tensor

from fusedops.attention import reference, sharding
from fusedops.attention.call import MergeParts
from fusedops.attention.checks import MAX_HEAD_DIM, check_heads
from fusedops.runtime.checks import check_dtype, check_range, check_same_shape, check_shape
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention over the union of two disjoint sets of keys, from the result for each.

    Give sinks to one part only. A part whose lse is -inf adds nothing.

    Args:
        out_a, out_b: [T, H, Dv].
        lse_a, lse_b: [T, H], fp32.

    Returns:
        ``out`` and ``lse``, of the same shapes.
    """
    return _merge_attention(MergeParts(out_a, lse_a, out_b, lse_b))


def _check(parts: MergeParts) -> None:
    out_a, lse_a, out_b, lse_b = parts
    check_heads("out_a", out_a, T=None, H=None, Dv=None)
    check_range("the value head size Dv", out_a.shape[2], 1, 2 * MAX_HEAD_DIM)
    check_same_shape("out_b", out_b, "out_a", out_a)
    check_dtype("out_b", out_b, (out_a.dtype,))
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        check_shape(name, lse, T=out_a.shape[0], H=out_a.shape[1])
        check_dtype(name, lse, (torch.float32,))


def _empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _backward(parts: MergeParts, grad_out: Tensor, grad_lse: Tensor, needed: set[str]) -> Grads:
    return _merge_attention_backward(parts, grad_out, grad_lse)._asdict()


_merge_attention = register(
    Op(
        "merge_attention",
        reference.merge_attention,
        [Implementation("fusedops.attention.kernels.merge_pair:merge_attention")],
        fake=lambda parts: (_empty_like(parts.out_a), _empty_like(parts.lse_a)),
        check=_check,
        gradient=Gradient(lambda result, parts: (parts,), _backward),
        sharding=sharding.merge,
    )
)

_merge_attention_backward = register(
    Op(
        "_merge_attention_backward",
        reference.merge_attention_backward,
        [Implementation("fusedops.attention.kernels.merge_pair:merge_attention_backward")],
        fake=lambda parts, grad_out, grad_lse: MergeParts(*map(_empty_like, parts)),
        is_backward=True,
        sharding=sharding.merge_backward,
    )
)

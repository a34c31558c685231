"""Joining attention over two sets of keys."""

from typing import Any

import torch
from torch import Tensor

from fusedops.attention import reference
from fusedops.attention.checks import MAX_HEAD_DIM, check_heads
from fusedops.runtime.checks import check_dtype, check_range, check_same_shape, check_shape
from fusedops.runtime.registry import Gradient, Op, register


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
    return _merge_attention(out_a, lse_a, out_b, lse_b)


def _check(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> None:
    check_heads("out_a", out_a, T=None, H=None, Dv=None)
    check_range("the value head size Dv", out_a.shape[2], 1, 4 * MAX_HEAD_DIM)
    check_same_shape("out_b", out_b, "out_a", out_a)
    check_dtype("out_b", out_b, (out_a.dtype,))
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        check_shape(name, lse, T=out_a.shape[0], H=out_a.shape[1])
        check_dtype(name, lse, (torch.float32,))


def _fresh(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor, ...]:
    return _merge_attention_backward(*ctx.saved_tensors, grad_out, grad_lse)


_PARTS = "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b"

_merge_attention = register(
    Op(
        f"merge_attention({_PARTS}) -> (Tensor, Tensor)",
        reference=reference.merge_attention,
        kernel="fusedops.attention.kernels.merge_pair:merge_attention",
        fake=lambda *parts: _fresh(*parts[:2]),
        check=_check,
        gradient=Gradient(_save, _backward),
    )
)

_merge_attention_backward = register(
    Op(
        f"_merge_attention_backward({_PARTS}, Tensor grad_out, Tensor grad_lse)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        reference=reference.merge_attention_backward,
        kernel="fusedops.attention.kernels.merge_pair:merge_attention_backward",
        fake=lambda *args: _fresh(*args[:4]),
    )
)

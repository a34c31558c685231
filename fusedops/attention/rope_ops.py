"""Rotary position embedding."""

from typing import Any

from torch import Tensor

from fusedops.attention import reference
from fusedops.attention.checks import check_heads, check_rope_tables
from fusedops.runtime.checks import check_dtype, check_values_in_range, host_values
from fusedops.runtime.registry import Gradient, Op, gradient_refusal, register


def rope(
    q: Tensor, k: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Rotate the first R features of each head, in fp32. No input is changed.

    Args:
        q: [T, Hq, D].
        k: [T, Hkv, D], in ``q``'s dtype.
        positions: [T], each token's row of the tables.
        cos, sin: [max_position, R / 2]. They take no gradient.
        interleaved: pair feature 2i with 2i + 1 (GPT-J), rather than i with i + R / 2 (Llama).

    Returns:
        The rotated ``q`` and ``k``.
    """
    return _rope(q, k, positions, cos, sin, interleaved, False)


def _check(q: Tensor, k: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *_: bool) -> None:
    check_heads("q", q, T=None, Hq=None, D=None)
    check_heads("k", k, T=q.shape[0], Hkv=None, D=q.shape[2])
    check_dtype("k", k, (q.dtype,))
    check_rope_tables(positions, cos, sin, q.shape[0], q.shape[2])


def _check_values(q: Tensor, k: Tensor, positions: Tensor, cos: Tensor, *_: Any) -> None:
    check_values_in_range("positions", host_values(positions), 0, cos.shape[0] - 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, positions, cos, sin, ctx.interleaved, ctx.inverse = inputs
    for name, table in (("cos", cos), ("sin", sin)):
        if table.requires_grad:
            raise gradient_refusal("rope", name)
    ctx.save_for_backward(positions, cos, sin)


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
    # A rotation's transpose is the rotation by the opposite angle.
    grads = _rope(grad_q, grad_k, *ctx.saved_tensors, ctx.interleaved, not ctx.inverse)
    return *grads, None, None, None, None, None


_rope = register(
    Op(
        "_rope(Tensor q, Tensor k, Tensor positions, Tensor cos, Tensor sin, bool interleaved,"
        " bool inverse) -> (Tensor, Tensor)",
        reference=reference.rope,
        kernel="fusedops.attention.kernels.rope:rope",
        fake=lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape)),
        check=_check,
        check_values=_check_values,
        gradient=Gradient(_save, _backward),
    )
)

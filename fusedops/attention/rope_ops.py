"""Rotary position embedding."""

from torch import Tensor

from fusedops.attention import reference, sharding
from fusedops.attention.call import RopeTables
from fusedops.attention.checks import check_heads, check_positions, check_rope_tables
from fusedops.runtime.checks import check_dtype
from fusedops.runtime.gradients import Gradient, Grads, refuse_gradients
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.registry import register


def rope(
    q: Tensor, k: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Apply RoPE to the first R features of each head, in fp32. No input is changed.

    Args:
        q: [T, Hq, D].
        k: [T, Hkv, D], in ``q``'s dtype.
        positions: [T], each token's row of the tables.
        cos, sin: [max_position, R / 2]. They take no gradient.
        interleaved: pair feature 2i with 2i + 1 (GPT-J), rather than i with i + R / 2 (Llama).

    Returns:
        The rotated ``q`` and ``k``.
    """
    return _rope(q, k, RopeTables(positions, cos, sin), interleaved, False)


def _check(q: Tensor, k: Tensor, tables: RopeTables, interleaved: bool, inverse: bool) -> None:
    check_heads("q", q, T=None, Hq=None, D=None)
    check_heads("k", k, T=q.shape[0], Hkv=None, D=q.shape[2])
    check_dtype("k", k, (q.dtype,))
    check_rope_tables(tables, q.shape[0], q.shape[2])


def _save(
    result: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    tables: RopeTables,
    interleaved: bool,
    inverse: bool,
) -> tuple[RopeTables, bool, bool]:
    refuse_gradients("rope", tables._asdict())
    return tables, interleaved, inverse


def _backward(
    tables: RopeTables,
    interleaved: bool,
    inverse: bool,
    grad_q: Tensor,
    grad_k: Tensor,
    needed: set[str],
) -> Grads:
    # A rotation's transpose is the rotation by the opposite angle.
    grad_q, grad_k = _rope(grad_q, grad_k, tables, interleaved, not inverse)
    return {"q": grad_q, "k": grad_k}


_rope = register(
    Op(
        "_rope",
        reference.rope,
        [Implementation("fusedops.attention.kernels.cache.rope:rope")],
        fake=lambda q, k, tables, interleaved, inverse: (
            q.new_empty(q.shape),
            k.new_empty(k.shape),
        ),
        check=_check,
        check_values=lambda q, k, tables, interleaved, inverse: check_positions(tables),
        gradient=Gradient(_save, _backward),
        sharding=sharding.rope,
    )
)

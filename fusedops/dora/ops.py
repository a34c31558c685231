"""DoRA's two ops: the row norms of W + s B A, and the layer's output from its parts."""

from typing import Any

import torch
from torch import Tensor

from fusedops.dora import reference, sharding
from fusedops.dora.call import ComposeCall, empty_grads
from fusedops.gemm.formats.tensors import QuantizedWeight, unwrap_weight
from fusedops.runtime.checks import (
    FLOATS,
    check_dtype,
    check_not_scalar,
    check_same_shape,
    check_shape,
)
from fusedops.runtime.gradients import Gradient, Grads
from fusedops.runtime.op import Implementation, Op
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import register


def dora_norm(
    weight: Tensor | QuantizedWeight, lora_a: Tensor, lora_b: Tensor, scaling: float = 1.0
) -> Tensor:
    """The L2 norm of each row of ``weight + scaling * lora_b @ lora_a``, without that product.

    DoRA treats the norm as a constant, so it has no gradient: call it under ``torch.no_grad()``.

    Args:
        weight: [N, K], of any float dtype and strides, or quantized. Autocast doesn't copy it.
        lora_a: [r, K]. Its product with ``weight`` is taken in its dtype.
        lora_b: [N, r], in ``lora_a``'s dtype.
        scaling: LoRA's alpha / r.

    Returns:
        [N], in fp32.
    """
    factors = autocast(lora_a), autocast(lora_b)
    if isinstance(weight, QuantizedWeight):
        return _dora_norm_quantized(*factors, unwrap_weight(weight), scaling)
    return _dora_norm(*factors, weight, scaling)


def dora_compose(
    base: Tensor,
    lora: Tensor,
    magnitude: Tensor,
    norm: Tensor,
    *,
    bias: Tensor | None = None,
    dropped_base: Tensor | None = None,
) -> Tensor:
    """A DoRA layer's output, ``magnitude / norm * (base - bias + lora) + bias``, in one pass.

    It is computed in fp32 as ``base + lora + (magnitude - norm) / norm * (base - bias + lora)``,
    which keeps a scale's small distance from 1. Where ``norm`` is zero the scale is 1.

    Args:
        base: [..., N], the base layer's output, with its bias.
        lora: [..., N], the adapter's output times its scaling. It is fp32 or in ``base``'s dtype.
        magnitude: [N].
        norm: [N], from `dora_norm`.
        bias: [N], the base layer's bias, which is not rescaled.
        dropped_base: like ``base``. If the adapter's input had dropout, this is the base layer's
            output for that input, and it takes the place of ``base`` in the last term, as in PEFT.

    Returns:
        [..., N], in ``base``'s dtype.
    """
    return _dora_compose(ComposeCall(base, lora, magnitude, norm, bias, dropped_base))


def _check_factors(lora_a: Tensor, lora_b: Tensor, weight: Any, scaling: float) -> None:
    check_shape("weight", weight, N=None, K=None)
    check_shape("lora_a", lora_a, r=None, K=weight.shape[1])
    check_dtype("lora_a", lora_a, FLOATS)
    check_shape("lora_b", lora_b, N=weight.shape[0], r=lora_a.shape[0])
    check_dtype("lora_b", lora_b, (lora_a.dtype,))


def _check_norm(lora_a: Tensor, lora_b: Tensor, weight: Tensor, scaling: float) -> None:
    _check_factors(lora_a, lora_b, weight, scaling)
    check_dtype("weight", weight, FLOATS)


def _fake_norm(lora_a: Tensor, lora_b: Tensor, weight: Any, scaling: float) -> Tensor:
    return lora_b.new_empty(lora_b.shape[0], dtype=torch.float32)


def _norm_flops(lora_a: Tensor, lora_b: Tensor, weight: Any, scaling: float) -> int:
    (n, rank), k = lora_b.shape, lora_a.shape[1]
    return 2 * rank * (n * k + rank * k + rank * n)


_dora_norm = register(
    Op(
        "_dora_norm",
        reference.dora_norm,
        [Implementation("fusedops.dora.kernels.norm:dora_norm")],
        fake=_fake_norm,
        check=_check_norm,
        flops=_norm_flops,
        sharding=sharding.dora_norm,
    )
)

_dora_norm_quantized = register(
    Op(
        "_dora_norm_quantized",
        reference.dora_norm_quantized,
        [Implementation("fusedops.dora.kernels.norm:dora_norm_quantized")],
        fake=_fake_norm,
        check=_check_factors,
        flops=_norm_flops,
    )
)


def _check_compose(call: ComposeCall) -> None:
    check_not_scalar("base", call.base)
    check_dtype("base", call.base, FLOATS)
    check_same_shape("lora", call.lora, "base", call.base)
    check_dtype("lora", call.lora, (call.base.dtype, torch.float32))
    for name, vector in (("magnitude", call.magnitude), ("norm", call.norm), ("bias", call.bias)):
        if vector is not None:
            check_shape(name, vector, N=call.base.shape[-1])
            check_dtype(name, vector, FLOATS)
    if call.dropped_base is not None:
        check_same_shape("dropped_base", call.dropped_base, "base", call.base)
        check_dtype("dropped_base", call.dropped_base, (call.base.dtype,))


def _save(y: Tensor, call: ComposeCall) -> tuple[ComposeCall]:
    # Backward reads only the output that is rescaled, so the other isn't kept.
    return (call._replace(base=call.rescaled),)


def _backward(call: ComposeCall, grad_y: Tensor, needed: set[str]) -> Grads:
    grads = _dora_compose_backward(grad_y, call)._asdict()
    grads["base"] = grads["lora"] if call.dropped_base is None else grad_y
    if "norm" in needed:
        grads["norm"] = -grads["magnitude"] * call.magnitude * reference.inverse_of(call.norm)
    return grads


_dora_compose = register(
    Op(
        "_dora_compose",
        reference.dora_compose,
        [Implementation("fusedops.dora.kernels.compose:dora_compose")],
        fake=lambda call: call.base.new_empty(call.base.shape),
        check=_check_compose,
        gradient=Gradient(_save, _backward),
        sharding=sharding.dora_compose,
    )
)

_dora_compose_backward = register(
    Op(
        "_dora_compose_backward",
        reference.dora_compose_backward,
        [Implementation("fusedops.dora.kernels.compose:dora_compose_backward")],
        fake=lambda grad_y, call: empty_grads(call),
        is_backward=True,
        sharding=sharding.dora_compose_backward,
    )
)

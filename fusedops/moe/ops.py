"""Routing, the grouped product and the whole expert layer."""

from typing import Any

import torch
from torch import Tensor

from fusedops.moe import reference
from fusedops.runtime.checks import (
    FLOATS,
    INDICES,
    check_ascending,
    check_choice,
    check_dtype,
    check_range,
    check_shape,
    check_values_in_range,
    host_values,
)
from fusedops.runtime.precision import autocast
from fusedops.runtime.registry import Op, register

# Kernels hold one value an expert in registers.
MAX_EXPERTS = 1024


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts, best first. Ties go to the lower id.

    Args:
        logits: [T, E], with E up to 1,024.
        scoring: ``"softmax"`` or ``"sigmoid"``, which turns logits into scores.
        renormalize: make the chosen scores sum to 1.
        bias: [E], added to the scores to choose. It never enters the weights.
        num_groups, top_groups: cut the experts into equal runs, rank each by the sum of its two
            best biased scores, and choose only from the best ``top_groups``.
        scale: multiplies the weights, last.

    Returns:
        ``weights`` [T, top_k] in fp32, and ``ids`` [T, top_k] in int32.
    """
    return _route(logits, top_k, scoring, renormalize, bias, num_groups, top_groups, scale)


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each run of rows by its own matrix: ``x[start:end] @ w[e].T``.

    Args:
        x: [T, K].
        w: [E, N, K], in ``x``'s dtype and with any strides. E is at most 1,024.
        offsets: [E], the row at which each group ends. Rows past the last give zeros.

    Returns:
        [T, N].
    """
    return _grouped_gemm(autocast(x), autocast(w), offsets)


def fused_moe(x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Send each token through its experts' gated MLPs, and add their weighted outputs.

    No token is dropped, and nothing is read on the host.

    Args:
        x: [T, H].
        w_gate_up: [E, 2I, H], gate first, with any strides. E is at most 1,024.
        w_down: [E, H, I], with any strides.
        weights: [T, k].
        ids: [T, k]. An id outside [0, E) skips its slot.

    Returns:
        [T, H], in ``x``'s dtype.
    """
    return _fused_moe(autocast(x), autocast(w_gate_up), autocast(w_down), weights, ids)


def _check_route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None,
    num_groups: int,
    top_groups: int,
    scale: float,
) -> None:
    check_shape("logits", logits, T=None, E=None)
    check_dtype("logits", logits, FLOATS)
    num_experts = logits.shape[1]
    check_range("logits' number of experts", num_experts, 1, MAX_EXPERTS)
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    if bias is not None:
        check_shape("bias", bias, E=num_experts)
        check_dtype("bias", bias, FLOATS)
    if num_groups < 1 or num_experts % num_groups:
        raise ValueError(f"num_groups is {num_groups}, expected a divisor of E={num_experts}")
    check_range("top_groups", top_groups, 1, num_groups)
    check_range("top_k", top_k, 1, num_experts // num_groups * top_groups)


def _fake_route(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _check_experts(name: str, w: Tensor, x: Tensor, **dims: int | None) -> None:
    check_shape(name, w, **dims)
    check_dtype("x", x, FLOATS)
    check_dtype(name, w, (x.dtype,))
    check_range(f"{name}'s number of experts", w.shape[0], 0, MAX_EXPERTS)


def _check_grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> None:
    check_shape("x", x, T=None, K=None)
    _check_experts("w", w, x, E=None, N=None, K=x.shape[1])
    check_shape("offsets", offsets, E=w.shape[0])
    check_dtype("offsets", offsets, INDICES)


def _check_offsets(x: Tensor, w: Tensor, offsets: Tensor) -> None:
    ends = host_values(offsets)
    check_values_in_range("offsets", ends, 0, x.shape[0])
    check_ascending("offsets", ends)


def _check_fused_moe(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor
) -> None:
    check_shape("x", x, T=None, H=None)
    num_tokens, hidden = x.shape
    _check_experts("w_down", w_down, x, E=None, H=hidden, I=None)
    num_experts, _, width = w_down.shape
    _check_experts("w_gate_up", w_gate_up, x, E=num_experts, twice_I=2 * width, H=hidden)
    check_shape("ids", ids, T=num_tokens, k=None)
    check_dtype("ids", ids, INDICES)
    check_shape("weights", weights, T=num_tokens, k=ids.shape[1])
    check_dtype("weights", weights, FLOATS)


_route = register(
    Op(
        "route(Tensor logits, int top_k, str scoring, bool renormalize, Tensor? bias,"
        " int num_groups, int top_groups, float scale) -> (Tensor, Tensor)",
        reference=reference.route,
        kernel="fusedops.moe.kernels.route:route",
        fake=_fake_route,
        check=_check_route,
    )
)

_grouped_gemm = register(
    Op(
        "grouped_gemm(Tensor x, Tensor w, Tensor offsets) -> Tensor",
        reference=reference.grouped_gemm,
        kernel="fusedops.moe.kernels.grouped_gemm:grouped_gemm",
        fake=lambda x, w, offsets: x.new_empty(x.shape[0], w.shape[1]),
        check=_check_grouped_gemm,
        check_values=_check_offsets,
    )
)

_fused_moe = register(
    Op(
        "_fused_moe(Tensor x, Tensor w_gate_up, Tensor w_down, Tensor weights, Tensor ids)"
        " -> Tensor",
        reference=reference.fused_moe,
        kernel="fusedops.moe.kernels.layer:fused_moe",
        fake=lambda x, *_: x.new_empty(x.shape),
        check=_check_fused_moe,
    )
)

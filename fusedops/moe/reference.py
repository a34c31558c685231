"""Routing and experts in plain PyTorch."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from fusedops.activation.reference import gate_and_up, gated, gated_backward
from fusedops.gemm.reference import quantize_activation, w4a4_gemm
from fusedops.moe.call import Int4Parts, Layer, SortedSlots, split_layer
from fusedops.runtime.precision import widen


def route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None,
    num_groups: int,
    top_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    logits = widen(logits)
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    biased = scores if bias is None else scores + bias
    # Logits rank as their scores do, and don't saturate into false ties.
    merit = _nan_last(logits if bias is None else biased)
    if top_groups < num_groups:
        grouped = rearrange(_nan_last(biased), "t (g e) -> t g e", g=num_groups)
        group_merit = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
        kept = torch.zeros_like(group_merit, dtype=torch.bool)
        kept.scatter_(1, _best(_nan_last(group_merit), top_groups), True)
        merit = merit.masked_fill(~repeat(kept, "t g -> t (g e)", e=grouped.shape[-1]), -torch.inf)
    ids = _best(merit, top_k)
    weights = scores.gather(1, ids)
    if renormalize:
        # From logarithms, so that scores which all underflow still share the weight.
        chosen = logits.gather(1, ids)
        weights = (chosen if scoring == "softmax" else F.logsigmoid(chosen)).softmax(-1)
    return weights * scale, ids.int().contiguous()


def route_backward(
    logits: Tensor, ids: Tensor, grad_weights: Tensor, scoring: str, renormalize: bool, scale: float
) -> Tensor:
    wide, ids = widen(logits), ids.long()
    grads = torch.zeros_like(wide).scatter(1, ids, grad_weights * scale)
    if scoring == "sigmoid" and not renormalize:
        grads *= wide.sigmoid()
    else:
        logs = wide if scoring == "softmax" else F.logsigmoid(wide)
        if renormalize:
            logs = torch.full_like(logs, -torch.inf).scatter(1, ids, logs.gather(1, ids))
        shares = logs.softmax(-1)
        grads = shares * (grads - (shares * grads).sum(-1, keepdim=True))
    if scoring == "sigmoid":
        grads *= (-wide).sigmoid()
    return grads.to(logits.dtype).contiguous()


def _nan_last(merit: Tensor) -> Tensor:
    """NaN and -inf rank last, yet above the -inf that marks an expert as out of the running."""
    lowest = torch.finfo(merit.dtype).min
    return merit.nan_to_num(nan=lowest, neginf=lowest, posinf=torch.inf)


def _best(merit: Tensor, count: int) -> Tensor:
    return merit.argsort(dim=-1, descending=True, stable=True)[:, :count]


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    y = x.new_zeros(x.shape[0], w.shape[1])
    for expert, rows in _groups(offsets):
        y[rows] = F.linear(x[rows], w[expert])
    return y


def grouped_weight_grad(grad_y: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    grad_w = x.new_zeros(len(offsets), grad_y.shape[1], x.shape[1])
    for expert, rows in _groups(offsets):
        grad_w[expert] = grad_y[rows].T @ x[rows]
    return grad_w


def fused_moe(*args: Any) -> tuple[Tensor, ...]:
    layer, (for_backward,) = split_layer(args)

    def linear(w: Tensor, bias: Tensor | None) -> Callable[[Tensor, int], Tensor]:
        return lambda x, e: F.linear(x, w[e], None if bias is None else bias[e].to(x.dtype))

    linears = linear(layer.w_gate_up, layer.gate_up_bias), linear(layer.w_down, layer.down_bias)
    return _run_layer(layer, *linears, for_backward)


def fused_moe_int4(*args: Any) -> Tensor:
    layer, (*parts, bits) = split_layer(args)

    def linear(codes: Tensor, w: Int4Parts, bias: Tensor | None) -> Callable[[Tensor, int], Tensor]:
        return lambda x, e: w4a4_gemm(
            *quantize_activation(x, *w.rounding(bits)),
            codes[e], w.row_scales[e], w.group_scales[e], None if bias is None else bias[e],
            w.group_size, x.dtype,
        )  # fmt: skip

    gate_up = linear(layer.w_gate_up, Int4Parts(*parts[:5]), layer.gate_up_bias)
    down = linear(layer.w_down, Int4Parts(*parts[5:]), layer.down_bias)
    return _run_layer(layer, gate_up, down, False)[0]


def fused_moe_backward(*args: Any) -> tuple[Tensor, ...]:
    layer, (pre_activation, offsets, slot_of_row, _, grad_y, needed, transposed) = split_layer(args)
    x, dtype, top_k = layer.x, layer.x.dtype, layer.ids.shape[1]
    grad_x, grad_weights = (widen(t.new_zeros(t.shape)) for t in (x, layer.weights))
    wanted = [name for name, is_needed in zip(Layer._fields, needed, strict=False) if is_needed]
    grads = {
        name: torch.zeros_like(getattr(layer, name), memory_format=torch.contiguous_format)
        for name in wanted
    }
    for expert, rows in _groups(offsets):
        slots = slot_of_row[rows].long()
        tokens, weights = slots // top_k, widen(layer.weights.flatten()[slots, None])
        gate, up = _gate_and_up(widen(pre_activation[rows]), layer.interleaved)
        hidden, grad_out = gated(gate, up, layer.activation), grad_y[tokens]
        # Formed once, this gives both the routing weight's gradient and the activation's.
        unweighted = widen(grad_out) @ widen(layer.w_down[expert])
        grad_weights.view(-1)[slots] = (unweighted * hidden).sum(-1)
        if layer.down_bias is not None:
            grad_weights.view(-1)[slots] += widen(grad_out) @ widen(layer.down_bias[expert])
        halves = gated_backward(unweighted * weights, gate, up, layer.activation)
        grad_pre = torch.stack(halves, dim=-1 if layer.interleaved else -2).flatten(1).to(dtype)
        grad_x.index_add_(0, tokens, widen(grad_pre @ layer.w_gate_up[expert]))
        if "w_gate_up" in grads:
            grads["w_gate_up"][expert] = grad_pre.T @ x[tokens]
        if "w_down" in grads:
            grads["w_down"][expert] = grad_out.T @ (hidden * weights).to(dtype)
        if "gate_up_bias" in grads:
            grads["gate_up_bias"][expert] = widen(grad_pre).sum(0)
        if "down_bias" in grads:
            grads["down_bias"][expert] = (grad_out * weights).sum(0)
    grads |= {"x": grad_x.to(dtype), "weights": grad_weights.to(layer.weights.dtype)}
    for name, flag in zip(("w_gate_up", "w_down"), transposed, strict=True):
        if flag and name in grads:
            grads[name] = grads[name].mT.contiguous()
    names = Layer._fields[: len(needed)]
    return tuple(grads[name] if name in wanted else x.new_empty(0) for name in names)


def _run_layer(
    layer: Layer,
    gate_up: Callable[[Tensor, int], Tensor],
    down: Callable[[Tensor, int], Tensor],
    for_backward: bool,
) -> tuple[Tensor, ...]:
    x, (num_experts, columns, _) = layer.x, layer.w_gate_up.shape
    order = _sort_slots(layer.ids, num_experts)
    y = widen(x.new_zeros(x.shape))
    kept = x.new_zeros(layer.ids.numel() if for_backward else 0, columns)
    for expert, rows in _groups(order.offsets):
        slots = order.slot_of_row[rows]
        tokens = slots // layer.ids.shape[1]
        pre_activation = gate_up(x[tokens], expert)
        if for_backward:
            kept[rows] = pre_activation
        gate, up = _gate_and_up(widen(pre_activation), layer.interleaved)
        out = down(gated(gate, up, layer.activation).to(x.dtype), expert)
        y.index_add_(0, tokens, widen(out) * layer.weights.flatten()[slots, None])
    return y.to(x.dtype), kept, *order


def _sort_slots(ids: Tensor, num_experts: int) -> SortedSlots:
    is_skipped = ((ids < 0) | (ids >= num_experts)).flatten()
    experts = ids.flatten().masked_fill(is_skipped, num_experts)
    slot_of_row = experts.argsort(stable=True)
    offsets = experts.bincount(minlength=num_experts + 1)[:-1].cumsum(0)
    row_of_slot = slot_of_row.argsort().masked_fill(is_skipped, -1)
    return SortedSlots(offsets.int(), slot_of_row.int(), row_of_slot.int())


def _groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and its rows."""
    for expert, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
        if start < end:
            yield expert, slice(start, end)


def _gate_and_up(both: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    return (both[:, ::2], both[:, 1::2]) if interleaved else gate_and_up(both, None)

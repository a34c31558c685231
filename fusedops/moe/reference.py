"""Routing and experts in plain PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from fusedops.activation.reference import gate_and_up, gated, gated_backward
from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.reference import quantized_linear
from fusedops.moe.call import (
    NO_LORA,
    ActBits,
    ExpertLora,
    LoraGrads,
    MoeCall,
    MoeGrads,
    MoeResult,
    Router,
    SortedAssignments,
    empty_lora_grads,
)
from fusedops.runtime.precision import widen

# From an expert's rows and its index, one of its projections.
ExpertLinear = Callable[[Tensor, int], Tensor]


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    top_k, scoring, renormalize, bias, num_groups, top_groups, scale = router
    logits = widen(logits)
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    biased = scores if bias is None else scores + bias
    # Logits rank as their scores do, and don't saturate into false ties.
    priority = _nan_last(logits if bias is None else biased)
    if top_groups < num_groups:
        grouped = rearrange(_nan_last(biased), "t (g e) -> t g e", g=num_groups)
        group_score = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
        kept = torch.zeros_like(group_score, dtype=torch.bool)
        kept.scatter_(1, _best(_nan_last(group_score), top_groups), True)
        priority = priority.masked_fill(
            ~repeat(kept, "t g -> t (g e)", e=grouped.shape[-1]), -torch.inf
        )
    ids = _best(priority, top_k)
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
        probs = logs.softmax(-1)
        grads = probs * (grads - (probs * grads).sum(-1, keepdim=True))
    if scoring == "sigmoid":
        grads *= (-wide).sigmoid()
    return grads.to(logits.dtype).contiguous()


def _nan_last(priority: Tensor) -> Tensor:
    """NaN and -inf rank last, yet above the -inf that marks an expert as excluded."""
    lowest = torch.finfo(priority.dtype).min
    return priority.nan_to_num(nan=lowest, neginf=lowest, posinf=torch.inf)


def _best(priority: Tensor, count: int) -> Tensor:
    return priority.argsort(dim=-1, descending=True, stable=True)[:, :count]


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


def fused_moe(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, for_backward: bool
) -> MoeResult:
    return fused_moe_lora(x, w_gate_up, w_down, call, NO_LORA, for_backward)


def fused_moe_lora(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    call: MoeCall,
    lora: ExpertLora,
    for_backward: bool,
) -> MoeResult:
    def linear(w: Tensor, bias: Tensor | None) -> ExpertLinear:
        return lambda x, e: F.linear(x, w[e], None if bias is None else bias[e].to(x.dtype))

    gate_up, down = linear(w_gate_up, call.gate_up_bias), linear(w_down, call.down_bias)
    return _run_experts(x, gate_up, down, w_gate_up.shape, call, lora, for_backward)


def fused_moe_quantized(
    x: Tensor,
    w_gate_up: PackedWeight,
    w_down: PackedWeight,
    call: MoeCall,
    bits: ActBits,
    for_backward: bool,
) -> MoeResult:
    return fused_moe_quantized_lora(x, w_gate_up, w_down, call, NO_LORA, bits, for_backward)


def fused_moe_quantized_lora(
    x: Tensor,
    w_gate_up: PackedWeight,
    w_down: PackedWeight,
    call: MoeCall,
    lora: ExpertLora,
    bits: ActBits,
    for_backward: bool,
) -> MoeResult:
    def linear(w: PackedWeight, biases: Tensor | None, act_bits: int) -> ExpertLinear:
        return lambda x, e: quantized_linear(
            x, w.expert(e), None if biases is None else biases[e], act_bits
        )

    gate_up = linear(w_gate_up, call.gate_up_bias, bits.gate_up_bits)
    down = linear(w_down, call.down_bias, bits.down_bits)
    return _run_experts(x, gate_up, down, w_gate_up.shape, call, lora, for_backward)


def fused_moe_quantized_backward(
    grad_y: Tensor,
    w_gate_up: PackedWeight,
    w_down: PackedWeight,
    call: MoeCall,
    pre_activation: Tensor,
    assignments: SortedAssignments,
    needed: Sequence[bool],
) -> MoeGrads:
    """Straight through: the backward of float experts that hold the dequantized weights."""
    gate_up, down = (w.dequantize().to(grad_y.dtype) for w in (w_gate_up, w_down))
    # Only the weights' own gradients would read x, so grad_y stands in for its shape.
    return fused_moe_backward(
        grad_y, gate_up, down, call, pre_activation, assignments, grad_y, needed, (False, False)
    )


def fused_moe_backward(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    call: MoeCall,
    pre_activation: Tensor,
    assignments: SortedAssignments,
    grad_y: Tensor,
    needed: Sequence[bool],
    transposed: Sequence[bool],
) -> MoeGrads:
    """`needed` has a flag for each of `MoeGrads`, and `transposed` one for each weight."""
    grads = fused_moe_lora_backward(
        x, w_gate_up, w_down, call, NO_LORA, pre_activation, assignments, grad_y, needed
    ).without_lora()
    for name, is_transposed in zip(("w_gate_up", "w_down"), transposed, strict=True):
        if is_transposed and getattr(MoeGrads(*needed), name):
            grads = grads._replace(**{name: getattr(grads, name).mT.contiguous()})
    return grads


def fused_moe_quantized_lora_backward(
    x: Tensor, w_gate_up: PackedWeight, w_down: PackedWeight, call: MoeCall, lora: ExpertLora,
    pre_activation: Tensor, assignments: SortedAssignments, grad_y: Tensor, needed: Sequence[bool],
) -> LoraGrads:  # fmt: skip
    gate_up, down = (w.dequantize().to(x.dtype) for w in (w_gate_up, w_down))
    return fused_moe_lora_backward(
        x, gate_up, down, call, lora, pre_activation, assignments, grad_y, needed
    )


def fused_moe_lora_backward(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, call: MoeCall, lora: ExpertLora,
    pre_activation: Tensor, assignments: SortedAssignments, grad_y: Tensor, needed: Sequence[bool],
) -> LoraGrads:  # fmt: skip
    needs, top_k = LoraGrads(*needed), call.ids.shape[1]
    empty = empty_lora_grads(x, w_gate_up, w_down, call, lora, needed)
    grads = LoraGrads._make(tensor.zero_() for tensor in empty)
    grad_x, grad_weights = (widen(t.new_zeros(t.shape)) for t in (x, call.weights))
    for expert, rows in _groups(assignments.offsets):
        own = assignments.assignment_of_row[rows].long()
        tokens, weights = own // top_k, widen(call.weights.flatten()[own, None])
        gate, up = _gate_and_up(widen(pre_activation[rows]), call.interleaved)
        hidden, grad_out = gated(gate, up, call.activation), grad_y[tokens]
        # Formed once, this gives both the routing weight's gradient and the activation's.
        unweighted = widen(grad_out) @ widen(w_down[expert])
        weighted_hidden = (hidden * weights).to(x.dtype)
        if lora.down_a is not None and lora.down_b is not None:
            shrunk_grad = grad_out @ lora.down_b[expert]
            unweighted += widen(shrunk_grad) @ widen(lora.down_a[expert])
            if needs.down_a:
                grads.down_a[expert] = shrunk_grad.T @ weighted_hidden
            if needs.down_b:
                grads.down_b[expert] = grad_out.T @ (weighted_hidden @ lora.down_a[expert].T)
        grad_weights.view(-1)[own] = (unweighted * hidden).sum(-1)
        if call.down_bias is not None:
            grad_weights.view(-1)[own] += widen(grad_out) @ widen(call.down_bias[expert])
        halves = gated_backward(unweighted * weights, gate, up, call.activation)
        grad_pre = torch.stack(halves, dim=-1 if call.interleaved else -2).flatten(1).to(x.dtype)
        grad_x.index_add_(0, tokens, widen(grad_pre @ w_gate_up[expert]))
        if lora.gate_up_a is not None and lora.gate_up_b is not None:
            shrunk_grad = grad_pre @ lora.gate_up_b[expert]
            grad_x.index_add_(0, tokens, widen(shrunk_grad @ lora.gate_up_a[expert]))
            if needs.gate_up_a:
                grads.gate_up_a[expert] = shrunk_grad.T @ x[tokens]
            if needs.gate_up_b:
                grads.gate_up_b[expert] = grad_pre.T @ (x[tokens] @ lora.gate_up_a[expert].T)
        if needs.w_gate_up:
            grads.w_gate_up[expert] = grad_pre.T @ x[tokens]
        if needs.w_down:
            grads.w_down[expert] = grad_out.T @ weighted_hidden
        if needs.gate_up_bias:
            grads.gate_up_bias[expert] = widen(grad_pre).sum(0)
        if needs.down_bias:
            grads.down_bias[expert] = (grad_out * weights).sum(0)
    if needs.x:
        grads.x.copy_(grad_x)
    if needs.weights:
        grads.weights.copy_(grad_weights)
    return grads


def _adapted(linear: ExpertLinear, a: Tensor | None, b: Tensor | None) -> ExpertLinear:
    if a is None or b is None:
        return linear
    return lambda x, e: torch.addmm(linear(x, e), x @ a[e].T, b[e].T)


def _run_experts(
    x: Tensor,
    gate_up: ExpertLinear,
    down: ExpertLinear,
    gate_up_shape: torch.Size,
    call: MoeCall,
    lora: ExpertLora,
    for_backward: bool,
) -> MoeResult:
    num_experts, gate_up_size, _ = gate_up_shape
    gate_up, down = _adapted(gate_up, *lora[:2]), _adapted(down, *lora[2:])
    assignments = sort_assignments(call.ids, num_experts)
    y = widen(x.new_zeros(x.shape))
    saved = x.new_zeros(call.ids.numel() if for_backward else 0, gate_up_size)
    for expert, rows in _groups(assignments.offsets):
        own = assignments.assignment_of_row[rows]
        tokens = own // call.ids.shape[1]
        pre_activation = gate_up(x[tokens], expert)
        if for_backward:
            saved[rows] = pre_activation
        gate, up = _gate_and_up(widen(pre_activation), call.interleaved)
        out = down(gated(gate, up, call.activation).to(x.dtype), expert)
        y.index_add_(0, tokens, widen(out) * call.weights.flatten()[own, None])
    return MoeResult(y.to(x.dtype), saved, *assignments)


def sort_assignments(ids: Tensor, num_experts: int) -> SortedAssignments:
    is_skipped = ((ids < 0) | (ids >= num_experts)).flatten()
    experts = ids.flatten().masked_fill(is_skipped, num_experts)
    assignment_of_row = experts.argsort(stable=True)
    offsets = experts.bincount(minlength=num_experts + 1)[:-1].cumsum(0)
    row_of_assignment = assignment_of_row.argsort().masked_fill(is_skipped, -1)
    return SortedAssignments(offsets.int(), assignment_of_row.int(), row_of_assignment.int())


def _groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and its rows."""
    for expert, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
        if start < end:
            yield expert, slice(start, end)


def _gate_and_up(both: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    return (both[:, ::2], both[:, 1::2]) if interleaved else gate_and_up(both, None)

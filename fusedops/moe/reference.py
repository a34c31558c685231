"""Routing and experts in plain PyTorch."""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from fusedops.activation.reference import swiglu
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


def _nan_last(merit: Tensor) -> Tensor:
    """NaN and -inf rank last, yet above the -inf that marks an expert as out of the running."""
    lowest = torch.finfo(merit.dtype).min
    return merit.nan_to_num(nan=lowest, neginf=lowest, posinf=torch.inf)


def _best(merit: Tensor, count: int) -> Tensor:
    return merit.argsort(dim=-1, descending=True, stable=True)[:, :count]


def grouped_gemm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    y = x.new_zeros(x.shape[0], w.shape[1])
    start = 0
    for expert, end in enumerate(offsets.tolist()):
        y[start:end] = F.linear(x[start:end], w[expert])
        start = end
    return y


def fused_moe(x: Tensor, w_gate_up: Tensor, w_down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    y = torch.zeros_like(widen(x), memory_format=torch.contiguous_format)
    for expert in ids.unique().tolist():
        if 0 <= expert < len(w_down):
            tokens, choices = torch.where(ids == expert)
            hidden = swiglu(F.linear(x[tokens], w_gate_up[expert]), None)
            out = widen(F.linear(hidden, w_down[expert]))
            y.index_add_(0, tokens, out * weights[tokens, choices, None])
    return y.to(x.dtype)

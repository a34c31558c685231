"""The logits' gradient, with the scores recomputed."""

import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.configs import tokens_per_warp
from fusedops.moe.kernels.route import renormalized, softmax
from fusedops.runtime.arguments import as_matrix
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows


@triton.jit(do_not_specialize=["num_tokens"])
def route_backward_kernel(
    logits: tl.tuple, ids: tl.tensor, grad_weights: tl.tensor, grad_logits: tl.tensor,
    num_tokens: tl.tensor, scale: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, IS_DENSE: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    columns = tl.arange(0, triton.next_power_of_2(EXPERTS))
    experts, is_token = columns[None, :], (tokens < num_tokens)[:, None]
    matrix = (logits[0], EXPERTS) if IS_DENSE else logits  # as in the forward
    values = load_rows(matrix, tokens, columns, is_token & (experts < EXPERTS))
    grads = tl.zeros(values.shape, tl.float32)
    is_chosen = tl.zeros(values.shape, tl.int1)
    for rank in range(TOP_K):
        assignments = tokens[:, None] * TOP_K + rank
        is_this = experts == tl.load(ids + assignments, is_token, other=0)
        grad = tl.load(grad_weights + assignments, is_token, other=0.0) * scale
        grads = tl.where(is_this, grad, grads)
        is_chosen |= is_this

    # First by the logarithms of the scores, which for a softmax are the logits.
    if SIGMOID and not RENORMALIZE:
        grads *= tl.sigmoid(values)
    else:
        if RENORMALIZE:
            probs = renormalized(values, is_chosen, SIGMOID)
        else:
            probs = softmax(values, experts < EXPERTS)
        grads = probs * (grads - tl.sum(probs * grads, axis=1, keep_dims=True))
    if SIGMOID:
        grads *= tl.sigmoid(-values)
    targets = grad_logits + tokens[:, None] * EXPERTS + experts
    tl.store(targets, grads, is_token & (experts < EXPERTS))


def route_backward(
    logits: Tensor, ids: Tensor, grad_weights: Tensor, scoring: str, renormalize: bool, scale: float
) -> Tensor:
    num_tokens, num_experts = logits.shape
    grad_logits = logits.new_empty(logits.shape)
    block_tokens = tokens_per_warp(num_experts)
    launch(
        route_backward_kernel,
        (ceil_div(num_tokens, block_tokens),),
        as_matrix(logits), ids.contiguous(), grad_weights.contiguous(), grad_logits, num_tokens,
        scale, EXPERTS=num_experts, TOP_K=ids.shape[1], SIGMOID=scoring == "sigmoid",
        RENORMALIZE=renormalize, BLOCK_TOKENS=block_tokens, IS_DENSE=logits.is_contiguous(),
        num_warps=1,
    )
    return grad_logits

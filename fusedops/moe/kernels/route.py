"""Scores, group limits and top-k in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.moe.call import Router
from fusedops.moe.configs import tokens_per_warp
from fusedops.runtime.arguments import as_matrix, strided_or_none
from fusedops.runtime.launch import launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div
from fusedops.runtime.tiles import load_rows, load_vector, pdl_wait

_EXCLUDED = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def nan_last(priority: tl.tensor) -> tl.tensor:
    return tl.where(priority > _LOWEST, priority, _LOWEST)


@triton.jit
def row_argmax(priority: tl.tensor) -> tl.tuple:
    """Each row's maximum and the lowest column that holds it, both as [rows, 1]."""
    columns = tl.arange(0, priority.shape[1])[None, :]
    best = tl.max(priority, axis=1, keep_dims=True)
    ties = tl.where(priority == best, columns, priority.shape[1])
    return best, tl.min(ties, axis=1, keep_dims=True)


@triton.jit
def softmax(logits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    logits = tl.where(mask, logits, float("-inf"))
    powers = tl.exp(logits - tl.max(logits, axis=1, keep_dims=True))
    return powers / tl.sum(powers, axis=1, keep_dims=True)


@triton.jit
def renormalized(logits: tl.tensor, is_chosen: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """The chosen scores divided by their sum, from logarithms in case they all underflow."""
    if SIGMOID:
        logits = tl.where(logits > 0.0, 0.0, logits) - tl.log(1.0 + tl.exp(-tl.abs(logits)))
    return softmax(logits, is_chosen)


@triton.jit
def in_best_groups(
    biased: tl.tensor, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    experts = tl.arange(0, biased.shape[1])[None, :]
    groups = experts // GROUP_SIZE
    # Each expert stands for its group here, so the best column names the best group.
    group_score = tl.full(biased.shape, _EXCLUDED, tl.float32)
    for group in range(GROUPS):
        members = tl.where(groups == group, nan_last(biased), _EXCLUDED)
        total, best = row_argmax(members)
        if GROUP_SIZE > 1:
            others = tl.where(experts == best, _EXCLUDED, members)
            total += tl.max(others, axis=1, keep_dims=True)
        group_score = tl.where(groups == group, nan_last(total), group_score)
    is_kept = tl.zeros(biased.shape, tl.int1)
    for _ in range(TOP_GROUPS):
        is_kept |= (
            groups == row_argmax(tl.where(is_kept, _EXCLUDED, group_score))[1] // GROUP_SIZE
        )
    return is_kept


@triton.jit(do_not_specialize=["num_tokens"])
def route_kernel(
    logits: tl.tuple, bias: tl.tuple | None, weights: tl.tensor, ids: tl.tensor,
    num_tokens: tl.tensor, scale: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    IS_DENSE: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    columns = tl.arange(0, triton.next_power_of_2(EXPERTS))
    experts = columns[None, :]
    is_token = (tokens < num_tokens)[:, None]
    # Triton sees alignment only in strides that 16 divides, and Mixtral's is 8.
    matrix = (logits[0], EXPERTS) if IS_DENSE else logits
    values = load_rows(matrix, tokens, columns, is_token & (experts < EXPERTS))  # [BLOCK_TOKENS, E]
    if SIGMOID:
        scores = tl.sigmoid(values)
    else:
        scores = softmax(values, experts < EXPERTS)

    # Logits rank as their scores do, and don't saturate into false ties.
    priority, biased = values, scores
    if bias is not None:
        biased += load_vector(bias, experts, experts < EXPERTS)
        priority = biased
    priority = tl.where(experts < EXPERTS, nan_last(priority), _EXCLUDED)
    if TOP_GROUPS < GROUPS:
        is_kept = in_best_groups(biased, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
        priority = tl.where(is_kept, priority, _EXCLUDED)

    # Each chosen expert notes its rank, and stores its own weight there afterwards.
    ranks = tl.full(priority.shape, TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = experts == row_argmax(priority)[1]
        ranks = tl.where(is_best, rank, ranks)
        priority = tl.where(is_best, _EXCLUDED, priority)
    is_chosen = ranks < TOP_K

    if RENORMALIZE:
        scores = renormalized(values, is_chosen, SIGMOID)
    assignments = tokens[:, None] * TOP_K + ranks
    tl.store(weights + assignments, scores * scale, is_token & is_chosen)
    tl.store(ids + assignments, tl.broadcast_to(experts, ranks.shape), is_token & is_chosen)


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    top_k, scoring, renormalize, bias, num_groups, top_groups, scale = router
    num_tokens, num_experts = logits.shape
    weights = logits.new_empty(num_tokens, top_k, dtype=torch.float32)
    ids = logits.new_empty(num_tokens, top_k, dtype=torch.int32)
    block_tokens = tokens_per_warp(num_experts)
    launch(
        route_kernel,
        (ceil_div(num_tokens, block_tokens),),
        as_matrix(logits), strided_or_none(bias), weights, ids, num_tokens, scale,
        EXPERTS=num_experts, TOP_K=top_k, SIGMOID=scoring == "sigmoid", RENORMALIZE=renormalize,
        GROUPS=num_groups, TOP_GROUPS=top_groups, BLOCK_TOKENS=block_tokens,
        IS_DENSE=logits.is_contiguous(),
        num_warps=1, **pdl_options(logits, num_tokens),
    )
    return weights, ids

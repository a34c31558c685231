"""Forward: a GEMM whose epilogue is an online softmax, and a merge of the vocabulary's splits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.call import LossCall, Scores, empty_scores
from fusedops.loss.configs import MAX_VOCAB_SPLITS, logits_config
from fusedops.loss.kernels.gemm import Spec, choose_tiles, mainloop, matrix, tiles_of
from fusedops.loss.kernels.logits import LOWEST, compute_logits, fast_exp, logit_factors
from fusedops.loss.kernels.packing import Packed, pack
from fusedops.loss.kernels.stored_logits import StoredLogits, store_logits
from fusedops.runtime.arguments import strided, strided_or_none
from fusedops.runtime.launch import gemm_options, launch
from fusedops.runtime.sizes import ceil_div, next_power_of_2
from fusedops.runtime.tiles import swizzle_tile

_MERGE_TOKENS = 16


class Partials(NamedTuple):
    """What each split of the vocabulary adds to each row: [R, splits], in fp32."""

    target_logit: tl.tensor  # [R], from the one split that holds the target
    row_max: tl.tensor
    row_sum: tl.tensor  # of exp(logit - row_max)
    moment: tl.tensor | None  # the sum of exp(logit - row_max) * (logit - row_max), for entropy
    logit_sum: tl.tensor | None
    max_before: tl.tensor | None  # of the logits before the target's, which win a tie for argmax


@triton.jit
def log_softmax_kernel(
    x: tl.tuple, weight: tl.tuple, bias: tl.tuple | None, targets: tl.tensor, num_kept: tl.tensor,
    partials: Partials, stored: tl.tuple | None, maxima: tl.tuple | None,
    tanh_scale: tl.tensor | None, scale: tl.tensor | None, spec: Spec,
    V: tl.constexpr, NUM_SPLITS: tl.constexpr, SPLIT_SIZE: tl.constexpr,
) -> None:
    num_pid_m = tl.cdiv(tl.load(num_kept), spec.BLOCK_M)
    if tl.program_id(0) >= num_pid_m * NUM_SPLITS:
        return
    pid_m, split = swizzle_tile(tl.program_id(0), num_pid_m, NUM_SPLITS, spec.GROUP_M)
    m, start = pid_m * spec.BLOCK_M, split * SPLIT_SIZE
    end, rows = tl.minimum(start + SPLIT_SIZE, V), m + tl.arange(0, spec.BLOCK_M)
    x_tiles = tiles_of(x, spec.BLOCK_M, spec.BLOCK_K, spec)
    w_tiles = tiles_of(weight, spec.BLOCK_N, spec.BLOCK_K, spec)
    if stored is not None:
        stored_tiles = tiles_of(stored, spec.BLOCK_M, spec.BLOCK_N // 2, spec)
    target = tl.load(targets + rows)

    row_max = tl.full((spec.BLOCK_M,), LOWEST, tl.float32)
    zeros = tl.zeros((spec.BLOCK_M,), tl.float32)
    row_sum, moment, logit_sum, target_logit = zeros, zeros, zeros, zeros
    max_before, offs_n = row_max, tl.arange(0, spec.BLOCK_N)
    # Flattened with the K loop, so that the next tile's loads run during this one's softmax.
    for n in tl.range(start, end, spec.BLOCK_N, flatten=spec.TMA):
        acc = mainloop(x_tiles, w_tiles, m, n, 0, spec.H, spec, TRANS_B=True)  # [BLOCK_M, BLOCK_N]
        logits, _ = compute_logits(acc, n + offs_n, V, bias, tanh_scale, scale)
        target_logit += tl.sum(tl.where(offs_n[None, :] == (target - n)[:, None], logits, 0.0), 1)
        if partials.logit_sum is not None:
            logit_sum += tl.sum(logits, 1)  # past V, the weight and the bias load as zeros
        if V % spec.BLOCK_N != 0:
            logits = tl.where(offs_n[None, :] < V - n, logits, float("-inf"))
        if partials.max_before is not None:
            before = tl.where(offs_n[None, :] < (target - n)[:, None], logits, LOWEST)
            max_before = tl.maximum(max_before, tl.max(before, 1))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        shift, shifted = row_max - new_max, logits - new_max[:, None]
        alpha, p = fast_exp(shift), fast_exp(shifted)
        if partials.moment is not None:
            moment = alpha * (moment + shift * row_sum) + tl.sum(p * tl.maximum(shifted, LOWEST), 1)
        row_max, row_sum = new_max, alpha * row_sum + tl.sum(p, 1)
        if stored is not None:
            store_logits(stored_tiles, stored[0], maxima, m, n, shifted, p, row_max, spec)

    # Comparing with `start` instead would keep one more register through the loop, and spill it.
    holds_target = (target >= 0) & (target // SPLIT_SIZE == split)
    tl.store(partials.target_logit + rows, target_logit, holds_target)
    offsets = rows.to(tl.int64) * NUM_SPLITS + split
    tl.store(partials.row_max + offsets, row_max)
    tl.store(partials.row_sum + offsets, row_sum)
    if partials.moment is not None:
        tl.store(partials.moment + offsets, moment)
    if partials.logit_sum is not None:
        tl.store(partials.logit_sum + offsets, logit_sum)
    if partials.max_before is not None:
        tl.store(partials.max_before + offsets, max_before)


@triton.jit(do_not_specialize=["num_tokens"])
def merge_vocab_splits_kernel(
    partials: Partials, targets: tl.tensor, token_of_row: tl.tensor, num_kept: tl.tensor,
    stats: Scores, num_tokens: tl.tensor, V: tl.constexpr, NUM_SPLITS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    tokens, splits = tl.load(token_of_row + rows), tl.arange(0, BLOCK_SPLITS)
    exists, is_kept = tokens < num_tokens, rows < tl.load(num_kept)
    offsets = rows.to(tl.int64)[:, None] * NUM_SPLITS + splits[None, :]
    mask = is_kept[:, None] & (splits < NUM_SPLITS)[None, :]

    maxima = tl.load(partials.row_max + offsets, mask, other=LOWEST)  # [BLOCK_TOKENS, BLOCK_SPLITS]
    sums = tl.load(partials.row_sum + offsets, mask, other=0.0)
    row_max = tl.max(maxima, 1)
    shift = maxima - row_max[:, None]
    alpha = fast_exp(shift)
    row_sum = tl.where(is_kept, tl.sum(alpha * sums, 1), 1.0)
    log_sum = tl.log(row_sum)
    # A target that is out of range, and was not checked, gives NaN.
    has_target = tl.load(targets + rows) >= 0
    target_logit = tl.load(partials.target_logit + rows, has_target, other=float("nan"))
    logprobs = target_logit - row_max - log_sum
    tl.store(stats.logprobs + tokens, tl.where(is_kept, logprobs, 0.0), exists)
    tl.store(stats.lse + tokens, tl.where(is_kept, row_max + log_sum, 0.0), exists)
    if partials.max_before is not None:
        max_before = tl.max(tl.load(partials.max_before + offsets, mask, other=LOWEST), 1)
        is_top1 = is_kept & (target_logit == row_max) & (target_logit > max_before)
        tl.store(stats.is_top1 + tokens, is_top1, exists)
    if partials.moment is not None:
        moments = tl.load(partials.moment + offsets, mask, other=0.0)
        moment = tl.sum(alpha * (moments + shift * sums), 1)
        tl.store(stats.entropy + tokens, log_sum - moment / row_sum, exists)
    if partials.logit_sum is not None:
        logit_sum = tl.sum(tl.load(partials.logit_sum + offsets, mask, other=0.0), 1)
        tl.store(stats.mean_logit + tokens, tl.where(is_kept, logit_sum / V, 0.0), exists)


def linear_log_softmax(x: Tensor, weight: Tensor, call: LossCall) -> Scores:
    scores = empty_scores(x, weight, call)
    score_rows(pack(x, len(weight), call), weight, call, scores)
    return scores


def score_rows(
    packed: Packed, weight: Tensor, call: LossCall, scores: Scores,
    stored: StoredLogits | None = None,
) -> None:
    """Fill in the `scores` of these rows' tokens, and with `stored`, keep their logits there."""
    x, vocab_size = packed.x, len(weight)
    outputs = (None, None) if stored is None else (matrix(stored.values), strided(stored.maxima))
    config, spec = choose_tiles(logits_config, weight)
    split_size = max(ceil_div(vocab_size, MAX_VOCAB_SPLITS * config.block_n), 1) * config.block_n
    num_rows, num_splits = len(packed.x), ceil_div(vocab_size, split_size)
    partials = Partials(
        x.new_empty(num_rows, dtype=torch.float32),
        *(
            x.new_empty(num_rows, num_splits, dtype=torch.float32) if is_wanted else None
            for is_wanted in (True, True, call.with_entropy, call.with_mean_logit, call.with_top1)
        ),
    )
    launch(
        log_softmax_kernel,
        (num_rows // config.block_m * num_splits,),
        matrix(packed.x), matrix(weight), strided_or_none(call.bias), packed.targets,
        packed.num_kept, partials, *outputs, *logit_factors(call), spec,
        V=vocab_size, NUM_SPLITS=num_splits, SPLIT_SIZE=split_size, **gemm_options(config),
    )
    launch(
        merge_vocab_splits_kernel,
        (num_rows // _MERGE_TOKENS,),
        partials, packed.targets, packed.token_of_row, packed.num_kept, scores,
        call.targets.numel(), V=vocab_size, NUM_SPLITS=num_splits,
        BLOCK_TOKENS=_MERGE_TOKENS, BLOCK_SPLITS=next_power_of_2(num_splits),
        # With a multiply fused into a sum's first step, a token's threads would round apart.
        enable_fp_fusion=False,
    )

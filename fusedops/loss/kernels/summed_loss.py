"""A summed loss in three GEMMs: forward walks the tokens in chunks, and forms the gradients too.

They are kept unrounded, and backward multiplies them by the upstream gradient. With one chunk, the
weight's GEMM waits for backward, where it can round its result at once and needs no fp32 sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.loss.call import (
    HeadGrads,
    LossAndGrads,
    LossCall,
    LossTerms,
    Needs,
    empty_head_grads,
    empty_loss_and_grads,
    empty_scores,
    token_losses,
)
from fusedops.loss.configs import chunk_rows, padded_sizes
from fusedops.loss.kernels.forward import score_rows
from fusedops.loss.kernels.input_grad import add_input_grad, empty_sums, unpack_input_grad
from fusedops.loss.kernels.packing import pack
from fusedops.loss.kernels.stored_logits import stored_in, stored_to_grad
from fusedops.loss.kernels.weight_grad import add_weight_grad, bias_grad, weight_grad
from fusedops.runtime.launch import launch
from fusedops.runtime.sizes import ceil_div

_BLOCK = 2048


@triton.jit
def scale_sums_kernel(
    sums: tl.tensor, out: tl.tensor, factor: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    tl.store(out + offsets, tl.load(sums + offsets, mask, other=0.0) * tl.load(factor), mask)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, call: LossCall, terms: LossTerms, needs: Needs, defers_weight: bool
) -> LossAndGrads:
    out = empty_loss_and_grads(x, weight, call, terms, needs, defers_weight)
    (vocab_size, hidden), scores = weight.shape, empty_scores(x, weight, call)
    packed = pack(x, vocab_size, call)
    num_rows, _, padded_vocab = padded_sizes(call.targets.numel(), hidden, vocab_size)
    if defers_weight:
        buffer, out = out.grad_logits, out._replace(rows=packed.x, num_kept=packed.num_kept)
    else:
        buffer = x.new_empty(chunk_rows(num_rows, hidden, needs.needs_weight), padded_vocab)
    out.bias_sums.zero_()

    for index, chunk in enumerate(packed.chunks(len(buffer))):
        grad_logits, num_kept = buffer[: len(chunk.x)], chunk.num_kept
        stored = stored_in(grad_logits, weight, call)
        score_rows(chunk, weight, call, scores, stored)
        row_scales = stored_to_grad(stored, chunk, scores, call, terms, vocab_size)
        if needs.needs_x:
            sums = empty_sums(chunk, weight, vocab_size)
            add_input_grad(grad_logits, weight, slice(0, vocab_size), num_kept, sums)
            unpack_input_grad(sums, chunk.token_of_row, num_kept, out.x_sums, row_scales=row_scales)
            del sums
        if needs.needs_weight and not defers_weight:
            add_weight_grad(grad_logits, chunk.x, num_kept, index, out.weight_sums)
        if needs.needs_bias:
            of_chunk = torch.empty_like(out.bias_sums)
            bias_grad(grad_logits, num_kept, of_chunk, row_scales=row_scales)
            out.bias_sums.add_(of_chunk)
    return out._replace(loss=token_losses(scores, terms).sum())


def linear_cross_entropy_backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, saved: LossAndGrads, factor: Tensor,
    needs: Needs,
) -> HeadGrads:
    grads = empty_head_grads(x, weight, bias, needs)
    pending = [(saved.x_sums, grads.x), (saved.bias_sums, grads.bias)]
    if saved.rows.numel() and needs.needs_weight:
        weight_grad(saved.grad_logits, saved.rows, saved.num_kept, grads.weight, factor=factor)
    else:
        pending.append((saved.weight_sums, grads.weight))
    for sums, grad in pending:
        size = grad.numel()
        grid = (ceil_div(size, _BLOCK),)
        launch(scale_sums_kernel, grid, sums.contiguous(), grad, factor, size, BLOCK=_BLOCK)
    return grads

"""Launches Hopper's backward, once it has beaten the portable kernels in a first-use trial."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.attention.backward_configs import HOPPER_TILES
from fusedops.attention.call import AttentionCall, AttentionGrads
from fusedops.attention.kernels.backward import launcher
from fusedops.attention.kernels.backward.sm90_kernel import (
    STATS_LAYOUT,
    attention_backward_hopper_kernel,
)
from fusedops.attention.kernels.backward.sm90_tiles import (
    NUM_BLOCK_FIELDS,
    count_row_tiles,
    finish_row_tiles_kernel,
    list_key_blocks_kernel,
    prepare_row_tiles,
)
from fusedops.attention.kernels.common.operands import operands_of, spec_for
from fusedops.attention.kernels.common.varlen import count_tiles
from fusedops.attention.kernels.forward import portable
from fusedops.attention.noise import noise_like
from fusedops.attention.tiling import head_splits_for, size_class, with_aligned_heads
from fusedops.runtime.arguments import constant
from fusedops.runtime.gluon_names import unchecked_descriptor
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.ragged_tma import ragged_descriptor
from fusedops.runtime.trials import MAX_BYTES, Trial
from fusedops.runtime.wgmma import MEAN_REGISTERS


class ShapeClass(NamedTuple):
    dtype: torch.dtype
    q_heads: int
    kv_heads: int
    head_dim: int
    tokens_below: int
    causal: bool
    window: bool
    head_splits: int


def attention_backward(
    call: AttentionCall, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor,
    needs_kv: bool,
) -> AttentionGrads:
    q, (_, kv_heads, head_dim) = call.q, call.k.shape
    num_tokens, q_heads, _ = q.shape
    splits = head_splits_for(call, HOPPER_TILES[head_dim].block_n, device_facts(q))
    shape = ShapeClass(
        q.dtype, q_heads, kv_heads, head_dim, size_class(num_tokens), call.window_right == 0,
        call.window_left >= 0, splits,
    )
    return TRIAL.run(q, shape, call, out, lse, grad_out, grad_lse, splits)


def _launch(
    call: AttentionCall, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, splits: int
) -> AttentionGrads:
    q, k, v = call.q, call.k, call.v
    (_, q_heads, head_dim), (num_keys, kv_heads, _) = q.shape, k.shape
    config, grad_heads = HOPPER_TILES[head_dim], kv_heads * splits
    grad_out = with_aligned_heads(grad_out)
    (operands, sizes), spec = operands_of(call), spec_for(call, config)

    num_blocks = count_tiles(num_keys, call.batch, config.block_n)
    blocks = q.new_empty(num_blocks, NUM_BLOCK_FIELDS.value, dtype=torch.int32)
    sort_keys, counter = q.new_empty(num_blocks, dtype=torch.int64), blocks.new_empty(1)
    grads = [q.new_empty(num_keys, grad_heads, head_dim) for _ in range(2)]
    launch(
        list_key_blocks_kernel,
        (num_blocks,),
        blocks, sort_keys, counter, *grads, operands, spec, *sizes, GRAD_HEADS=grad_heads,
    )

    num_tiles = count_row_tiles(call, config)
    dq_sums = lse.new_empty(num_tiles, config.block_m * head_dim)
    stats, sink_terms = prepare_row_tiles(call, config, out, lse, grad_out, grad_lse, dq_sums)

    width = 2 * config.block_m
    stats_desc = unchecked_descriptor(
        stats, [num_tiles, width], [width, 1], [1, width], STATS_LAYOUT.value
    )
    launch(
        attention_backward_hopper_kernel,
        (min(num_blocks * grad_heads, device_facts(q).num_sms),),
        dq_sums, *(x if head_dim == 256 else ragged_descriptor(x, 64) for x in grads),
        blocks, sort_keys.argsort(stable=True), num_blocks - 1, int(call.batch == 1), counter,
        *(ragged_descriptor(x, config.block_m) for x in (q, grad_out)), stats_desc,
        *(ragged_descriptor(x, config.block_n) for x in (k, v)), call.softmax_scale,
        spec._replace(KV_HEADS=constant(grad_heads), GQA_GROUP=constant(q_heads // grad_heads)),
        HEAD_SPLITS=splits, STAGES=config.num_stages, num_warps=4, maxnreg=MEAN_REGISTERS.value,
    )

    grad_q = q.new_empty(q.shape)
    launch(
        finish_row_tiles_kernel, (num_tiles,), grad_q, dq_sums, operands, spec, *sizes, num_warps=8
    )
    if splits > 1:
        # Without a dtype, autocast would make these fp32.
        grads = [grad.unflatten(1, (kv_heads, splits)).sum(2, dtype=q.dtype) for grad in grads]
    return AttentionGrads(grad_q, grads[0], grads[1], launcher.sink_grad(call, sink_terms))


def _launch_fallback(
    call: AttentionCall, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, splits: int
) -> AttentionGrads:
    return launcher.attention_backward(call, out, lse, grad_out, grad_lse, needs_kv=True)


def _noise(generator: torch.Generator, call: AttentionCall, *rest: Any) -> tuple[Any, ...]:
    # It keeps the call's head splits, so with too few keys it would time a half-idle GPU.
    (num_keys, kv_heads, head_dim), splits = call.k.shape, rest[-1]
    two_waves = 2 * device_facts(call.q).num_sms * HOPPER_TILES[head_dim].block_n
    min_keys = min(num_keys, two_waves // (kv_heads * splits))
    noise, _ = noise_like(generator, call, None, MAX_BYTES // 4, min_keys)
    results = portable.attention(noise)
    grads = (torch.empty_like(result).normal_(generator=generator) for result in results)
    return noise, *results, *grads, splits


TRIAL = Trial[ShapeClass](
    "Hopper attention backward", "attention", _launch, _launch_fallback, _noise
)

"""Attention backward's launches.

By default one pass of five GEMMs gives dQ, dK and dV, and programs add into fp32 with atomics. In
deterministic mode dQ has a kernel of its own, for seven GEMMs, and each result has one writer. In
fp32 it always has, and goes first because it refines delta, with two GEMMs more.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.attention.backward_configs import choose_row_splits, key_grad_config, one_pass_config
from fusedops.attention.call import AttentionCall, AttentionGrads
from fusedops.attention.configs import AttentionConfig
from fusedops.attention.kernels.backward.delta import RowInputs, compute_delta
from fusedops.attention.kernels.backward.key_grad import attention_key_grad_kernel
from fusedops.attention.kernels.backward.query_grad import query_grad
from fusedops.attention.kernels.common.operands import as_cache, operands_of, spec_for
from fusedops.attention.kernels.common.varlen import count_tiles
from fusedops.attention.tiling import head_class, is_deterministic, max_keys_of
from fusedops.norm.kernels.column_sum import column_sum
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.sizes import ceil_div


class _KeyPass(NamedTuple):
    """What every launch of the dK/dV kernel in one backward shares."""

    call: AttentionCall
    inputs: RowInputs
    config: AttentionConfig
    dq_acc: Tensor | None  # fp32, and without the softmax scale; None if dQ has its own kernel
    num_splits: int


def attention_backward(
    call: AttentionCall, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor,
    needs_kv: bool,
) -> AttentionGrads:
    q = call.q
    inputs, sink_terms = compute_delta(out, lse, grad_out, grad_lse, call.sinks)
    if not needs_kv:
        grad_q, _ = query_grad(call, inputs, grad_lse, sink_terms)
        return AttentionGrads(grad_q, q.new_empty(0), q.new_empty(0), sink_grad(call, sink_terms))

    key_pass = _plan_key_pass(call, inputs)
    if key_pass.dq_acc is None:
        grad_q, inputs = query_grad(call, inputs, grad_lse, sink_terms)
        key_pass = key_pass._replace(inputs=inputs)
    grad_k, grad_v = _packed_grads(key_pass) if call.page_table is None else _cache_grads(key_pass)
    if key_pass.dq_acc is not None:
        grad_q = torch.mul(key_pass.dq_acc, call.softmax_scale, out=q.new_empty(q.shape))
    return AttentionGrads(grad_q, grad_k, grad_v, sink_grad(call, sink_terms))


def sink_grad(call: AttentionCall, sink_terms: Tensor) -> Tensor:
    return call.q.new_empty(0) if call.sinks is None else column_sum(sink_terms, call.sinks.dtype)


def _plan_key_pass(call: AttentionCall, inputs: RowInputs) -> _KeyPass:
    q, facts = call.q, device_facts(call.q)
    config = None if is_deterministic(call) else one_pass_config(*head_class(call), facts)
    if config is not None and config.one_pass:
        dq_acc = q.new_zeros(q.shape, dtype=torch.float32)
    else:
        config, dq_acc = key_grad_config(*head_class(call), facts), None
    if is_deterministic(call):
        return _KeyPass(call, inputs, config, None, 1)
    kv_heads = call.k.shape[-2]
    num_keys = max_keys_of(call) * (1 if call.page_table is None else call.batch)
    num_tiles = max(ceil_div(num_keys, config.block_n), call.batch) * kv_heads
    rows_per_sequence = len(q) * (q.shape[1] // kv_heads) // max(call.batch, 1)
    splits = choose_row_splits(num_tiles, rows_per_sequence, facts)
    return _KeyPass(call, inputs, config, dq_acc, splits)


def _packed_grads(key_pass: _KeyPass) -> list[Tensor]:
    call = key_pass.call
    if key_pass.num_splits == 1:
        grads = [x.new_empty(x.shape) for x in (call.k, call.v)]
    else:
        grads = [x.new_zeros(x.shape, dtype=torch.float32) for x in (call.k, call.v)]
    _launch_key_grad(key_pass, grads, None, range(call.batch))
    return [grad.to(call.k.dtype) for grad in grads]


def _cache_grads(key_pass: _KeyPass) -> list[Tensor]:
    """The KV cache's gradients, accumulated in fp32 in no more pages than the table names."""
    call = key_pass.call
    assert call.page_table is not None
    caches, table = (call.k, call.v), call.page_table
    num_pages = len(call.k)
    if table.numel() == 0 or num_pages == 0:
        return [cache.new_zeros(cache.shape) for cache in caches]
    pages = table.clamp(0, num_pages - 1).long().contiguous()
    grad_table, is_compact = pages, num_pages > table.numel()
    if is_compact:
        # A page accumulates at the index of the first table entry that names it.
        entries = torch.arange(table.numel(), device=table.device)
        firsts = entries.new_full((num_pages,), table.numel())
        grad_table = firsts.scatter_reduce_(0, pages.flatten(), entries, "amin")[pages]
    size = min(num_pages, table.numel())
    accs = [cache.new_zeros(size, *cache.shape[1:], dtype=torch.float32) for cache in caches]

    # Sequences may share a page, and then add in any order unless each has a launch of its own.
    step = 1 if is_deterministic(call) else call.batch
    for first in range(0, call.batch, step):
        _launch_key_grad(key_pass, accs, grad_table, range(first, first + step))
    grads = [acc.to(call.k.dtype) for acc in accs]
    if not is_compact:
        return grads
    return [
        cache.new_zeros(cache.shape).index_put_((pages,), grad[grad_table])
        for cache, grad in zip(caches, grads, strict=True)
    ]


def _launch_key_grad(
    key_pass: _KeyPass, grads: list[Tensor], grad_table: Tensor | None, sequences: range
) -> None:
    call, inputs, config, dq_acc, num_splits = key_pass
    operands, sizes = operands_of(call)
    if grad_table is None:
        tiles = count_tiles(sizes.max_keys, call.batch, config.block_n)
    else:
        tiles = len(sequences) * ceil_div(sizes.max_keys, config.block_n)
    launch(
        attention_key_grad_kernel,
        (tiles * call.k.shape[-2] * num_splits,),
        *map(as_cache, grads), dq_acc, grad_table, inputs, operands, spec_for(call, config),
        0 if grad_table is None else grad_table.shape[1], sequences.start, len(sequences),
        num_splits, *sizes,
        ADDS=grad_table is not None or num_splits > 1, **gemm_options(config),
    )

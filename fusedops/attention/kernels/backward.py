"""Attention backward: one kernel for dQ, and then one for dK and dV.

Each kernel recomputes the scores and owns its outputs, so packed attention needs no atomics.
"""


import torch
from torch import Tensor

from fusedops.attention.call import AttentionCall, AttentionGrads
from fusedops.attention.configs import key_grad_config, query_grad_config
from fusedops.attention.kernels.heads import token_heads
from fusedops.attention.kernels.key_grad import RowInputs, attention_key_grad_kernel
from fusedops.attention.kernels.operands import as_cache, head_class, operands_of, spec_for
from fusedops.attention.kernels.query_grad import attention_query_grad_kernel
from fusedops.attention.kernels.varlen import count_tiles
from fusedops.norm.kernels.column_sum import column_sum
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.sizes import ceil_div


def attention_backward(
    call: AttentionCall, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor,
    needs_kv: bool,
) -> AttentionGrads:
    operands, sizes = operands_of(call)
    q, kv_heads = call.q, call.k.shape[-2]
    grad_q, sink_terms = q.new_empty(q.shape), lse.new_empty(lse.shape)
    inputs = RowInputs(token_heads(grad_out), lse.new_empty(lse.shape), lse.new_empty(lse.shape))
    config = query_grad_config(*head_class(call), device_facts(q))
    num_rows = len(q) * (q.shape[1] // kv_heads)
    launch(
        attention_query_grad_kernel,
        (count_tiles(num_rows, call.batch, config.block_m) * kv_heads,),
        grad_q, inputs.lse, inputs.delta, sink_terms, token_heads(out), lse.contiguous(),
        inputs.grad_out, grad_lse.contiguous(), operands, spec_for(call, config), *sizes,
        **gemm_options(config),
    )
    grad_sinks = q.new_empty(0) if call.sinks is None else column_sum(sink_terms, call.sinks.dtype)
    if not needs_kv:
        grad_k, grad_v = q.new_empty(0), q.new_empty(0)
    elif call.page_table is None:
        grad_k, grad_v = call.k.new_empty(call.k.shape), call.v.new_empty(call.v.shape)
        _launch_key_grad(call, inputs, [grad_k, grad_v], None, range(call.batch))
    else:
        grad_k, grad_v = _cache_grads(call, inputs)
    return AttentionGrads(grad_q, grad_k, grad_v, grad_sinks)


def _cache_grads(call: AttentionCall, inputs: RowInputs) -> list[Tensor]:
    """The KV cache's gradients, accumulated in fp32 in no more pages than the table names."""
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

    # Atomics add in any order, unless each launch has a single sequence.
    step = 1 if torch.are_deterministic_algorithms_enabled() else call.batch
    for first in range(0, call.batch, step):
        _launch_key_grad(call, inputs, accs, grad_table, range(first, first + step))
    grads = [acc.to(call.k.dtype) for acc in accs]
    if not is_compact:
        return grads
    return [
        cache.new_zeros(cache.shape).index_put_((pages,), grad[grad_table])
        for cache, grad in zip(caches, grads, strict=True)
    ]


def _launch_key_grad(
    call: AttentionCall, inputs: RowInputs, grads: list[Tensor], grad_table: Tensor | None,
    sequences: range,
) -> None:
    operands, sizes = operands_of(call)
    config = key_grad_config(*head_class(call), device_facts(call.q))
    if grad_table is None:
        tiles = count_tiles(sizes.max_keys, call.batch, config.block_n)
    else:
        tiles = len(sequences) * ceil_div(sizes.max_keys, config.block_n)
    launch(
        attention_key_grad_kernel,
        (tiles * call.k.shape[-2],),
        *map(as_cache, grads), grad_table, inputs, operands, spec_for(call, config),
        0 if grad_table is None else grad_table.shape[1], sequences.start, len(sequences), *sizes,
        **gemm_options(config),
    )

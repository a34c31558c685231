"""Attention's backward: the queries' gradient, then the keys' and values'.

Each kernel recomputes the scores and owns its outputs, so packed attention needs no atomics.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops.attention.call import AttentionCall, split_call
from fusedops.attention.configs import key_grad_config, query_grad_config
from fusedops.attention.kernels.heads import token_heads
from fusedops.attention.kernels.key_grad import attention_key_grad_kernel
from fusedops.attention.kernels.operands import as_cache, head_class, operands_of, spec_for
from fusedops.attention.kernels.query_grad import attention_query_grad_kernel
from fusedops.attention.kernels.sequences import count_tiles
from fusedops.norm.kernels.column_sum import column_sum
from fusedops.runtime.launch import device_facts, launch, product_options
from fusedops.runtime.sizes import ceil_div


def attention_backward(*args: Any) -> tuple[Tensor, ...]:
    call, (out, lse, grad_out, grad_lse, with_keys) = split_call(args)
    operands, sizes = operands_of(call)
    q, kv_heads = call.q, call.k.shape[-2]
    grad_q = q.new_empty(q.shape)
    shifts, baselines, sink_terms = (lse.new_empty(lse.shape) for _ in range(3))
    grads = token_heads(grad_out)
    config = query_grad_config(*head_class(call), device_facts(q))
    num_rows = len(q) * (q.shape[1] // kv_heads)
    launch(
        attention_query_grad_kernel,
        (count_tiles(num_rows, call.batch, config.block_rows) * kv_heads,),
        grad_q, shifts, baselines, sink_terms, token_heads(out), lse.contiguous(), grads,
        grad_lse.contiguous(), operands, spec_for(call, config), *sizes, **product_options(config),
    )
    grad_sinks = q.new_empty(0) if call.sinks is None else column_sum(sink_terms, call.sinks.dtype)
    if not with_keys:
        return grad_q, q.new_empty(0), q.new_empty(0), grad_sinks
    key_grads = _packed_key_grads if call.page_table is None else _cache_grads
    return grad_q, *key_grads(call, (grads, shifts, baselines)), grad_sinks


def _packed_key_grads(call: AttentionCall, row_data: tuple[Any, ...]) -> list[Tensor]:
    grads = [x.new_empty(x.shape) for x in (call.k, call.v)]
    _launch_key_grad(call, row_data, grads, None, range(call.batch))
    return grads


def _cache_grads(call: AttentionCall, row_data: tuple[Any, ...]) -> list[Tensor]:
    """Summed in fp32, in no more pages than the table has entries, however large the cache is."""
    assert call.page_table is not None
    caches, table = (call.k, call.v), call.page_table
    num_pages = len(call.k)
    if table.numel() == 0 or num_pages == 0:
        return [cache.new_zeros(cache.shape) for cache in caches]
    pages = table.clamp(0, num_pages - 1).long().contiguous()
    places, is_compact = pages, num_pages > table.numel()
    if is_compact:
        # A page's sums go where the first entry that names it is.
        entries = torch.arange(table.numel(), device=table.device)
        firsts = entries.new_full((num_pages,), table.numel())
        places = firsts.scatter_reduce_(0, pages.flatten(), entries, "amin")[pages]
    size = min(num_pages, table.numel())
    sums = [cache.new_zeros(size, *cache.shape[1:], dtype=torch.float32) for cache in caches]

    # Atomics add in any order, unless each launch has a single sequence.
    step = 1 if torch.are_deterministic_algorithms_enabled() else call.batch
    for first in range(0, call.batch, step):
        _launch_key_grad(call, row_data, sums, places, range(first, first + step))
    grads = [total.to(call.k.dtype) for total in sums]
    if is_compact:
        pairs = zip(caches, grads, strict=True)
        grads = [cache.new_zeros(cache.shape).index_put_((pages,), g[places]) for cache, g in pairs]
    return grads


def _launch_key_grad(
    call: AttentionCall,
    row_data: tuple[Any, ...],
    grads: list[Tensor],
    grad_table: Tensor | None,
    sequences: range,
) -> None:
    operands, sizes = operands_of(call)
    config = key_grad_config(*head_class(call), device_facts(call.q))
    if grad_table is None:
        tiles = count_tiles(sizes.max_keys, call.batch, config.block_keys)
    else:
        tiles = len(sequences) * ceil_div(sizes.max_keys, config.block_keys)
    launch(
        attention_key_grad_kernel,
        (tiles * call.k.shape[-2],),
        *map(as_cache, grads), grad_table, row_data, operands, spec_for(call, config),
        0 if grad_table is None else grad_table.shape[1], sequences.start, len(sequences), *sizes,
        **product_options(config),
    )

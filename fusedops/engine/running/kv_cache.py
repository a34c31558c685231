"""Sizes and allocates the paged KV cache."""

import math
import os
from functools import partial

import torch

from fusedops.engine.model.batch import LayerCache
from fusedops.engine.model.decoder import Decoder, KvCache
from fusedops.engine.running.state_cache import StateCache, slot_bytes
from fusedops.engine.scheduling.layout import CacheLayout, group_layers

# Off the GPU this is address space: a page takes memory only once it is written.
_HOST_BUDGET = 4 * 2**30
_GPU_SHARE = 0.9  # of the memory that is free once the weights are loaded

# Unscaled unless the checkpoint has scales. Keys and values past the dtype's range saturate.
CACHE_DTYPES = {
    "auto": None,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def bytes_to_leave_free(device: torch.device, gpu_memory_utilization: float | None) -> int | None:
    """Before loading: how much of a GPU must stay free, for the engine to keep to its share."""
    if gpu_memory_utilization is None or device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    share = int(total_bytes * gpu_memory_utilization)
    if share > free_bytes:
        raise MemoryError(
            f"gpu_memory_utilization is {gpu_memory_utilization}, or {share / 2**30:.1f} GiB, "
            f"and {device} has {free_bytes / 2**30:.1f} GiB free: lower it"
        )
    return free_bytes - share


def cache_budget(model: Decoder, max_sequences: int, max_tokens: int, left_free: int | None) -> int:
    """After loading: the bytes for the KV cache and the states, beside the largest step."""
    if model.device.type != "cuda":
        return _HOST_BUDGET
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(model.device)
    usable = int(free_bytes * _GPU_SHARE) if left_free is None else free_bytes - left_free
    return usable - _step_bytes(model, max_sequences, max_tokens)


def cache_layout(model: Decoder, page_size: int) -> CacheLayout:
    blocks = model.paged_blocks
    # Groups can use each other's pages only if all layers' entries have one shape.
    is_uniform = all(block.cache_shapes == blocks[0].cache_shapes for block in blocks)
    return group_layers([b.spec.sliding_window if is_uniform else None for b in blocks], page_size)


def pages_within(budget: int, model: Decoder, layout: CacheLayout, dtype: torch.dtype) -> int:
    """Return how many pages for every group of layers fit in `budget` bytes."""
    size = page_bytes(model, layout, dtype)
    if budget < size:
        raise MemoryError(
            f"{model.device} has no room for the KV cache beside the weights: raise "
            "gpu_memory_utilization, lower max_num_batched_tokens, or quantize the model"
        )
    return budget // size


def check_num_pages(
    num_pages: int, model: Decoder, layout: CacheLayout, dtype: torch.dtype
) -> None:
    """Refuse a cache that is larger than its device, before its pages are listed on the host."""
    wanted = num_pages * page_bytes(model, layout, dtype)
    if model.device.type == "cuda":
        _, total = torch.cuda.mem_get_info(model.device)
    elif hasattr(os, "sysconf"):  # Windows lacks it, and refuses such an allocation by itself
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if wanted > total:
        raise MemoryError(
            f"num_pages is {num_pages}, or {wanted / 2**30:.1f} GiB of KV cache, and "
            f"{model.device} has {total / 2**30:.1f} GiB: lower it"
        )


def allocate_cache(
    model: Decoder,
    layout: CacheLayout,
    num_pages: int,
    dtype: torch.dtype,
    states: StateCache | None = None,
) -> KvCache:
    """Allocate the cache's tensors, and give each layer those for its index in its group."""
    allocate = partial(torch.empty, dtype=dtype, device=model.device)
    tensors = [
        tuple(allocate(num_pages, layout.page_size, *shape) for shape in shapes)
        for shapes in _page_shapes(model, layout)
    ]
    paged = (LayerCache(tensors[index], group) for group, index in layout.places)
    pools = iter(states.pools if states else ())
    return [
        next(paged) if layer.self_attn.cache_shapes else LayerCache(next(pools, ()))
        for layer in model.layers
    ]


def page_bytes(model: Decoder, layout: CacheLayout, dtype: torch.dtype) -> int:
    """The size of one page for every group of layers."""
    token_values = sum(math.prod(shape) for each in _page_shapes(model, layout) for shape in each)
    return len(layout.windows) * layout.page_size * token_values * dtype.itemsize


def _page_shapes(model: Decoder, layout: CacheLayout) -> list[list[tuple[int, ...]]]:
    """The `cache_shapes` of each layer that a page holds."""
    blocks = zip(model.paged_blocks, layout.places, strict=True)
    shapes = {index: block.cache_shapes for block, (_, index) in blocks}
    return [shapes[index] for index in range(layout.layers_per_page)]


def _step_bytes(model: Decoder, max_sequences: int, max_tokens: int) -> int:
    """Return a generous bound on the activations and sampling buffers of the largest step."""
    config, shard = model.config, model.shard
    widest = max(
        max(
            max_tokens * mlp.activations_per_token(shard),
            attention.scratch_values(shard, max_tokens),
        )
        for attention, mlp in config.layers
    )
    activations = (widest + max_tokens * 8 * config.hidden_size) * model.dtype.itemsize
    # Prefill holds three copies of one layer's state for each sequence.
    num_recurrent = max(len(model.layers) - len(model.paged_blocks), 1)
    states = 3 * min(max_sequences, max_tokens) * slot_bytes(model) // num_recurrent
    return activations + states + max_sequences * config.vocab_size * 40

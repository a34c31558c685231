"""Sizes and allocates the paged KV cache."""

import math

import torch

from fusedops.engine.model.decoder import Decoder, KvCache

# Off the GPU this is address space: a page takes memory only once it is written.
_HOST_BUDGET = 4 * 2**30
_GPU_SHARE = 0.9  # of the memory that is free once the weights are loaded

# Unscaled, as vLLM's is by default. Keys and values past the dtype's range saturate.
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
    """After loading: the bytes that the KV cache may take, beside the largest step."""
    if model.device.type != "cuda":
        return _HOST_BUDGET
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(model.device)
    usable = int(free_bytes * _GPU_SHARE) if left_free is None else free_bytes - left_free
    return usable - _step_bytes(model, max_sequences, max_tokens)


def pages_within(budget: int, model: Decoder, page_size: int, dtype: torch.dtype) -> int:
    """Return how many pages of the model's KV cache fit in `budget` bytes."""
    shapes = (shape for layer in model.layers for shape in layer.self_attn.cache_shapes)
    page_bytes = page_size * sum(map(math.prod, shapes)) * dtype.itemsize
    if budget < page_bytes:
        raise MemoryError(
            f"{model.device} has no room for the KV cache beside the weights: raise "
            "gpu_memory_utilization, lower max_num_batched_tokens, or quantize the model"
        )
    return budget // page_bytes


def allocate_cache(model: Decoder, num_pages: int, page_size: int, dtype: torch.dtype) -> KvCache:
    """Allocate each layer's cache tensors, in the shapes that its attention block asks for."""
    return [
        tuple(
            torch.empty(num_pages, page_size, *shape, dtype=dtype, device=model.device)
            for shape in layer.self_attn.cache_shapes
        )
        for layer in model.layers
    ]


def _step_bytes(model: Decoder, max_sequences: int, max_tokens: int) -> int:
    """Return a generous bound on the activations and sampling buffers of the largest step."""
    config = model.config
    widest = max(layer.mlp.activations_per_token(model.shard) for layer in config.layers)
    activations = max_tokens * (widest + 8 * config.hidden_size) * model.dtype.itemsize
    return activations + max_sequences * config.vocab_size * 40

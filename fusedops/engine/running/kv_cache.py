"""Sizes and allocates the paged KV cache."""

import math

import torch

from fusedops.engine.model.decoder import Decoder, KvCache
from fusedops.runtime.sizes import ceil_div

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


def default_num_pages(
    model: Decoder,
    dtype: torch.dtype,
    page_size: int,
    max_model_len: int,
    max_sequences: int,
    max_tokens: int,
) -> int:
    """Return as many pages as memory allows, and no more than the longest sequences could fill."""
    shapes = (shape for layer in model.layers for shape in layer.self_attn.cache_shapes)
    page_bytes = page_size * sum(map(math.prod, shapes)) * dtype.itemsize
    budget = _HOST_BUDGET
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(model.device)
        budget = int(free_bytes * _GPU_SHARE) - _step_bytes(model, max_sequences, max_tokens)
    if budget < page_bytes:
        raise MemoryError(
            f"{model.device} has no room for the KV cache beside the weights: "
            "lower max_num_batched_tokens, or quantize the model"
        )
    return min(budget // page_bytes, max_sequences * ceil_div(max_model_len, page_size))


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

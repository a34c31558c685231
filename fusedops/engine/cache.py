"""Sizes and allocates the paged cache."""

import torch

from fusedops.engine.model import Decoder, KvCache
from fusedops.runtime.sizes import ceil_div

# Off the GPU this is address space: a page takes memory only once it is written.
_HOST_BUDGET = 4 * 2**30
_GPU_SHARE = 0.9

# Unscaled, as vLLM's is by default. Keys and values past the type's range saturate.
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
    """As many as memory allows, and no more than the longest sequences could fill."""
    config = model.config
    page_values = 2 * config.num_layers * page_size * config.num_kv_heads * config.head_dim
    budget = _HOST_BUDGET
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(model.device)
        budget = int(free_bytes * _GPU_SHARE) - _step_bytes(model, max_sequences, max_tokens)
    affordable = budget // (page_values * dtype.itemsize)
    if affordable < 1:
        raise MemoryError(
            f"{model.device} has no room for the cache beside the weights: "
            "lower max_num_batched_tokens, or quantize the model"
        )
    return min(affordable, max_sequences * ceil_div(max_model_len, page_size))


def allocate_cache(model: Decoder, num_pages: int, page_size: int, dtype: torch.dtype) -> KvCache:
    shape = (2, num_pages, page_size, model.config.num_kv_heads, model.config.head_dim)
    layers = (torch.empty(shape, dtype=dtype, device=model.device) for _ in model.weights.layers)
    return [(layer[0], layer[1]) for layer in layers]


def _step_bytes(model: Decoder, max_sequences: int, max_tokens: int) -> int:
    """A generous bound on the activations and sampling buffers of the largest step."""
    config = model.config
    widest = 3 * config.intermediate_size
    if experts := config.experts:
        widest = max(widest, experts.top_k * (experts.intermediate_size + config.hidden_size))
    activations = max_tokens * (widest + 8 * config.hidden_size) * model.dtype.itemsize
    return activations + max_sequences * config.vocab_size * 40

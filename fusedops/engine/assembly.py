"""Checks the engine's options, and builds it from its parts."""

import os
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import torch

from fusedops.comm.ops import Communicator
from fusedops.engine.core import Engine
from fusedops.engine.model.decoder import Decoder
from fusedops.engine.model.linear_attention import LinearAttentionSpec
from fusedops.engine.parallel.group import TpGroup, join_ranks
from fusedops.engine.placement import choose_device, parse_dtype
from fusedops.engine.running.kv_cache import (
    CACHE_DTYPES,
    allocate_cache,
    bytes_to_leave_free,
    cache_budget,
    cache_layout,
    check_num_pages,
    page_bytes,
    pages_within,
)
from fusedops.engine.running.runner import ModelRunner
from fusedops.engine.running.state_cache import StateCache, slot_bytes, slots_within
from fusedops.engine.scheduling.pages import PagePool
from fusedops.engine.scheduling.scheduler import Scheduler
from fusedops.engine.scheduling.states import StatePool
from fusedops.runtime.checks import check_choice
from fusedops.runtime.devices import facts_of
from fusedops.runtime.sizes import ceil_div

_ACT_BITS = {None: None, "w4a4": 4, "w4a8": 8, "w4a16": 16}
_MAX_SIZES = {
    "page_size": 2**16,
    "num_pages": 2**24,
    "max_num_seqs": 2**20,
    "max_num_batched_tokens": 2**24,
}
_GRAPH_PADDING = 32  # a step that is padded for a CUDA graph has up to this many more rows


@dataclass(kw_only=True)
class Options:
    """The arguments of `LLM` that all ranks must share: all but the model and the device."""

    dtype: str | torch.dtype
    quantization: str | None
    kv_cache_dtype: str
    tensor_parallel_size: int
    overlap_min_tokens: int | None
    max_model_len: int | None
    page_size: int
    num_pages: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool
    enforce_eager: bool
    load_format: str
    seed: Any
    revision: str | None
    gpu_memory_utilization: float | None
    quantize_lm_head: bool
    enable_expert_parallel: bool

    def __post_init__(self) -> None:
        check_choice("quantization", self.quantization, _ACT_BITS)
        check_choice("quantize_lm_head", self.quantize_lm_head, (False, True))
        check_choice("enable_expert_parallel", self.enable_expert_parallel, (False, True))
        check_choice("kv_cache_dtype", self.kv_cache_dtype, CACHE_DTYPES)
        check_choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        if not isinstance(self.revision, str | None):
            raise ValueError(f"revision is {self.revision!r}, expected a branch, tag or commit")
        share = self.gpu_memory_utilization
        if share is not None and not (isinstance(share, Real) and 0 < float(share) <= 1):
            raise ValueError(f"gpu_memory_utilization is {share!r}, expected above 0 and at most 1")
        for field in fields(self):
            size = getattr(self, field.name)
            if field.type is int or (field.type == int | None and size is not None):
                if not isinstance(size, Integral) or int(size) < 1:
                    raise ValueError(f"{field.name} is {size!r}, expected an integer of at least 1")
                if int(size) > (most := _MAX_SIZES.get(field.name, int(size))):
                    raise ValueError(f"{field.name} is {size}, expected at most {most}")
                setattr(self, field.name, int(size))


def build_engine(
    model: str | os.PathLike[str], device: str | torch.device, options: Options
) -> Engine:
    """Load the model, allocate its KV cache, and return the engine that runs it."""
    device, dtype = choose_device(device), parse_dtype(options.dtype)
    if cache_dtype := CACHE_DTYPES[options.kv_cache_dtype]:
        facts_of(device).check_supports("the KV cache", cache_dtype)
    # Imported here, so that `import fusedops` needs and loads no model library.
    from fusedops.engine.loading.opened import OpenedModel

    opened = OpenedModel(model, options.revision, is_dummy=options.load_format == "dummy")
    if options.enable_expert_parallel:
        opened.config = opened.config.with_expert_parallelism()
    config, world_size = opened.config, options.tensor_parallel_size
    max_model_len = opened.checked_max_model_len(options.max_model_len)
    if opened.reader is None:
        config.check_tensor_parallel_size(world_size)  # before any weight is downloaded
    shard, device = join_ranks(world_size, device)
    has_states = any(isinstance(block, LinearAttentionSpec) for block in config.blocks)
    share = None if options.num_pages and not has_states else options.gpu_memory_utilization
    left_free = bytes_to_leave_free(device, share)
    act_bits = _ACT_BITS[options.quantization]
    loader = opened.loader(
        dtype, device, act_bits=act_bits, max_model_len=max_model_len, shard=shard
    )
    loader.quantizes_lm_head = options.quantize_lm_head
    loader.has_fp8_cache = cache_dtype is not None
    tp_group = None
    if world_size > 1:
        tp_group = loader.tp_group = _connect(options, config.hidden_size, loader.dtype, device)
    decoder = Decoder(config, loader)
    loader.checkpoint.check_all_used()
    if tp_group:
        tp_group.check_same("weights", decoder.norm.weight.tolist())

    cache_dtype, page_size = cache_dtype or decoder.dtype, options.page_size
    max_sequences, max_tokens = options.max_num_seqs, options.max_num_batched_tokens
    layout = cache_layout(decoder, page_size)
    budget = cache_budget(decoder, max_sequences, max_tokens, left_free)
    num_pages = options.num_pages or max_sequences * ceil_div(max_model_len, page_size)
    kv_bytes = num_pages * page_bytes(decoder, layout, cache_dtype)
    # The states get what the KV cache leaves, and at least half unless `num_pages` takes more.
    is_kv_fixed = options.num_pages and device.type == "cuda"  # a CPU's budget is only a default
    for_states = budget - (kv_bytes if is_kv_fixed else min(kv_bytes, budget // 2))
    num_slots = slots_within(for_states, decoder, max_sequences)
    if options.num_pages:
        check_num_pages(num_pages, decoder, layout, cache_dtype)
    else:
        budget -= num_slots * slot_bytes(decoder)
        num_pages = min(pages_within(budget, decoder, layout, cache_dtype), num_pages)
    if tp_group:
        num_pages, num_slots = tp_group.minimum(num_pages), tp_group.minimum(num_slots)
    states = StateCache(decoder, num_slots) if num_slots else None
    pool = PagePool(num_pages * len(layout.windows), layout)
    runner = ModelRunner(
        decoder,
        allocate_cache(decoder, layout, pool.num_pages, cache_dtype, states),
        max_sequences,
        uses_graphs=device.type == "cuda" and not options.enforce_eager,
        overlap_min_tokens=options.overlap_min_tokens if tp_group else None,
        states=states,
    )
    state_pool = StatePool(num_slots) if num_slots else None
    scheduler = Scheduler(
        pool, max_sequences, max_tokens, options.enable_prefix_caching, state_pool
    )
    return Engine(runner, scheduler, opened, max_model_len, options.seed)


def _connect(options: Options, hidden: int, dtype: torch.dtype, device: torch.device) -> TpGroup:
    max_tokens = options.max_num_batched_tokens + _GRAPH_PADDING
    comm = Communicator(max_tokens=max_tokens, hidden=hidden, dtype=dtype, device=device)
    tp_group = TpGroup(comm)
    tp_group.check_same("arguments", options)
    return tp_group

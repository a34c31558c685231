"""Checks the engine's options, and puts it together."""

import os
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import torch

from fusedops.comm.ops import Communicator
from fusedops.engine.cache import CACHE_DTYPES, allocate_cache, default_num_pages
from fusedops.engine.core import Engine
from fusedops.engine.model import Decoder
from fusedops.engine.pages import PagePool
from fusedops.engine.placement import choose_device, parse_dtype
from fusedops.engine.runner import Runner
from fusedops.engine.scheduler import Scheduler
from fusedops.engine.sharding import check_divides
from fusedops.engine.team import Team, join_ranks
from fusedops.runtime.checks import check_choice, check_range
from fusedops.runtime.devices import facts_of

_ACT_BITS = {None: None, "w4a4": 4, "w4a8": 8}


@dataclass
class Options:
    """`LLM`'s arguments, but for the model and the device: those that all ranks share."""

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

    def __post_init__(self) -> None:
        check_choice("quantization", self.quantization, _ACT_BITS)
        check_choice("kv_cache_dtype", self.kv_cache_dtype, CACHE_DTYPES)
        check_choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        for field in fields(self):
            size = getattr(self, field.name)
            if field.type is int or (field.type == int | None and size is not None):
                if not isinstance(size, Integral) or int(size) < 1:
                    raise ValueError(f"{field.name} is {size!r}, expected an integer of at least 1")
                setattr(self, field.name, int(size))


def build_engine(
    model: str | os.PathLike[str], device: str | torch.device, options: Options
) -> Engine:
    device, dtype = choose_device(device), parse_dtype(options.dtype)
    if cache_dtype := CACHE_DTYPES[options.kv_cache_dtype]:
        facts_of(device).check_supports("the cache", cache_dtype)
    # Imported here, so that `import fusedops` needs and loads no model library.
    from fusedops.engine.loading.opened import OpenedModel

    opened = OpenedModel(model, is_dummy=options.load_format == "dummy")
    config, world_size = opened.config, options.tensor_parallel_size
    max_length = options.max_model_len or config.max_positions
    check_range("max_model_len", max_length, 1, config.max_positions)
    if config.quantization is None:
        check_divides(config, world_size)  # before any weight is downloaded
    shard, device = join_ranks(world_size, device)
    loader = opened.loader(dtype, device, _ACT_BITS[options.quantization], shard)
    weights, team = loader.load(), None
    limits = options.max_num_seqs, options.max_num_batched_tokens
    if world_size > 1:
        # A padded step may have more rows than either limit.
        tokens, hidden = limits[1] + 32, config.hidden_size
        team = Team(
            Communicator(max_tokens=tokens, hidden=hidden, dtype=loader.dtype, device=device)
        )
        team.check_alike("arguments", options)
        team.check_alike("weights", weights.final_norm.tolist())
    decoder = Decoder(shard.local(config), weights, max_length, team)

    cache_dtype, page_size = cache_dtype or decoder.dtype, options.page_size
    num_pages = options.num_pages or default_num_pages(
        decoder, cache_dtype, page_size, max_length, *limits
    )
    num_pages = team.least(num_pages) if team else num_pages
    runner = Runner(
        decoder,
        allocate_cache(decoder, num_pages, page_size, cache_dtype),
        options.max_num_seqs,
        uses_graphs=device.type == "cuda" and not options.enforce_eager,
        overlap_min_tokens=options.overlap_min_tokens if team else None,
    )
    scheduler = Scheduler(PagePool(num_pages, page_size), *limits, options.enable_prefix_caching)
    return Engine(runner, scheduler, opened.tokenizer, max_length, options.seed)

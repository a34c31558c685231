"""Launches the Hopper kernel, once it has beaten the portable one in a first-use trial."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.attention.call import AttentionCall, PlanTables
from fusedops.attention.configs import PLAN_KEYS, HopperConfig, hopper_config, padded_head_dim
from fusedops.attention.kernels.common.operands import operands_of, spec_for
from fusedops.attention.kernels.common.varlen import count_tiles
from fusedops.attention.kernels.forward import planned, portable
from fusedops.attention.kernels.forward.sm90_kernel import attention_hopper_kernel, staging_for
from fusedops.attention.kernels.forward.sm90_loads import box_descriptor
from fusedops.attention.noise import noise_like
from fusedops.attention.schedule import count_workers
from fusedops.attention.tiling import page_size_of, rows_per_kv_head, size_class
from fusedops.runtime.counters import zeroed_counters
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.trials import Trial
from fusedops.runtime.wgmma import MEAN_REGISTERS


class ShapeClass(NamedTuple):
    dtype: torch.dtype
    q_heads: int
    kv_heads: int
    head_dim: int
    page_size: int  # 0 if packed
    tokens_below: int  # a power of four
    causal: bool
    window: bool
    sinks: bool
    planned: bool
    config: HopperConfig


def attention(call: AttentionCall, plan: PlanTables | None = None) -> tuple[Tensor, Tensor]:
    q = call.q
    num_tokens, q_heads, head_dim = q.shape
    config = hopper_config(padded_head_dim(head_dim), device_facts(q))
    shape = ShapeClass(
        q.dtype, q_heads, call.k.shape[-2], head_dim, page_size_of(call),
        size_class(num_tokens), call.window_right == 0,
        call.window_left >= 0, call.sinks is not None, plan is not None, config,
    )
    return TRIAL.run(q, shape, call, plan, config)


def _launch(
    call: AttentionCall, plan: PlanTables | None, config: HopperConfig
) -> tuple[Tensor, Tensor]:
    q, page_size = call.q, page_size_of(call)
    # A TMA copy stays inside one page. A plan's items start at multiples of PLAN_KEYS.
    box_keys = math.gcd(page_size, config.block_n if plan is None else PLAN_KEYS)
    staging = staging_for(config, padded_head_dim(q.shape[2]), box_keys, page_size != 0)
    buffers: tuple[Tensor, ...]
    work: tuple[Tensor, ...]
    if plan is None:
        buffers = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        num_work = count_tiles(rows_per_kv_head(call), call.batch, 128) * call.k.shape[-2]
        work, programs = (zeroed_counters(q, 2),), min(num_work, device_facts(q).num_sms)
    else:
        buffers, num_work = planned.allocate_results(call, plan)
        work, programs = (plan.workers, plan.items, plan.entries), count_workers(plan.workers)
    operands, sizes = operands_of(call)
    launch(
        attention_hopper_kernel,
        (programs,),
        buffers, box_descriptor(call.k, box_keys), box_descriptor(call.v, box_keys), work, num_work,
        operands, spec_for(call, config.tile), staging, *sizes,
        num_warps=4, maxnreg=MEAN_REGISTERS.value,
    )
    if plan is None:
        return buffers[0], buffers[1]
    return planned.merge_results(call, plan, buffers, num_work)


def _launch_fallback(
    call: AttentionCall, plan: PlanTables | None, config: HopperConfig
) -> tuple[Tensor, Tensor]:
    return portable.attention(call) if plan is None else planned.planned_attention(call, plan)


TRIAL = Trial[ShapeClass](
    "Hopper attention", "attention", _launch, _launch_fallback,
    lambda generator, call, plan, config: (*noise_like(generator, call, plan), config),
)

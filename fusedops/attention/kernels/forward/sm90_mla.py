"""Launches the Hopper MLA kernel, once it has beaten the portable one in a first-use trial."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.attention.call import MlaCall, PlanTables
from fusedops.attention.configs import HOPPER_MLA_TILE
from fusedops.attention.kernels.common.operands import operands_of, spec_for
from fusedops.attention.kernels.forward import mla as portable
from fusedops.attention.kernels.forward import planned
from fusedops.attention.kernels.forward.merge_splits import allocate_splits, merge_splits
from fusedops.attention.kernels.forward.sm90_loads import box_descriptor
from fusedops.attention.kernels.forward.sm90_mla_kernel import BARRIERS, mla_hopper_kernel
from fusedops.attention.noise import MAX_HISTORY, MAX_MLA_TOKENS, mla_noise_like
from fusedops.attention.schedule import count_workers
from fusedops.attention.tiling import max_keys_of, num_splits_for, page_size_of, size_class
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.trials import Trial
from fusedops.runtime.wgmma import MEAN_REGISTERS


class ShapeClass(NamedTuple):
    dtype: torch.dtype
    heads: int
    page_size: int
    tokens_below: int  # both are powers of four
    keys_below: int
    plan_rows: int  # 0 without a plan


def mla_attention(mla: MlaCall, plan: PlanTables | None = None) -> tuple[Tensor, Tensor]:
    q, call = mla.q_latent, mla.without_rope()
    shape = ShapeClass(
        q.dtype, q.shape[1], page_size_of(call), size_class(q.shape[0], 4, MAX_MLA_TOKENS),
        size_class(max_keys_of(call), most=MAX_HISTORY), 0 if plan is None else plan.tile_rows,
    )
    return TRIAL.run(q, shape, mla, plan)


def _launch(mla: MlaCall, plan: PlanTables | None) -> tuple[Tensor, Tensor]:
    q, call, tile = mla.q_latent, mla.without_rope(), HOPPER_MLA_TILE
    box_keys = math.gcd(page_size_of(call), tile.block_n)  # a TMA copy stays inside one page
    buffers: tuple[Tensor, ...]
    tables: tuple[Tensor, ...]
    if plan is None:
        splits = num_splits_for(call, tile, device_facts(q))
        buffers, partial_rows, tables, parts = allocate_splits(call, splits), 0, (), 1
        grid = q.shape[0] * q.shape[1] // tile.block_m, splits
    else:
        buffers, partial_rows = planned.allocate_results(call, plan)
        tables, parts = (plan.workers, plan.items, plan.entries), plan.tile_rows // tile.block_m
        grid = count_workers(plan.workers) * parts, 1
    operands, sizes = operands_of(call)
    launch(
        mla_hopper_kernel,
        grid,
        buffers, *(box_descriptor(x[:, :, None], tile.block_m) for x in (q, mla.q_rope)),
        box_descriptor(call.k, box_keys), box_descriptor(mla.rope_cache[:, :, None], box_keys),
        tables, partial_rows, operands, spec_for(call, tile), BARRIERS, parts, *sizes,
        num_warps=4, maxnreg=MEAN_REGISTERS.value, **pdl_options(q, sizes.num_tokens),
    )
    if plan is not None:
        return planned.merge_results(call, plan, buffers, partial_rows)
    out, lse = buffers
    return (out, lse) if splits == 1 else merge_splits(out, lse, q.dtype)


def _launch_fallback(mla: MlaCall, plan: PlanTables | None) -> tuple[Tensor, Tensor]:
    if plan is None:
        return portable.mla_attention(mla)
    return portable.planned_mla_attention(mla, plan)


TRIAL = Trial[ShapeClass]("Hopper MLA", "attention", _launch, _launch_fallback, mla_noise_like)

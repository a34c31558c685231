"""Launchers for multi-head latent attention (MLA), which runs in the forward kernels.

There it is attention with one KV head whose K is the latents beside the rotated features, and whose
V is the latents again. `load_kv` in kv_tiles.py loads each latent tile once for both GEMMs.
"""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from fusedops.attention.call import MlaCall, PlanTables
from fusedops.attention.configs import AttentionConfig, mla_config, padded_head_dim
from fusedops.attention.kernels.common.heads import token_heads
from fusedops.attention.kernels.common.operands import (
    ForwardArguments,
    arguments_of,
    as_cache,
    suits_fp8_pairs,
)
from fusedops.attention.kernels.forward.planned import launch_planned
from fusedops.attention.kernels.forward.portable import launch_attention
from fusedops.attention.tiling import num_splits_for, rows_per_kv_head
from fusedops.runtime.launch import device_facts


def mla_attention(mla: MlaCall) -> tuple[Tensor, Tensor]:
    call = mla.without_rope()
    config = _config(mla, 16 if rows_per_kv_head(call) <= 16 * call.batch else 32, is_planned=False)
    splits = num_splits_for(call, config, device_facts(call.q))
    return launch_attention(call, _arguments(mla, config), config, splits)


def planned_mla_attention(mla: MlaCall, plan: PlanTables) -> tuple[Tensor, Tensor]:
    config = _config(mla, min(plan.tile_rows, 32), is_planned=True)
    return launch_planned(mla.without_rope(), plan, _arguments(mla, config), config)


def _config(mla: MlaCall, max_rows: int, is_planned: bool) -> AttentionConfig:
    dims = (padded_head_dim(q.shape[2]) for q in (mla.q_latent, mla.q_rope))
    facts = device_facts(mla.q_latent)
    config = mla_config(max_rows, *dims, mla.q_latent.itemsize, is_planned, facts)
    if (mla.q_latent.itemsize, mla.rope_cache.itemsize) == (4, 1):
        # With a second stage, fp8 latents widened to fp32 spill inside the loop.
        return replace(config, num_stages=1)
    return config


def _arguments(mla: MlaCall, config: AttentionConfig) -> ForwardArguments:
    call, k_rope = mla.without_rope(), mla.rope_cache[:, :, None]
    device_facts(k_rope).check_supports("latent_cache", k_rope.dtype)
    in_pairs = suits_fp8_pairs(call.q, call.k, k_rope)
    operands, spec, sizes = arguments_of(call, config, in_pairs)
    operands = operands._replace(
        q_rope=token_heads(mla.q_rope),
        k_rope=as_cache(k_rope.view(torch.int16) if in_pairs else k_rope),
    )
    return ForwardArguments(operands, spec._replace(ROPE_DIM=tl.constexpr(k_rope.shape[3])), sizes)

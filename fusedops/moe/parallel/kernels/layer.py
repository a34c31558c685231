"""The expert-parallel layer as launches: the sort, and the fused kernel."""

import torch
import triton.language as tl
from torch import Tensor

from fusedops.comm.kernels.barrier import Call, Signals
from fusedops.gemm.formats.base import PackedWeight
from fusedops.moe.call import MoeCall
from fusedops.moe.configs import GroupedConfig, choose_block_m
from fusedops.moe.kernels.gate_up import Gating
from fusedops.moe.kernels.operands import Operands, float_operands, quantized_operands
from fusedops.moe.kernels.sort import sort_assignments
from fusedops.moe.parallel.call import Exchange, layer_signature
from fusedops.moe.parallel.configs import (
    PULL_COLUMNS,
    expert_parallel_config,
    programs_per_sm,
    token_tile,
)
from fusedops.moe.parallel.kernels.dispatch import Own, Scratch, Sizes
from fusedops.moe.parallel.kernels.fused import Peers, expert_parallel_kernel
from fusedops.moe.parallel.link import NUM_LAUNCH_COUNTERS, ExpertLink
from fusedops.runtime.arguments import as_matrix, constants, strided, strided_or_none
from fusedops.runtime.launch import device_facts, gemm_options, launch
from fusedops.runtime.sizes import ceil_div, next_power_of_2

Experts = Tensor | PackedWeight


def expert_parallel_moe(
    x: Tensor, w_gate_up: Experts, w_down: Experts, call: MoeCall, exchange: Exchange
) -> Tensor:
    return launch_fused(x, w_gate_up, w_down, call, exchange.link)


def launch_fused(
    x: Tensor, w_gate_up: Experts, w_down: Experts, call: MoeCall, link: ExpertLink
) -> Tensor:
    link.begin_call()
    regions, rank, world_size = link.regions, link.ranks.rank, link.ranks.size
    assert regions is not None
    num_own, hidden, width = w_down.shape
    assignments = sort_assignments(call.ids, world_size * num_own)

    # The host doesn't know how many rows will come, so there is room for all of them.
    scratch = Scratch(
        x.new_empty(world_size * link.max_tokens, hidden),
        x.new_empty(link.max_rows, dtype=torch.int32),
        x.new_empty(link.max_rows, dtype=torch.int32),
        x.new_empty(link.max_rows, width),
    )
    # For the tiles, it takes the other ranks to bring as many tokens as this one.
    block_m = choose_block_m(call.ids.numel(), num_own, world_size * len(x))
    gate_up = _operands(scratch.pulled, w_gate_up, block_m, has_halves=not call.interleaved)
    down = _operands(scratch.hidden, w_down, block_m, has_halves=False)
    config = gate_up.config
    pull = gate_up.spec._replace(
        BLOCK_N=tl.constexpr(PULL_COLUMNS), NUM_PID_N=tl.constexpr(ceil_div(hidden, PULL_COLUMNS))
    )
    # The rows of `pulled` are listed as tokens, and not as assignments.
    gating = constants(Gating, TOP_K=1, ACTIVATION=call.activation, INTERLEAVED=call.interleaved)

    flags, *buffers = regions
    y = x.new_empty(x.shape)
    launch(
        expert_parallel_kernel, (_count_programs(x, config, link),),
        as_matrix(x), gate_up.x, gate_up.w, strided_or_none(call.gate_up_bias),
        down.x, down.w, strided_or_none(call.down_bias), strided(call.weights), assignments, y,
        Peers(*buffers), Own(*(each[rank] for each in buffers)), scratch,
        Signals(flags, flags[rank], link.rounds, link.failure, link.failure_on_host), link.counters,
        pull, gate_up.spec, down.spec, gating, _sizes(config, link),
        link.max_tokens, NUM_LAUNCH_COUNTERS + link.max_rows // config.block_m + num_own,
        *Call(rank, len(x), layer_signature(w_down, call), link.max_polls),
        **gemm_options(config),
    )
    return y


def _operands(x: Tensor, w: Experts, block_m: int, has_halves: bool) -> Operands:
    if isinstance(w, Tensor):
        return float_operands(
            x, w, block_m, expert_parallel_config, is_gathered=True, has_halves=has_halves
        )
    return quantized_operands(x, w, 16, block_m)


def _count_programs(x: Tensor, config: GroupedConfig, link: ExpertLink) -> int:
    # The interpreter runs programs one after another, so there the first takes every task.
    resident = 2 if x.is_cpu else device_facts(x).num_sms * programs_per_sm(config)
    return min(resident, link.max_programs)


def _sizes(config: GroupedConfig, link: ExpertLink) -> Sizes:
    block_tokens, block_hidden = token_tile(link.hidden, config.num_warps)
    in_flight = 128 * 32 * config.num_warps // link.dtype.itemsize  # 128 bytes per thread
    return constants(
        Sizes, HIDDEN=link.hidden, TOP_K=link.top_k, BLOCK_TOKENS=block_tokens,
        BLOCK_HIDDEN=block_hidden,
        BLOCK_PULL=min(in_flight // config.block_m, next_power_of_2(link.hidden), PULL_COLUMNS),
    )

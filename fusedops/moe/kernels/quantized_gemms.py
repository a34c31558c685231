"""The two GEMMs of quantized experts. Each runs Hopper's persistent GEMM where that suits the call
and has won its own first-use trial, and the portable kernel otherwise.

TMA can't gather, so the tokens are quantized once and then copied into sorted order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.activation.kernels.gating import elementwise_tile, gated
from fusedops.gemm.formats.base import PackedWeight
from fusedops.gemm.kernels.gather import gather_rows
from fusedops.gemm.kernels.sm90_launcher import Rows, launch_persistent_gemm, rows_for
from fusedops.gemm.noise import noise_weight
from fusedops.gemm.sm90_configs import BLOCK_M, experts_config, suits_persistent_gemm
from fusedops.moe.call import MoeCall, SortedAssignments
from fusedops.moe.configs import MAX_BLOCK_M
from fusedops.moe.kernels import gate_up as portable_gate_up
from fusedops.moe.kernels.grouped_gemm import launch_grouped_gemm
from fusedops.moe.kernels.lora import Expansion
from fusedops.moe.kernels.operands import quantized_operands
from fusedops.moe.kernels.pairs import load_pairs
from fusedops.moe.kernels.sm90.trials import Noise, ShapeClass, shape_class
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.sizes import ceil_div, next_power_of_2
from fusedops.runtime.tile_scheduler import list_row_tiles
from fusedops.runtime.trials import MAX_BYTES, Trial


def _takes(x: Tensor, w: PackedWeight, bits: int, max_rows: int, lora: Expansion | None) -> bool:
    """Experts with act-orders of their own would each need the columns in another order."""
    facts = device_facts(x)
    return (
        max_rows == MAX_BLOCK_M and facts.runs_ptx and lora is None and w.order is None
        and suits_persistent_gemm(BLOCK_M, w, bits, x.dtype, facts)
        and _expert_values(w) <= MAX_BYTES // 8
    )


def _expert_values(w: PackedWeight) -> int:
    """An expert's size in the 16-bit values by which a trial counts its memory."""
    return (w.codes.nbytes + w.group_scales.nbytes) // (2 * len(w.codes))


def _options(w: PackedWeight, bits: int, bias: Tensor | None) -> tuple[Any, ...]:
    return w.format, w.group_size, bits, None if bias is None else bias.dtype


def _multiply(
    rows: Rows, w: PackedWeight, bias: Tensor | None, offsets: Tensor, like: Tensor
) -> Tensor:
    y = like.new_empty(len(rows.values), w.shape[1])
    row_tiles = list_row_tiles(offsets, len(y), BLOCK_M)
    return launch_persistent_gemm(y, rows, w, bias, experts_config(w), row_tiles)


# Gate and up


def gate_up(
    x: Tensor, w: PackedWeight, bits: int, call: MoeCall, assignments: SortedAssignments,
    for_backward: bool, max_rows: int, lora: Expansion | None,
) -> tuple[Tensor, Tensor | None]:
    """The activations by sorted row and, for backward, the pre-activations."""
    args = x, w, bits, call, assignments, for_backward
    if not _takes(x, w, bits, max_rows, lora):
        return _portable_gate_up(*args, max_rows, lora)
    gating = call.ids.shape[1], call.activation, call.interleaved, for_backward
    options = *_options(w, bits, call.gate_up_bias), *gating
    return GATE_UP.run(x, shape_class(x, w.shape, call.ids.numel(), *options), *args)


@triton.jit
def activate_pairs_kernel(
    hidden: tl.tensor, pre_activation: tl.tensor, num_used: tl.tensor, ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    num_rows = tl.load(num_used)
    rows, columns, mask = elementwise_tile(num_rows, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS)
    first = tl.program_id(0) % triton.cdiv(WIDTH, BLOCK_COLUMNS) * BLOCK_COLUMNS
    gate, up = load_pairs(
        pre_activation + rows[:, None] * (2 * WIDTH), (rows < num_rows)[:, None], first,
        BLOCK_COLUMNS, WIDTH, INTERLEAVED,
    )
    tl.store(hidden + rows[:, None] * WIDTH + columns, gated(gate, up, ACTIVATION)[0], mask)


def _hopper_gate_up(
    x: Tensor, w: PackedWeight, bits: int, call: MoeCall, assignments: SortedAssignments,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None]:
    num_used = assignments.offsets[-1:]  # skipped assignments must cost no memory traffic

    def in_sorted_order(by_token: Tensor) -> Tensor:
        matrix = by_token if by_token.ndim == 2 else by_token[:, None]
        return gather_rows(matrix, assignments.assignment_of_row, num_used, call.ids.shape[1])

    values, *scales = rows_for(x, w, bits)
    rows = Rows(in_sorted_order(values), *(s if s is None else in_sorted_order(s) for s in scales))
    pre_activation = _multiply(rows, w, call.gate_up_bias, assignments.offsets, x)
    del rows
    num_rows, width = len(pre_activation), w.shape[1] // 2
    hidden, block = x.new_empty(num_rows, width), min(next_power_of_2(width), 256)
    launch(
        activate_pairs_kernel,
        (ceil_div(num_rows, 8) * ceil_div(width, block),),
        hidden, pre_activation, num_used, ACTIVATION=call.activation, INTERLEAVED=call.interleaved,
        WIDTH=width, BLOCK_ROWS=8, BLOCK_COLUMNS=block,
    )
    return hidden, pre_activation if for_backward else None


def _portable_gate_up(
    x: Tensor, w: PackedWeight, bits: int, call: MoeCall, assignments: SortedAssignments,
    for_backward: bool, max_rows: int = MAX_BLOCK_M, lora: Expansion | None = None,
) -> tuple[Tensor, Tensor | None]:
    operands = quantized_operands(x, w, bits, max_rows)
    return portable_gate_up.gate_up(operands, x, call, assignments, for_backward, lora)


def _gate_up_noise(
    generator: torch.Generator, x: Tensor, w: PackedWeight, bits: int, call: MoeCall,
    _: SortedAssignments, for_backward: bool,
) -> tuple[Any, ...]:
    (experts, n, k), top_k = w.shape, call.ids.shape[1]
    make = Noise(generator, x, experts, call.ids.numel(), top_k, _expert_values(w), 3 * k + 3 * n)
    x, w = make.normal(make.tokens, k), noise_weight(generator, w, make.experts, n)
    return x, w, bits, make.call(call), make.assignments, for_backward


GATE_UP = Trial[ShapeClass](
    "Hopper quantized experts' gate and up", "moe", _hopper_gate_up, _portable_gate_up,
    _gate_up_noise,
)


# Down


def down(
    x: Tensor, w: PackedWeight, bits: int, bias: Tensor | None, offsets: Tensor, max_rows: int,
    lora: Expansion | None,
) -> Tensor:
    """The rows past the last offset are left unset."""
    args = x, w, bits, bias, offsets
    if not _takes(x, w, bits, max_rows, lora):
        return _portable_down(*args, max_rows, lora)
    return DOWN.run(x, shape_class(x, w.shape, len(x), *_options(w, bits, bias)), *args)


def _hopper_down(
    x: Tensor, w: PackedWeight, bits: int, bias: Tensor | None, offsets: Tensor
) -> Tensor:
    return _multiply(rows_for(x, w, bits), w, bias, offsets, x)


def _portable_down(
    x: Tensor, w: PackedWeight, bits: int, bias: Tensor | None, offsets: Tensor,
    max_rows: int = MAX_BLOCK_M, lora: Expansion | None = None,
) -> Tensor:
    operands = quantized_operands(x, w, bits, max_rows)
    return launch_grouped_gemm(operands, bias, offsets, x, lora=lora)


def _down_noise(
    generator: torch.Generator, x: Tensor, w: PackedWeight, bits: int, bias: Tensor | None,
    _: Tensor,
) -> tuple[Any, ...]:
    experts, n, k = w.shape
    make = Noise(generator, x, experts, len(x), 1, _expert_values(w), 2 * k + 2 * n)
    x, w = make.normal(make.rows, k), noise_weight(generator, w, make.experts, n)
    return x, w, bits, make.bias(bias), make.assignments.offsets


DOWN = Trial[ShapeClass](
    "Hopper quantized experts' down", "moe", _hopper_down, _portable_down, _down_noise
)

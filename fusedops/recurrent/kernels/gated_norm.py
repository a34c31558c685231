"""The gated RMSNorm, forward and backward. Every value is read once and written once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.norm.configs import norm_config
from fusedops.norm.kernels.column_sum import column_sum
from fusedops.norm.kernels.statistics import rstd
from fusedops.recurrent.kernels.activations import activate
from fusedops.runtime.arguments import dense_rows, strided
from fusedops.runtime.launch import device_facts, launch
from fusedops.runtime.pdl import pdl_options
from fusedops.runtime.sizes import ceil_div, next_power_of_2
from fusedops.runtime.tiles import load_vector, pdl_wait

# Enough loads in flight to fill the memory bus, and few enough partial sums to stay in L2.
_WARPS_PER_SM = 12


@triton.jit
def _load_heads(
    tensor: tl.tuple, rows: tl.tensor, heads: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Row r is head r % heads of token r // heads."""
    pointer, token_stride, head_stride = tensor
    starts = (rows // heads).to(tl.int64) * token_stride + (rows % heads).to(tl.int64) * head_stride
    return tl.load(pointer + starts[:, None] + columns[None, :], mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["num_rows", "heads"])
def gated_norm_kernel(
    x: tl.tuple, gate: tl.tuple, weight: tl.tuple, y: tl.tensor,
    num_rows: tl.tensor, heads: tl.tensor, eps: tl.tensor,
    ACTIVATION: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_HIDDEN: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    rows = tl.program_id(0).to(num_rows.dtype) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_HIDDEN)
    mask = (rows < num_rows)[:, None] & (columns < HIDDEN)[None, :]
    w = load_vector(weight, columns[None, :], columns[None, :] < HIDDEN)  # [1, BLOCK_HIDDEN]
    values = _load_heads(x, rows, heads, columns, mask)  # [BLOCK_ROWS, BLOCK_HIDDEN]
    gates = _load_heads(gate, rows, heads, columns, mask)

    factor, _ = activate(gates, ACTIVATION, y.dtype.element_ty)
    out = values * rstd(values * values, eps, HIDDEN) * w * factor
    tl.store(y + rows[:, None].to(tl.int64) * HIDDEN + columns[None, :], out, mask)


@triton.jit(do_not_specialize=["num_rows", "heads"])
def gated_norm_backward_kernel(
    grad_y: tl.tuple, x: tl.tuple, gate: tl.tuple, weight: tl.tuple,
    grad_x: tl.tensor, grad_gate: tl.tensor, partial_grad_weight: tl.tensor,
    num_rows: tl.tensor, heads: tl.tensor, eps: tl.tensor,
    ACTIVATION: tl.constexpr, HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_HIDDEN: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(num_rows.dtype)
    columns = tl.arange(0, BLOCK_HIDDEN)
    w = load_vector(weight, columns[None, :], columns[None, :] < HIDDEN)
    grad_w = tl.zeros((BLOCK_ROWS, BLOCK_HIDDEN), tl.float32)

    for first_row in range(program * BLOCK_ROWS, num_rows, tl.num_programs(0) * BLOCK_ROWS):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        mask = (rows < num_rows)[:, None] & (columns < HIDDEN)[None, :]
        values = _load_heads(x, rows, heads, columns, mask)  # [BLOCK_ROWS, BLOCK_HIDDEN]
        gates = _load_heads(gate, rows, heads, columns, mask)
        grad_out = _load_heads(grad_y, rows, heads, columns, mask)

        # With eps = 0 a padding row's scale is infinite.
        scale = tl.where((rows < num_rows)[:, None], rstd(values * values, eps, HIDDEN), 0.0)
        normed = values * scale
        factor, slope = activate(gates, ACTIVATION, grad_x.dtype.element_ty)
        grad_normed = grad_out * factor * w
        projection = tl.sum(grad_normed * normed, axis=1, keep_dims=True) / HIDDEN
        offsets = rows[:, None].to(tl.int64) * HIDDEN + columns[None, :]
        tl.store(grad_x + offsets, (grad_normed - normed * projection) * scale, mask)
        tl.store(grad_gate + offsets, grad_out * normed * w * slope, mask)
        grad_w += grad_out * factor * normed

    partial = partial_grad_weight + program * HIDDEN
    tl.store(partial + columns, tl.sum(grad_w, axis=0), columns < HIDDEN)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    y = x.new_empty(x.shape)
    if y.numel() == 0:
        return y
    num_rows, options = x.shape[:-1].numel(), _options(x, activation)
    launch(
        gated_norm_kernel, (ceil_div(num_rows, options["BLOCK_ROWS"]),),
        _as_heads(x), _as_heads(gate), strided(weight), y, num_rows, _num_heads(x), eps,
        **options, **pdl_options(y, num_rows // _num_heads(x) if x.ndim > 2 else num_rows),
    )
    return y


def gated_rms_norm_backward(
    grad_y: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_gate = x.new_empty(x.shape), gate.new_empty(gate.shape)
    if x.numel() == 0:
        return grad_x, grad_gate, weight.new_zeros(weight.shape)
    num_rows, options = x.shape[:-1].numel(), _options(x, activation)
    resident = device_facts(x).num_sms * ceil_div(_WARPS_PER_SM, options["num_warps"])
    num_programs = min(ceil_div(num_rows, options["BLOCK_ROWS"]), resident)
    partials = x.new_empty(num_programs, x.shape[-1], dtype=torch.float32)
    launch(
        gated_norm_backward_kernel, (num_programs,),
        _as_heads(grad_y), _as_heads(x), _as_heads(gate), strided(weight),
        grad_x, grad_gate, partials, num_rows, _num_heads(x), eps, **options,
        maxnreg=min(168, 2048 // options["num_warps"]),  # left to itself, ptxas spills
    )
    return grad_x, grad_gate, column_sum(partials, weight.dtype)


def _num_heads(x: Tensor) -> int:
    return x.shape[-2] if x.ndim > 1 else 1


def _as_heads(x: Tensor) -> tuple[Tensor, int, int]:
    """A gate is often a slice of a wider projection, which no single row stride describes."""
    heads = dense_rows(x.reshape(-1, _num_heads(x), x.shape[-1]))
    return heads, heads.stride(0), heads.stride(1)


def _options(x: Tensor, activation: str) -> dict[str, Any]:
    hidden = x.shape[-1]
    config = norm_config(hidden, device_facts(x))
    return {
        "ACTIVATION": activation,
        "HIDDEN": hidden,
        "BLOCK_ROWS": config.block_rows,
        "BLOCK_HIDDEN": next_power_of_2(hidden),
        "num_warps": config.num_warps,
    }
